"""Generation and fine-tuning with Video Sparse Attention: the code behind the `vsa` command."""

import importlib
from typing import TYPE_CHECKING, Any

from vsa_pipelines.requirements import check_requirements

if TYPE_CHECKING:
    from vsa_pipelines.model.load import load_pipeline
    from vsa_pipelines.speedups.applying import apply_preset

__all__ = ["apply_preset", "load_pipeline"]
_HOMES = {"apply_preset": "speedups.applying", "load_pipeline": "model.load"}


def __getattr__(name: str) -> Any:
    # Imported on first use: `vsa --help` must not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_requirements()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
