"""From a model's name, adapter and settings to a diffusers pipeline with sparse attention applied."""

import logging
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from vsa_backend import Ramp, apply_vsa
from vsa_backend._internal import merged_settings
from vsa_backend.models import settings_of
from vsa_backend.models._internal import GATES, INDEXERS
from vsa_pipelines.console import UserError, as_user_error
from vsa_pipelines.model import h3
from vsa_pipelines.model.adapters import load_adapter
from vsa_pipelines.model.calling import with_defaults
from vsa_pipelines.model.choosing import Model, PathLike, choose_model
from vsa_pipelines.model.compiling import check_compiler, compiling_obstacle
from vsa_pipelines.model.contents import Contents, folder_contents
from vsa_pipelines.model.decoding import guard_decoding
from vsa_pipelines.model.defaults import Defaults
from vsa_pipelines.model.fp8 import holds_fp8, quantized_bytes
from vsa_pipelines.model.headers import FP8
from vsa_pipelines.model.kinds import H3
from vsa_pipelines.model.loras import check_gates, find_lora, load_loras
from vsa_pipelines.model.placement import Placement, choose_device, choose_placement, part_dtypes
from vsa_pipelines.model.presets import Preset, checked_speedups, read_preset
from vsa_pipelines.model.schedulers import own_scheduler
from vsa_pipelines.model.source import ModelSource
from vsa_pipelines.model.speedups import Speedups, fitted, leaving_out
from vsa_pipelines.model.tokenizers import load_tokenizer
from vsa_pipelines.model.transformers import file_contents, find_transformers, load_transformer


def with_weights(model: Model, loras: Sequence[PathLike], files: Sequence[PathLike]) -> Model:
    """Finds the files, on disk or on the Hub."""
    found = [find_lora(os.fspath(text), model.source) for text in loras]
    check_gates(found, model.adapter, model.source)
    return replace(
        model,
        loras=found,
        transformers=find_transformers([os.fspath(text) for text in files], model.source),
    )


def load_pipeline(
    model: PathLike | None = None,
    *,
    adapter: PathLike | None = None,
    sparsity: float | Sequence[float] | Ramp | None = None,
    mode: str | None = None,
    dense_fraction: float | None = None,
    dense_layers: int | None = None,
    backend: str | None = None,
    sampler: str | None = None,
    image_to_video: bool = False,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    offload: str = "auto",
    lora: PathLike | Sequence[PathLike] = (),
    transformer: PathLike | Sequence[PathLike] = (),
    flow_shift: float | None = None,
    revision: str | None = None,
    video_to_video: bool = False,
    precision: str | None = None,
    compile: bool | None = None,
    tolerance: float | Ramp | None = None,
    preset: PathLike | None = None,
    cache: str | None = None,
    quantize: str | None = None,
    decode: str | None = None,
) -> Any:
    """The diffusers pipeline that `vsa generate` runs, ready to call with a prompt.

    Args:
        model: a folder or a Hub ID. None is the model that the adapter records, or else the demo model.
        adapter, sampler, device, dtype, offload, flow_shift, revision: as the options of `vsa generate`.
        lora, transformer: as those options, each one value or a list.
        sparsity, tolerance, mode, dense_fraction, dense_layers, backend, precision: passed to `apply_vsa`.
        compile: whether to compile the transformer's blocks. The first call then takes longer.
        preset: "fast" or a preset's file. The other arguments override it, and what it leaves out is a warning.
        cache, quantize, decode: as the options of `vsa generate`, such as "taylor:3", "fp8" and "fast".
        image_to_video, video_to_video: choose the model's pipeline that takes `image=` or `video=`.

    Returns:
        The pipeline, on its device. The size, frames, steps and guidance that suit the model are its call's defaults.

    Raises:
        ValueError: if the model cannot be found or loaded, or a setting does not suit it.

    Example:
        >>> pipe = load_pipeline("demo", device="cpu")
        >>> pipe("a red circle moving right", num_frames=5, num_inference_steps=1).frames[0].shape
        (5, 128, 128, 3)
    """
    if not isinstance(compile, bool | None):
        raise UserError(f"compile must be True or False, got {compile!r}.")
    compiling = {True: "on", False: "off", None: None}[compile]
    options = checked_speedups({"cache": cache, "quantize": quantize, "decode": decode, "compile": compiling})
    stated = read_preset(preset)
    chosen = choose_model(
        model,
        adapter,
        stated.video.overridden_by(Defaults(sampler=sampler, flow_shift=flow_shift)),
        mode=mode or stated.attention.get("mode"),
        from_image=image_to_video,
        from_video=video_to_video,
        revision=revision,
        has_tolerance=bool(tolerance or stated.attention.get("tolerance")),
    )
    chosen = with_weights(chosen, _as_list(lora), _as_list(transformer))
    placement, stated = plan(chosen, stated, options, chosen.steps, device, dtype, offload)
    attention = {
        "sparsity": sparsity,
        "tolerance": tolerance,
        "mode": mode,
        "dense_fraction": dense_fraction,
        "dense_layers": dense_layers,
        "backend": backend,
        "precision": precision,
    }
    return load(chosen, placement, attention, stated)


def _as_list(value: PathLike | Sequence[PathLike]) -> Sequence[PathLike]:
    return [value] if isinstance(value, str | os.PathLike) else value


def plan(
    model: Model,
    preset: Preset,
    options: Mapping[str, str],
    steps: int,
    device: torch.device | str | None,
    dtype: torch.dtype | str | None,
    offload: str,
) -> tuple[Placement, Preset]:
    """Where the model runs, and `preset` with the speed-ups in `options`, less what cannot be had there.

    Also refuses weights that do not fit, as far as they are on this machine yet.
    """
    source, device = model.source, choose_device(device)
    contents = _transformer_contents(model, source.folder)
    preset = fitted(preset, options, model, device, steps)
    quantised = {part: found.nbytes for part, found in contents.items() if found.quantised_dtypes}
    if Speedups.of(preset.speedups).quantizes:
        quantised = dict.fromkeys(source.transformer_parts, quantized_bytes(source.transformer)) | quantised
    placement = choose_placement(source, math.prod(model.grid), device, dtype, offload, quantised)
    if obstacle := _compiling_obstacle(contents, device):
        if options.get("compile") == "on":
            raise UserError(f"--compile on cannot be used: {obstacle}.")
        preset = _uncompiled(preset, obstacle)
    compiles_unasked = preset.speedups.get("compile") == "on" and "compile" not in options
    if placement.offload in ("group", "sequential") and compiles_unasked:
        preset = leaving_out(preset, "compile", "offloading by layer would break the compiled blocks apart")
    if Speedups.of(preset.speedups).compiles:
        check_compiler(device)
    return placement, preset


def _compiling_obstacle(contents: Mapping[str, Contents], device: torch.device) -> str | None:
    return compiling_obstacle(
        device, (dtype for found in contents.values() for dtype in found.quantised_dtypes)
    )


def _uncompiled(preset: Preset, reason: str) -> Preset:
    """Compiling is stated as off, so that `--compile auto` does not turn it on again."""
    if Speedups.of(preset.speedups).compiles:
        preset = leaving_out(preset, "compile", reason)
    return replace(preset, speedups={**preset.speedups, "compile": "off"})


def _transformer_contents(model: Model, folder: Path) -> dict[str, Contents]:
    """Of the transformers that diffusers cannot load. Every part's headers are checked."""
    source = model.source
    contents = {part: file_contents(file, source) for part, file in model.transformers.items()}
    for part in source.skeletons:
        if part not in contents and (found := folder_contents(source, folder, part)) and not found.is_stock:
            contents[part] = found
    return contents


def load(model: Model, placement: Placement, attention: Mapping[str, Any], preset: Preset) -> Any:
    """`attention` holds keywords of `apply_vsa`, None where the preset, model or adapter should decide."""
    source = model.source
    parts = source.tokenizers() | own_scheduler(source, model.settings)
    folder = source.weights_folder(without=model.transformers)
    by_part = _transformer_contents(model, folder)
    if obstacle := _compiling_obstacle(by_part, placement.device):  # `plan` cannot see weights on the Hub
        preset = _uncompiled(preset, obstacle)
    for part, contents in by_part.items():
        origin = None if part in model.transformers else folder
        widen = not FP8.isdisjoint(contents.quantised_dtypes) and not holds_fp8(placement.device)
        if widen:
            warnings.warn(
                f"PyTorch has no FP8 on {placement.device}, so the {part} is widened.", stacklevel=2
            )
        parts[part] = load_transformer(source, part, contents, placement.dtype, folder=origin, widen=widen)
    pipe = _from_pretrained(model, folder, placement.dtype, parts)
    load_loras(pipe, model.loras)
    guard_decoding(pipe.vae, folder / "vae")
    if "guider" in pipe.components and model.settings.guidance is not None:
        pipe.guider = pipe.guider.new(guidance_scale=model.settings.guidance)
    given = merged_settings(preset.attention, attention)
    with as_user_error():  # gates must exist before the offloading hooks are set
        if model.adapter is not None:
            load_adapter(pipe, model.adapter)
        apply_vsa(pipe, **merged_settings({"sparsity": model.settings.sparsity}, given))
        if preset.without_gates and settings_of(pipe).mode != "vsa":
            apply_vsa(pipe, **merged_settings(preset.without_gates, given))
    Speedups.of(preset.speedups).apply(pipe, model.kind, placement.device, placement.dtype)
    placement.move(pipe)
    return pipe


def _from_pretrained(model: Model, folder: Path, dtype: torch.dtype, parts: dict[str, Any]) -> Any:
    """`parts` are loaded already."""
    source = model.source
    pipeline_class = with_defaults(getattr(diffusers, model.kind.class_name), model.settings)
    with loading_weights(source.name):
        if model.kind == H3:
            return h3.from_pretrained(pipeline_class, source, folder, dtype, parts)
        return pipeline_class.from_pretrained(
            str(folder), dtype=part_dtypes(source, dtype), use_safetensors=True, **parts | source.left_out
        )


def load_part(source: ModelSource, folder: Path, part: str, dtype: torch.dtype) -> Any:
    """One part of the pipeline in `folder`, on the CPU. FP8 weights are widened, to be trained or merged."""
    library, class_name = source.parts[part]
    if part.startswith("tokenizer"):
        return load_tokenizer(folder / part, class_name)
    if part in source.skeletons and (found := folder_contents(source, folder, part)) and not found.is_stock:
        return load_transformer(source, part, found, dtype, folder=folder, widen=True)
    part_class = getattr(diffusers if library == "diffusers" else transformers, class_name)
    weights = {"dtype": dtype, "use_safetensors": True} if part in source.skeletons else {}
    with loading_weights(f"the {part} of {source.name}"):
        return part_class.from_pretrained(str(folder / part), **weights)


@contextmanager
def loading_weights(name: str) -> Iterator[None]:
    """Around `from_pretrained`. Hides its warning that gates and indexers are unused, as `apply_vsa` loads them."""

    def keep(record: logging.LogRecord) -> bool:
        return not any(name in record.getMessage() for name in (GATES.attribute, INDEXERS.attribute))

    logger = logging.getLogger("diffusers.models.modeling_utils")
    logger.addFilter(keep)
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise UserError(
            f"cannot load {name}, which must be complete and have safetensors weights: {error}"
        ) from error
    finally:
        logger.removeFilter(keep)
