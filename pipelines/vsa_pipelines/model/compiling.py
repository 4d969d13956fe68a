"""Compiling a transformer's blocks, which fuses the norms and elementwise work between the products."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

import torch
from tqdm import tqdm

from vsa_backend._internal import build_obstacle
from vsa_backend.models._internal import family_of, patch_of, transformers_of
from vsa_pipelines.console import UserError
from vsa_pipelines.model.headers import FP8
from vsa_pipelines.model.kinds import H3, PipelineKind
from vsa_pipelines.model.source import ModelSource

# Wan 1.3B on an H100 compiles in about this long, and each pass then saves this much for a token, channel and layer.
_COMPILING_SECONDS = 8
_SECONDS_SAVED = 6e-11
_MOST_GRAPHS = 128  # a comparison has a few for each setting. Past the limit PyTorch would run blocks eagerly


def repays_compiling(source: ModelSource, grid: tuple[int, ...], passes: int) -> bool:
    config = source.transformer.config
    width = config.num_attention_heads * config.attention_head_dim
    return passes * math.prod(grid) * width * source.layers * _SECONDS_SAVED >= _COMPILING_SECONDS


def compiling_obstacle(device: torch.device, stored_dtypes: Iterable[str]) -> str | None:
    """Before torch 2.13, Inductor hands Triton an FP8 type that it has only from Ada on."""
    if device.type != "cuda" or FP8.isdisjoint(stored_dtypes) or torch.__version__ >= "2.13.0.dev":
        return None
    if torch.cuda.get_device_capability(device) >= (8, 9):
        return None
    return f"torch {torch.__version__} cannot compile FP8 weights for a GPU older than Ada (2.13 can)"


def check_compiler(device: torch.device) -> None:
    """PyTorch would only find out at the first step, after the weights have loaded."""
    from torch._inductor.cpp_builder import get_cpp_compiler  # slow to import

    if device.type == "cuda":
        if obstacle := build_obstacle() if find_spec("triton") else "Triton is not installed":
            raise UserError(f"cannot compile for {device}: {obstacle}. Correct that, or give --compile off.")
    elif device.type == "cpu":
        try:
            get_cpp_compiler()
        except RuntimeError as error:
            raise UserError(
                "compiling for the CPU needs a C++ compiler, and PyTorch finds none. Install one, such as g++, "
                "name it in CXX, or give --compile off."
            ) from error


def blocks_of(transformer: Any) -> list[Any]:
    names = family_of(transformer).blocks
    lists = (names,) if isinstance(names, str) else names
    return [block for name in lists for block in getattr(transformer, name)]


def compile_blocks(pipe: Any, kind: PipelineKind, under_hooks: bool = False) -> None:
    """H3 does not pad its prompts, so its blocks are compiled for any length.

    `under_hooks` keeps later hooks out of the graphs. A cache's would break them, and differ for every block.
    """
    for transformer in transformers_of(pipe).values():
        if under_hooks:
            for block in blocks_of(transformer):
                block.forward = torch.compile(block.forward)
            continue
        try:
            transformer.compile_repeated_blocks(dynamic=True if kind == H3 else None)
        except ValueError:  # CogVideoX and Cosmos do not name their blocks
            for block in blocks_of(transformer):
                block.compile()


def room_for_graphs() -> AbstractContextManager[None]:
    return torch.compiler.config.patch(recompile_limit=_MOST_GRAPHS)  # type: ignore[attr-defined]


class CompilingNotice:
    """Hooks that show a line under the progress bar during the first pass of each kind, which compiles."""

    def __init__(self, pipe: Any) -> None:
        self._seen: set[tuple[Any, ...]] = set()
        self._line: tqdm | None = None
        for transformer in transformers_of(pipe).values():
            transformer.register_forward_pre_hook(self._show)
            transformer.register_forward_hook(self._clear, always_call=True)

    def _show(self, transformer: Any, *_: object) -> None:
        patch = patch_of(transformer)
        assert patch is not None
        running = patch.thread.running
        is_dense = running.baseline or patch.settings.is_dense_step(running.step)
        if (kind := (patch.settings, running.baseline, is_dense)) not in self._seen:
            self._seen.add(kind)
            self._line = tqdm(
                bar_format=f"Compiling for {'dense' if is_dense else 'sparse'} steps...", leave=False
            )

    def _clear(self, *_: object) -> None:
        if self._line is not None:
            self._line.close()
            self._line = None
