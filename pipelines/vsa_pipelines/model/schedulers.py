"""The scheduler that a model's settings ask for, and whether it adds noise."""

import re
from typing import Any

import diffusers

from vsa_pipelines.console import UserError
from vsa_pipelines.model import ltx2
from vsa_pipelines.model.defaults import Defaults
from vsa_pipelines.model.fastwan import FastWanScheduler
from vsa_pipelines.model.source import ModelSource
from vsa_pipelines.text import read_json_object

# In the class names of the schedulers that add noise whatever their config says.
_ALWAYS_NOISY = re.compile(
    "Ancestral|SDE|Stochastic|LCM|TCD|SCM|DDPM|SASolver|CogVideoXDPM|CosineDPM|FastWan"
)


def adds_noise(scheduler: Any) -> bool:
    """Whether its steps mix fresh noise into the latents."""
    config = scheduler.config
    if config.get("stochastic_sampling") or config.get("algorithm_type", "").startswith("sde"):
        return True
    return any(_ALWAYS_NOISY.search(base.__name__) for base in type(scheduler).__mro__)


def scheduler_config(source: ModelSource) -> dict[str, Any]:
    return read_json_object(source.folder / "scheduler" / "scheduler_config.json")


def has_distilled_schedule(source: ModelSource) -> bool:
    return ltx2.is_ltx2(source.kind.class_name) and ltx2.is_unshifted(scheduler_config(source))


def scheduler_for(source: ModelSource, settings: Defaults) -> Any:
    """One like the scheduler that the pipeline will have, before that loads."""
    return own_scheduler(source, settings).get("scheduler") or _changed(source, {})


def own_scheduler(source: ModelSource, settings: Defaults) -> dict[str, Any]:
    """As a keyword for `from_pretrained`, or nothing if the one in the model's folder will do."""
    if settings.sampler == "fastwan":
        return {"scheduler": FastWanScheduler()}
    changes: dict[str, Any] = {}
    if settings.sampler == ltx2.SAMPLER:
        changes |= ltx2.UNSHIFTED
    elif has_distilled_schedule(source):  # and the user has undistilled weights
        changes |= ltx2.SHIFTED
    if settings.flow_shift is not None:
        changes |= _with_shift(source, settings.flow_shift)
    return {"scheduler": _changed(source, changes)} if changes else {}


def _changed(source: ModelSource, changes: dict[str, Any]) -> Any:
    name = source.parts["scheduler"][1]
    scheduler_class: Any = (
        FastWanScheduler if name == FastWanScheduler.__name__ else getattr(diffusers, name, None)
    )
    if scheduler_class is None:
        raise UserError(f"the scheduler of {source.name} is a {name}, which is not in diffusers.")
    return scheduler_class.from_config(scheduler_config(source) | changes)


def _with_shift(source: ModelSource, shift: float) -> dict[str, Any]:
    config = scheduler_config(source)
    # Dynamic shifting would work the shift out from the video's size.
    fixed = {"use_dynamic_shifting": False} if "use_dynamic_shifting" in config else {}
    if source.kind.class_name == "LTXConditionPipeline" and "shift" in config:
        return ltx2.UNSHIFTED  # its call is given timesteps that are shifted already
    if config.get("use_flow_sigmas"):
        return fixed | {"flow_shift": shift}
    if "shift" in config and source.recipe is None:
        return fixed | {"shift": shift}
    raise UserError(
        f"the schedule of {source.name} ({source.parts['scheduler'][1]}) has no shift to set. Leave out --flow-shift."
    )
