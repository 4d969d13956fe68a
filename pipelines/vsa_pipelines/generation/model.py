"""A model with its adapter and settings: all that is decided before any weights load."""

import importlib.util
import os
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

from vsa_backend.models.adapter_files import MANIFEST
from vsa_backend.tiles import Grid
from vsa_pipelines import demo
from vsa_pipelines.defaults import Defaults, read_defaults
from vsa_pipelines.errors import UserError
from vsa_pipelines.generation import fastwan
from vsa_pipelines.generation.kinds import WAN_IMAGE, PipelineKind
from vsa_pipelines.generation.source import DEMO_NAME, INDEX_FILE, ModelSource

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Model:
    source: ModelSource
    kind: PipelineKind
    adapter: Path | None = None
    settings: Defaults = field(default_factory=Defaults)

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
    model: PathLike | None, adapter: PathLike | None, wanted: Defaults, *, mode: str | None, from_image: bool
) -> Model:
    """Settings come from `wanted`, else the adapter's folder, else the model's, else the table."""
    if model is None and adapter is None and mode not in ("grouped", "pooled"):  # those are for stock weights
        adapter = demo.ADAPTER
    folder = None if adapter is None else Path(adapter).expanduser()
    if folder is not None and (folder / INDEX_FILE).exists():
        warnings.warn(f"{folder} is a whole fine-tuned pipeline, so it is used as the model.", stacklevel=2)
        model, folder = folder, None
    if folder is not None and not (folder / MANIFEST).is_file():
        raise UserError(f"there is no adapter at {folder} (no {MANIFEST}). Give what `vsa finetune` wrote.")
    source = ModelSource(DEMO_NAME if model is None else model)
    settings = source.defaults()
    if folder is not None:  # an adapter records the sparsity it was trained for
        settings = replace(settings, sparsity=None).overridden_by(read_defaults(folder))
    kind = WAN_IMAGE if from_image and source.index.get("expand_timesteps") else source.kind  # 2.2 TI2V
    if kind.needs_package and not importlib.util.find_spec(kind.needs_package):
        raise UserError(
            f"{kind.class_name} does not run without its guardrail: pip install {kind.needs_package}"
        )
    return Model(source, kind, folder, _with_sampler(kind, settings, wanted))


def _with_sampler(kind: PipelineKind, settings: Defaults, wanted: Defaults) -> Defaults:
    if (wanted.sampler or settings.sampler) != "fastwan":
        return settings.overridden_by(wanted)
    if not kind.class_name.startswith("Wan"):
        raise UserError(f"the fastwan sampler is for distilled Wan models, and this is a {kind.class_name}.")
    fastwan.check_steps(wanted.steps or fastwan.STEPS)
    return settings.overridden_by(Defaults(steps=fastwan.STEPS, guidance=1.0)).overridden_by(wanted)
