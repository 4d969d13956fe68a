"""Loading MiniMax H3 and FastH3, which exist only as a modular pipeline."""

import importlib.util
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from vsa_backend.models._internal import GATES, fasth3, recorded_settings
from vsa_pipelines.console import UserError
from vsa_pipelines.model.defaults import DEFAULTS_FILE, Defaults, read_defaults
from vsa_pipelines.model.kinds import H3
from vsa_pipelines.model.source import ModelSource

FPS = 24
SHORTEST, LONGEST = 5, 15  # seconds


def check(source: ModelSource, settings: Defaults) -> None:
    """What the pipeline would refuse or ignore only after loading."""
    if settings.fps != FPS:
        raise UserError(f"MiniMax H3 makes {FPS} frames a second, in time with its sound. Leave out --fps.")
    if not SHORTEST * FPS <= (settings.num_frames or 0) <= LONGEST * FPS:
        raise UserError(
            f"MiniMax H3 makes {SHORTEST} to {LONGEST} seconds, so --num-frames must be from {SHORTEST * FPS} "
            f"to {LONGEST * FPS}, got {settings.num_frames}."
        )
    if settings.guidance not in (None, 1):
        warnings.warn("--guidance has no effect: MiniMax H3 has its guidance built in.", stacklevel=2)
    if "Qwen3VLProcessor" in source.parts.get("processor", ()) and not importlib.util.find_spec(
        "torchvision"
    ):
        raise UserError(
            "MiniMax H3's text encoder needs torchvision. Install the build that matches your PyTorch: "
            "pip install torchvision"
        )


def check_fasth3(source: ModelSource, from_image: bool) -> None:
    """Its weights have H3's shape, and only its recipe tells how to sample them."""
    is_named = "fasth3" in Path(source.absolute_name).name.lower()
    if not (source.recipe or is_named or _has_gates(source)):
        return
    if from_image:
        warnings.warn(
            "FastH3 was distilled on text alone, so it may not follow --image. MiniMax H3 itself does.",
            stacklevel=2,
        )
    stated, recorded = read_defaults(source.folder), recorded_settings(source.transformer)
    if source.recipe is None and (stated.steps is None or recorded.get("sparsity", stated.sparsity) is None):
        fault = (
            f"{source.name} looks like FastH3, but has no {fasth3.RECIPE_FILE} to give its steps and sparsity. "
            f"Copy that file from the release, or state both in {DEFAULTS_FILE}."
        )
        if not recorded:  # one saved after apply_vsa may be H3 with the user's own gates
            raise UserError(fault)
        warnings.warn(fault, stacklevel=2)


def _has_gates(source: ModelSource) -> bool:
    """A damaged file is left for loading to report."""
    for path in (source.folder / "transformer").glob("*.safetensors"):
        with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
            if any(GATES.attribute in name for name in file.keys()):  # noqa: SIM118
                return True
    return False


def from_pretrained(
    pipeline_class: Any, source: ModelSource, folder: Path, dtype: torch.dtype, loaded: Mapping[str, Any]
) -> Any:
    """Each other part is loaded from `folder` by itself, since `load_components` only logs a part that fails."""
    pipe, parts = pipeline_class.from_pretrained(str(folder), trust_remote_code=False), dict(loaded)
    for name in pipe.pretrained_component_names:
        if name in H3.unused_parts or name in loaded:
            continue
        if name not in source.parts:
            raise UserError(f"{source.name} lists no {name}, which MiniMax H3 needs.")
        weights = {"dtype": dtype, "use_safetensors": True} if name in source.skeletons else {}
        location = {"pretrained_model_name_or_path": str(folder), "subfolder": name}
        parts[name] = pipe.get_component_spec(name).load(**location, **weights)
    pipe.update_components(**parts)
    return pipe
