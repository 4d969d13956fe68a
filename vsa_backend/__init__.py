"""Video Sparse Attention for stock diffusers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vsa_backend.attention import video_sparse_attention
from vsa_backend.config import Ramp
from vsa_backend.sdpa.context import sparse_sdpa

if TYPE_CHECKING:
    from vsa_backend.models import (
        Family,
        VSAAttnProcessor,
        apply_vsa,
        load_vsa,
        register_family,
        remove_vsa,
        save_vsa,
    )

__version__ = "0.4.0"
__all__ = [
    "Family",
    "Ramp",
    "VSAAttnProcessor",
    "__version__",
    "apply_vsa",
    "load_vsa",
    "register_family",
    "remove_vsa",
    "save_vsa",
    "sparse_sdpa",
    "video_sparse_attention",
]


def __getattr__(name: str) -> Any:
    """Only the names that need diffusers import it."""
    if name in __all__:
        return getattr(import_module("vsa_backend.models"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
