"""From a model's name, an adapter and the options to the pipeline and settings that will run."""

import importlib.util
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vsa_backend._internal import Grid
from vsa_pipelines import demo
from vsa_pipelines.console import UserError
from vsa_pipelines.model import fastwan, h3, ltx2
from vsa_pipelines.model.adapters import base_model_of, find_adapter, read_manifest_or_state
from vsa_pipelines.model.defaults import Defaults, read_defaults
from vsa_pipelines.model.kinds import H3, PipelineKind, kind_from_image, kind_from_video
from vsa_pipelines.model.schedulers import has_distilled_schedule, own_scheduler
from vsa_pipelines.model.source import DEMO_NAME, INDEX_FILE, ModelSource
from vsa_pipelines.model.weights import WeightFile

PathLike = str | os.PathLike[str]

_DISTILLED = {
    "fastwan": ("Wan", "Wan", fastwan.STEPS, fastwan.check_steps),
    ltx2.SAMPLER: ("LTX-2", "LTX2", ltx2.STEPS, ltx2.check_steps),
}


@dataclass(frozen=True)
class Model:
    source: ModelSource
    kind: PipelineKind
    adapter: Path | None = None
    settings: Defaults = field(default_factory=Defaults)
    loras: Sequence[WeightFile] = ()
    # By part: files in place of the model's own.
    transformers: Mapping[str, WeightFile] = field(default_factory=dict)

    @property
    def size(self) -> tuple[int, int, int]:
        """(height, width, num_frames), which every kind of pipeline has defaults for."""
        height, width, num_frames = self.settings.height, self.settings.width, self.settings.num_frames
        assert height and width and num_frames
        return height, width, num_frames

    @property
    def fps(self) -> float:
        assert self.settings.fps
        return self.settings.fps

    @property
    def steps(self) -> int:
        assert self.settings.steps
        return self.settings.steps

    @property
    def grid(self) -> Grid:
        return self.source.geometry().grid(*self.size)


def choose_model(
    model: PathLike | None,
    adapter: PathLike | None,
    wanted: Defaults,
    *,
    mode: str | None,
    from_image: bool,
    from_video: bool = False,
    revision: str | None = None,
    has_tolerance: bool = False,
) -> Model:
    """Settings come from `wanted`, else the adapter's folder, else the model's, else the table."""
    wants_stock_weights = mode in ("grouped", "pooled") or (has_tolerance and mode != "vsa")
    if model is None and adapter is None and not wants_stock_weights:
        adapter = demo.ADAPTER
    folder = None if adapter is None else find_adapter(adapter)
    if folder is not None and (folder / INDEX_FILE).exists():
        warnings.warn(f"{folder} is a whole fine-tuned pipeline, so it is used as the model.", stacklevel=2)
        model, folder = folder, None
    if model is None and folder is not None:
        source = _base_of(folder, revision)
    else:
        source = ModelSource(DEMO_NAME if model is None else model, revision)
    settings = source.sampling_defaults().overridden_by(source.defaults())
    if settings.sampler is None and has_distilled_schedule(source):
        settings = replace(settings, sampler=ltx2.SAMPLER)
    if folder is not None:  # an adapter records the sparsity it was trained for
        settings = replace(settings, sparsity=None).overridden_by(read_defaults(folder))
    kind = _kind_for(source, from_image, from_video)
    if kind.needs_package and not importlib.util.find_spec(kind.needs_package):
        raise UserError(
            f"{kind.class_name} does not run without its guardrail: pip install {kind.needs_package}"
        )
    chosen = Model(source, kind, folder, _with_sampler(kind, settings, wanted))
    if kind == H3:
        h3.check(source, chosen.settings)
        h3.check_fasth3(source, from_image)
    if chosen.settings.guidance_2 is not None and source.index.get("boundary_ratio") is None:
        raise UserError(f"guidance_2 is for a second expert, and {source.name} has none. Leave it out.")
    own_scheduler(source, chosen.settings)  # raises if there is none
    return chosen


def with_settings(model: Model, wanted: Defaults) -> Model:
    """As `choose_model` would give it for `wanted`, if that only adds to what was wanted then."""
    settings = _with_sampler(model.kind, model.settings, wanted)
    if model.kind == H3:
        h3.check(model.source, settings)
    return replace(model, settings=settings)


def _base_of(adapter: Path, revision: str | None) -> ModelSource:
    recorded = base_model_of(adapter)
    if recorded is None and _made_for(adapter) != _made_for(demo.ADAPTER):
        raise UserError(f"{adapter} is not an adapter of the demo model. Name its model with --model.")
    try:
        return ModelSource(recorded or DEMO_NAME, revision)
    except UserError as error:
        raise UserError(
            f"cannot open the model that {adapter} was trained on: {error} If it has moved, give it with --model."
        ) from error


def _kind_for(source: ModelSource, from_image: bool, from_video: bool) -> PipelineKind:
    kind = kind_from_image(source.kind, source.index) if from_image else source.kind
    if from_image and kind.image == "refused":
        raise UserError(
            f"{source.name} makes video from text alone. For --image, use the family's image-to-video release."
        )
    kind = kind_from_video(kind, source.index) if from_video else kind
    if from_video and not kind.takes_video:
        raise UserError(f"--video needs a text-to-video Wan 2.1 or CogVideoX, and {source.name} is neither.")
    return kind


def _made_for(adapter: Path) -> list[Any]:
    """The class and size of each transformer."""
    entries = read_manifest_or_state(adapter).get("transformers")
    described = entries.values() if isinstance(entries, dict) else ()
    return [entry.get("model") for entry in described if isinstance(entry, dict)]


def _with_sampler(kind: PipelineKind, settings: Defaults, wanted: Defaults) -> Defaults:
    """A distilled model's sampler fixes the steps and the noise levels, and turns guidance off."""
    sampler = wanted.sampler or settings.sampler
    if sampler not in _DISTILLED:
        return settings.overridden_by(wanted)
    family, class_prefix, steps, check_steps = _DISTILLED[sampler]
    if not kind.class_name.startswith(class_prefix):
        raise UserError(
            f"the {sampler} sampler is for distilled {family} models, and this is a {kind.class_name}."
        )
    check_steps(wanted.steps or steps)
    if wanted.flow_shift is not None:
        raise UserError(f"the {sampler} sampler has fixed noise levels. Leave out --flow-shift.")
    settings = replace(settings, flow_shift=None)
    return settings.overridden_by(Defaults(steps=steps, guidance=1.0)).overridden_by(wanted)
