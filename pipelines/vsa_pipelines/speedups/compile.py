"""`--compile`: compiling a transformer's blocks, which fuses the norms and elementwise work between the products."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from vsa_backend._internal import build_obstacle, device_obstacle
from vsa_backend.models._internal import offloading_call, transformers_of
from vsa_pipelines.speedups.speedup import Speedup, Target, attention_width, blocks_of

# Wan 1.3B on an H100 compiles in about this long, and each pass then saves this much for a token, channel and block.
_COMPILING_SECONDS = 8
_SECONDS_SAVED = 6e-11


class Compile(Speedup):
    values, off, changes_video, alternative = ("on", "off"), "off", False, "fuse"

    def obstacle(self, target: Target) -> str | None:
        """PyTorch would only find out at the first step."""
        if target.device.type == "cpu":
            return _missing_cpp_compiler()
        if target.device.type != "cuda":
            return None
        # Before 2.13, Inductor hands Triton an FP8 type that it has only from Ada on.
        is_old = torch.__version__ < "2.13.0.dev" and torch.cuda.get_device_capability(target.device) < (8, 9)
        if is_old and "FP8" in target.formats:
            return f"torch {torch.__version__} cannot compile FP8 weights for a GPU older than Ada (2.13 can)"
        return build_obstacle() if find_spec("triton") else "Triton is not installed"

    def why_no_gain(self, target: Target) -> str | None:
        if "fuse" in target.chosen:
            return "the fused blocks are faster"
        if target.offload == "sequential" or any(map(offloading_call, target.transformers.values())):
            return "offloading by layer would break the compiled blocks apart"
        return super().why_no_gain(target) or (device_obstacle(target.device) and "Triton cannot run here")

    def apply(self, pipe: Any, target: Target) -> None:
        """Later hooks stay out of the graphs. A cache's would break them, and differ for every block."""
        for transformer in target.transformers.values():
            # H3 does not pad its prompts, so its blocks are compiled for any length.
            dynamic = True if type(transformer).__name__ == "MiniMaxH3Transformer3DModel" else None
            for block in blocks_of(transformer):
                if not hasattr(block, "_vsa_forward"):
                    block.forward = block._vsa_forward = _Forward(block.forward)
                block._vsa_forward.compiled = torch.compile(block._vsa_forward.eager, dynamic=dynamic)

    def remove(self, pipe: Any) -> None:
        for transformer in transformers_of(pipe).values():
            for block in blocks_of(transformer):
                if not hasattr(block, "_vsa_forward"):
                    continue
                block._vsa_forward.compiled = None
                if block.forward is block._vsa_forward:
                    block.forward = block._vsa_forward.eager
                    del block._vsa_forward


class _Forward:
    """A block's forward, compiled or not. While a later hook calls it, it can only be switched."""

    def __init__(self, eager: Callable[..., Any]) -> None:
        self.eager = eager
        self.compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.compiled or self.eager)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy runs eagerly, as that of any compiled module does."""
        return _Forward, (self.eager,)


def repays_compiling(target: Target, passes: int) -> bool:
    """Whether a run of so many passes in all is faster for it."""
    transformer, speedup = next(iter(target.transformers.values())), Compile("on")
    work = passes * target.tokens * attention_width(transformer) * len(blocks_of(transformer))
    is_long = work * _SECONDS_SAVED >= _COMPILING_SECONDS
    return is_long and not (speedup.why_no_gain(target) or speedup.obstacle(target))


def _missing_cpp_compiler() -> str | None:
    from torch._inductor.cpp_builder import get_cpp_compiler  # slow to import

    try:
        get_cpp_compiler()
    except RuntimeError:
        return "compiling for the CPU needs a C++ compiler, and PyTorch finds none. Install g++, or name one in CXX"
    return None
