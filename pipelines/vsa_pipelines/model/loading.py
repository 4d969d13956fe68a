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
from vsa_backend.models._internal import GATES, INDEXERS
from vsa_pipelines.console import UserError, as_user_error
from vsa_pipelines.model import h3
from vsa_pipelines.model.adapters import load_adapter
from vsa_pipelines.model.calling import with_defaults
from vsa_pipelines.model.choosing import Model, PathLike, choose_model
from vsa_pipelines.model.compiling import check_compiler, compile_blocks
from vsa_pipelines.model.contents import Contents, folder_contents
from vsa_pipelines.model.decoding import guard_decoding
from vsa_pipelines.model.defaults import Defaults
from vsa_pipelines.model.fp8 import holds_fp8
from vsa_pipelines.model.headers import FP8
from vsa_pipelines.model.kinds import H3
from vsa_pipelines.model.loras import check_gates, find_lora, load_loras
from vsa_pipelines.model.placement import Placement, choose_placement, part_dtypes
from vsa_pipelines.model.schedulers import own_scheduler
from vsa_pipelines.model.source import ModelSource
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
    compile: bool = False,
    tolerance: float | Ramp | None = None,
) -> Any:
    """The diffusers pipeline that `vsa generate` runs, ready to call with a prompt.

    Args:
        model: a folder or a Hub ID. None is the model that the adapter records, or else the demo model.
        adapter, sampler, device, dtype, offload, flow_shift, revision: as the options of `vsa generate`.
        lora, transformer: as those options, each one value or a list.
        sparsity, tolerance, mode, dense_fraction, dense_layers, backend, precision: passed to `apply_vsa`.
        compile: whether to compile the transformer's blocks. The first call then takes longer.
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
    wanted = Defaults(sampler=sampler, flow_shift=flow_shift)
    chosen = choose_model(
        model,
        adapter,
        wanted,
        mode=mode,
        from_image=image_to_video,
        from_video=video_to_video,
        revision=revision,
    )
    chosen = with_weights(chosen, _as_list(lora), _as_list(transformer))
    placement = place(chosen, device, dtype, offload)
    attention = {
        "sparsity": sparsity,
        "tolerance": tolerance,
        "mode": mode,
        "backend": backend,
        "precision": precision,
    }
    if not isinstance(compile, bool):
        raise UserError(f"compile must be True or False, got {compile!r}.")
    if compile:
        check_compiler(placement.device)
    pipe = load(
        chosen, placement, attention | {"dense_fraction": dense_fraction, "dense_layers": dense_layers}
    )
    if compile:
        compile_blocks(pipe, chosen.kind)
    return pipe


def _as_list(value: PathLike | Sequence[PathLike]) -> Sequence[PathLike]:
    return [value] if isinstance(value, str | os.PathLike) else value


def place(
    model: Model, device: torch.device | str | None, dtype: torch.dtype | str | None, offload: str
) -> Placement:
    """Also refuses weights that do not fit, as far as they are on this machine yet."""
    contents = _transformer_contents(model, model.source.folder)
    quantised = {part: found.nbytes for part, found in contents.items() if found.quantised_dtypes}
    return choose_placement(model.source, math.prod(model.grid), device, dtype, offload, quantised)


def _transformer_contents(model: Model, folder: Path) -> dict[str, Contents]:
    """Of the transformers that diffusers cannot load. Every part's headers are checked."""
    source = model.source
    contents = {part: file_contents(file, source) for part, file in model.transformers.items()}
    for part in source.skeletons:
        if part not in contents and (found := folder_contents(source, folder, part)) and not found.is_stock:
            contents[part] = found
    return contents


def load(model: Model, placement: Placement, attention: Mapping[str, Any]) -> Any:
    """`attention` holds keywords of `apply_vsa`, None where the model or its adapter should decide."""
    source = model.source
    parts = source.tokenizers() | own_scheduler(source, model.settings)
    folder = source.weights_folder(without=model.transformers)
    for part, contents in _transformer_contents(model, folder).items():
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
    given = merged_settings({"sparsity": model.settings.sparsity}, attention)
    with as_user_error():  # gates must exist before the offloading hooks are set
        if model.adapter is not None:
            load_adapter(pipe, model.adapter)
        apply_vsa(pipe, **given)
    placement.move(pipe)
    return pipe


def _from_pretrained(model: Model, folder: Path, dtype: torch.dtype, parts: dict[str, Any]) -> Any:
    """`parts` are loaded already."""
    source, pipeline_class = (
        model.source,
        with_defaults(getattr(diffusers, model.kind.class_name), model.settings),
    )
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
