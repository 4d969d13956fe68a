"""From a job to a diffusers pipeline: the weights, and then what `apply_preset` does."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from vsa_backend import apply_vsa
from vsa_backend.models._internal import GATES, INDEXERS, Components, compile_ahead, transformers_of
from vsa_pipelines.console import UserError, as_user_error
from vsa_pipelines.model.calling import guided_by, with_defaults
from vsa_pipelines.model.decoding import guard_decoding
from vsa_pipelines.model.resolve import Job, find_model, on_this_machine
from vsa_pipelines.model.source import ModelSource
from vsa_pipelines.model.weights.adapters import load_adapter
from vsa_pipelines.model.weights.loras import load_loras
from vsa_pipelines.model.weights.reading import load_transformer, transformer_contents
from vsa_pipelines.model.weights.user_files import UserFiles
from vsa_pipelines.presets import read_preset
from vsa_pipelines.request import PART_OF, Video
from vsa_pipelines.speedups.applying import apply_request, from_keywords
from vsa_pipelines.speedups.quantize import holds_fp8

PathLike = str | os.PathLike[str]


def load_pipeline(
    model: PathLike | None = None,
    *,
    adapter: PathLike | None = None,
    lora: PathLike | Sequence[PathLike] = (),
    transformer: PathLike | Sequence[PathLike] = (),
    preset: PathLike | None = None,
    image_to_video: bool = False,
    video_to_video: bool = False,
    **options: Any,
) -> Any:
    """The diffusers pipeline that `vsa generate` runs, ready to call with a prompt.

    Args:
        model: a folder or a Hub ID. None is the model that the adapter records, or else the demo model.
        adapter, lora, transformer: as the options of `vsa generate`. The last two take one value or a list.
        preset: "fast" or a preset's file. The other arguments override it, and what it leaves out is a warning.
        image_to_video, video_to_video: choose the model's pipeline that takes `image=` or `video=`.
        options: `revision`, `sampler`, `flow_shift` and `dtype`, as the options of `vsa generate`, and the keywords
            of `apply_preset`. Here `offload` is "auto" by default.

    Returns:
        The pipeline, on its device. The size, frames, steps and guidance that suit the model are its call's defaults.

    Raises:
        ValueError: if the model cannot be found or loaded, or a setting does not suit it.

    Example:
        >>> pipe = load_pipeline("demo", device="cpu")
        >>> pipe("a red circle moving right", num_frames=5, num_inference_steps=1).frames[0].shape
        (5, 128, 128, 3)
    """
    if inputs := [name for name in options if PART_OF.get(name) == "inputs"]:
        raise UserError(f"{inputs[0]} goes to the pipeline's call, not to load_pipeline.")
    files = {"lora": _as_texts(lora), "transformer": _as_texts(transformer)}
    request = from_keywords(model=model, adapter=adapter, **files, **options)
    draft = find_model(request, read_preset(preset), from_image=image_to_video, from_video=video_to_video)
    job = on_this_machine(draft, any_size=True)
    pipe = load(job)
    if "guider" in pipe.components:
        pipe.guider = guided_by(pipe.guider, job.video)
    return pipe


def _as_texts(value: PathLike | Sequence[PathLike]) -> tuple[str, ...]:
    return tuple(os.fspath(each) for each in ([value] if isinstance(value, str | os.PathLike) else value))


def load(job: Job) -> Any:
    model, grid = job.model, job.model.grid(job.video)
    # Weights that were trained with VSA take other kernels, and show which only when they are loaded.
    if job.adapter is None and model.recipe is None and model.trained_sparsity() is None:
        expected = job.attention.stated()
        compile_ahead(model.transformer, job.steps, grid, job.device, dtype=job.dtype, expected=expected)
    # The tokenizers come first: they are small, so a fault in them shows before the weights are fetched.
    tokenizers = [part for part in model.used_parts if part.startswith("tokenizer")]
    folder = model.folder_with(tokenizers)
    parts = {part: load_part(model, folder, part, job.dtype) for part in tokenizers}
    parts["scheduler"] = model.scheduler(job.video)
    folder, files = model.weights_folder(without=job.files.transformers), job.files.transformers
    for part, contents in transformer_contents(model, files, folder).items():
        origin = None if part in files else folder
        widen = "FP8" in contents.formats and not holds_fp8(job.device)
        if widen:
            warnings.warn(f"PyTorch has no FP8 on {job.device}, so the {part} is widened.", stacklevel=2)
        parts[part] = load_transformer(model, part, contents, job.dtype, folder=origin, widen=widen)
    with loading_weights(model.name):
        pipe = model.from_pretrained(with_defaults(model, job.video), folder, job.dtype, parts)
    load_loras(pipe, job.files.loras)
    guard_decoding(pipe.vae, folder / "vae")
    with as_user_error():
        if job.adapter is not None:
            load_adapter(pipe, job.adapter)
        # The model's own settings come first. Those of `fast` wait until it is known whether the weights have gates.
        stated = job.options if job.preset.is_fast else job.wanted
        apply_vsa(pipe, **job.defaults.attention.overridden_by(stated.attention).stated())
    apply_job(pipe, job)
    for transformer in transformers_of(pipe).values():
        compile_ahead(transformer, job.steps, grid, job.device)
    return pipe


def apply_job(pipe: Any, job: Job) -> None:
    """The preset's size and steps are not for the apply stage: the job gives them to each call."""
    request = replace(job.preset.request, video=Video())
    apply_request(pipe, replace(job.preset, request=request), job.options)


def load_transformers(
    source: ModelSource, folder: Path, files: UserFiles, dtypes: Mapping[str, torch.dtype], *, widen: bool
) -> Components:
    """These parts on the CPU, to be trained or merged: as `load` reads them, with the user's files and no pipeline."""
    loaded, contents = Components(), transformer_contents(source, files.transformers, folder)
    for part, dtype in dtypes.items():
        if part in contents:
            origin = None if part in files.transformers else folder
            loaded[part] = load_transformer(source, part, contents[part], dtype, folder=origin, widen=widen)
        else:
            loaded[part] = load_part(source, folder, part, dtype)
    load_loras(SimpleNamespace(**loaded), files.loras)
    return loaded


def load_part(source: ModelSource, folder: Path, part: str, dtype: torch.dtype) -> Any:
    """One part of the pipeline in `folder`, on the CPU, as its own library reads it."""
    library, class_name = source.parts[part]
    if part.startswith("tokenizer"):
        return _load_tokenizer(folder / part, class_name)
    part_class = getattr(diffusers if library == "diffusers" else transformers, class_name)
    weights = {"dtype": dtype, "use_safetensors": True} if part in source.skeletons else {}
    with loading_weights(f"the {part} of {source.name}"):
        return part_class.from_pretrained(str(folder / part), **weights)


def _load_tokenizer(folder: Path, class_name: str) -> Any:
    """A named class of transformers 5 takes only the vocabulary from tokenizer.json, and brings its own rules.

    That drops the spaces from HunyuanVideo's prompts and changes Wan's unknown token, so the file is read as it is.
    """
    as_written = (folder / "tokenizer.json").is_file()
    tokenizer_class = getattr(transformers, "PreTrainedTokenizerFast" if as_written else class_name, None)
    if tokenizer_class is None:
        raise UserError(f"{folder} is a {class_name}, which is not in transformers.")
    try:
        return tokenizer_class.from_pretrained(str(folder))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the tokenizer in {folder}: {error}") from error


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
