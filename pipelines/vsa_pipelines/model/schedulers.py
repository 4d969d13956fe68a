"""The scheduler that a model's settings ask for, where that is not the one in its folder."""

from typing import Any

import diffusers

from vsa_pipelines.console import UserError
from vsa_pipelines.model import ltx2
from vsa_pipelines.model.defaults import Defaults
from vsa_pipelines.model.fastwan import FastWanScheduler
from vsa_pipelines.model.source import ModelSource
from vsa_pipelines.text import read_json_object


def scheduler_config(source: ModelSource) -> dict[str, Any]:
    return read_json_object(source.folder / "scheduler" / "scheduler_config.json")


def has_distilled_schedule(source: ModelSource) -> bool:
    return ltx2.is_ltx2(source.kind.class_name) and ltx2.is_unshifted(scheduler_config(source))


def own_scheduler(source: ModelSource, settings: Defaults) -> dict[str, Any]:
    """As a keyword for `from_pretrained`, or nothing."""
    if settings.sampler == "fastwan":
        return {"scheduler": FastWanScheduler()}
    changes: dict[str, Any] = {}
    if settings.sampler == ltx2.SAMPLER:
        changes |= ltx2.UNSHIFTED
    elif has_distilled_schedule(source):  # and the user has undistilled weights
        changes |= ltx2.SHIFTED
    if settings.flow_shift is not None:
        changes |= _with_shift(source, settings.flow_shift)
    if not changes:
        return {}
    scheduler_class = getattr(diffusers, source.parts["scheduler"][1])
    return {"scheduler": scheduler_class.from_config(scheduler_config(source) | changes)}


def _with_shift(source: ModelSource, shift: float) -> dict[str, Any]:
    config = scheduler_config(source)
    # Dynamic shifting would work the shift out from the video's size.
    fixed = {"use_dynamic_shifting": False} if "use_dynamic_shifting" in config else {}
    if config.get("use_flow_sigmas"):
        return fixed | {"flow_shift": shift}
    if "shift" in config and source.recipe is None:
        return fixed | {"shift": shift}
    raise UserError(
        f"the schedule of {source.name} ({source.parts['scheduler'][1]}) has no shift to set. Leave out --flow-shift."
    )
