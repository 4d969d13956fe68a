"""The scheduler that a model's settings ask for, where that is not the one in its folder."""

from typing import Any

import diffusers

from vsa_pipelines.console import UserError
from vsa_pipelines.files import read_json_object
from vsa_pipelines.model.defaults import Defaults
from vsa_pipelines.model.fastwan import FastWanScheduler
from vsa_pipelines.model.source import ModelSource


def own_scheduler(source: ModelSource, settings: Defaults) -> dict[str, Any]:
    """As a keyword for `from_pretrained`, or nothing."""
    if settings.sampler == "fastwan":
        return {"scheduler": FastWanScheduler()}
    if settings.flow_shift is None:
        return {}
    class_name = source.parts["scheduler"][1]
    config = read_json_object(source.folder / "scheduler" / "scheduler_config.json")
    if config.get("use_flow_sigmas"):
        config["flow_shift"] = settings.flow_shift
    elif "shift" in config and source.recipe is None:
        config["shift"] = settings.flow_shift
    else:
        raise UserError(
            f"the schedule of {source.name} ({class_name}) has no shift to set. Leave out --flow-shift."
        )
    if config.get("use_dynamic_shifting"):  # it would work the shift out from the video's size
        config["use_dynamic_shifting"] = False
    return {"scheduler": getattr(diffusers, class_name).from_config(config)}
