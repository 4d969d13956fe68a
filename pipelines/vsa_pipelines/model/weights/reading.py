"""Loading a transformer from a single file, or from a folder that `from_pretrained` would misread."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter, dequantize_gguf_tensor
from torch import Tensor, nn

from vsa_backend.models._internal import GATES, INDEXERS, family_of, float32_modules, set_loaded_from
from vsa_pipelines.console import UserError
from vsa_pipelines.model.source import ModelSource
from vsa_pipelines.model.weights.comfy import COMFY_QUANTISED, ComfyLinear, guard_comfy_weights
from vsa_pipelines.model.weights.contents import Contents, folder_contents, read_contents
from vsa_pipelines.model.weights.finding import WeightFile, find_file
from vsa_pipelines.model.weights.headers import FLOATS, FP8, GGUF_QUANTISED
from vsa_pipelines.model.weights.pruned import modulation_weights, prune, time_table
from vsa_pipelines.speedups.quantize import Fp8Linear, guard_scales, widened
from vsa_pipelines.text import read_json_object


def find_transformers(texts: Sequence[str], source: ModelSource) -> dict[str, WeightFile]:
    """By part, from [high=|low=]FILE."""
    found: dict[str, WeightFile] = {}
    for file in (find_file(text, source, (".safetensors", ".gguf")) for text in texts):
        part, *others = file.parts
        if others or part in found:
            raise UserError(
                "give one --transformer for each transformer. Wan 2.2's two are named as high=FILE and low=FILE."
            )
        if file.scale != 1:
            raise UserError(f"--transformer takes no scale, got {file.text}.")
        found[part] = file
    return found


def transformer_contents(
    source: ModelSource, files: Mapping[str, WeightFile], folder: Path
) -> dict[str, Contents]:
    """Of the transformers that diffusers cannot load: `files`, and some in `folder`. Checks every part's headers."""
    contents = {
        part: read_contents([file.path], source.skeletons[part], file.text) for part, file in files.items()
    }
    for part in source.skeletons:
        if part not in contents and (found := folder_contents(source, folder, part)) and not found.is_stock:
            contents[part] = found
    return contents


def load_transformer(
    source: ModelSource,
    part: str,
    contents: Contents,
    dtype: torch.dtype,
    *,
    folder: Path | None,
    widen: bool = False,
) -> Any:
    """On the CPU, with the model's own config. The linear layers of its blocks stay quantised unless `widen`.

    `folder` is the pipeline's folder that `contents` is from, or None for a single file.
    """
    if contents.other_parts:
        warnings.warn(
            f"the file for the {part} also holds {', '.join(contents.other_parts)}. "
            f"Those of {source.name} are used instead.",
            stacklevel=2,
        )
    config = read_json_object(source.folder / part / "config.json")
    config.pop("quantization_config", None)
    with init_empty_weights(include_buffers=False):
        transformer = type(source.skeletons[part]).from_config(config)
        if (table := time_table(contents.skeleton)) is not None:
            prune(transformer, table, dtype)
    blocks, in_float32 = family_of(transformer).blocks, _float32_weights(transformer)
    linears = {f"{name}.weight" for name, x in transformer.named_modules() if isinstance(x, nn.Linear)}
    in_blocks = {name for name in linears - in_float32 if name.partition(".")[0] in blocks}

    state, quantised = {}, {}
    for place, entry, stored_scale in contents.weights:
        wide = torch.float32 if place.targets[0] in in_float32 else dtype
        stays_quantised = entry.dtype not in FLOATS and not widen and place.targets[0] in in_blocks
        keep = len(place.rows) == 1 and (stays_quantised or FLOATS.get(entry.dtype) == wide)
        scale = torch.ones(1) if stored_scale is None else stored_scale.read().float()
        scales = place.split(scale.reshape(-1, 1).expand(place.shape[0], 1).contiguous())
        for name, tensor in place.split(entry.read(keep)).items():
            # A GGUF weight whose rows were regrouped is wide already.
            if stays_quantised and (entry.dtype not in GGUF_QUANTISED or isinstance(tensor, GGUFParameter)):
                quantised[name.removesuffix(".weight")] = entry.dtype, tensor, scales[name]
            else:
                state[name] = _dequantised(entry.dtype, tensor, scales[name], wide)

    transformer.load_state_dict(state, strict=False, assign=True)
    for name, (form, weight, scale) in quantised.items():
        bias = transformer.get_submodule(name).bias
        transformer.set_submodule(name, _quantised_linear(form, weight, scale, bias, dtype))
    guard_scales(transformer)
    guard_comfy_weights(transformer)
    marked = {
        name for weight in contents.weights if weight.entry.full_precision for name in weight.place.targets
    }
    for name in marked & linears:
        transformer.get_submodule(name.removesuffix(".weight")).full_precision = True
    if folder is None:  # from a folder `apply_vsa` reads them, together with the release's settings
        for kind in GATES, INDEXERS:
            if any(map(kind.owns, state)):
                kind.add(transformer, state)
    # FastH3's schedule is in the model's folder, wherever its weights are from.
    origin = folder or (source.folder if source.recipe else None)
    set_loaded_from(transformer, None if origin is None else str(origin / part))
    return transformer.eval()


def _float32_weights(transformer: Any) -> set[str]:
    modules, names = float32_modules(transformer), transformer.state_dict()
    return {name for name in names if modules.intersection(name.split("."))} | modulation_weights(transformer)


def _dequantised(form: str, tensor: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if form in FP8:
        return widened(tensor.reshape(len(tensor), -1), scale, dtype).view(tensor.shape)
    if form in COMFY_QUANTISED:
        return tensor.float().dequantize().to(dtype)
    return dequantize_gguf_tensor(tensor).to(dtype)


def _quantised_linear(
    form: str, weight: Any, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> nn.Linear:
    if form in FP8:
        return Fp8Linear(weight, scale, bias, dtype)
    if form in COMFY_QUANTISED:
        return ComfyLinear(weight, bias, dtype)
    rows, columns = weight.quant_shape
    with torch.device("meta"):
        linear = GGUFLinear(columns, rows, compute_dtype=dtype)
    linear.weight, linear.bias = weight, bias
    return linear.requires_grad_(False)
