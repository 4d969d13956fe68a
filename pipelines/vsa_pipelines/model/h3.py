"""Loading MiniMax H3 and FastH3, which exist only as a modular pipeline."""

import importlib.util
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from vsa_pipelines.console import UserError
from vsa_pipelines.model.defaults import Defaults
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
