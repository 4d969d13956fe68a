"""Replaying fused blocks from CUDA graphs, for videos so short that the GPU would wait for Python.

A graph holds the addresses of the weights, and skips all Python. So each call first checks that the block is as it was.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor
from peft.tuners import lora
from torch import Tensor, nn

from vsa_backend import VSAAttnProcessor
from vsa_backend.models._internal import Forward, attends_natively
from vsa_pipelines.speedups.fused_linears import BASE_LAYERS, does_nothing, is_plain
from vsa_pipelines.speedups.streaming import WEIGHTS_MOVE

# Tokens times channels. With more, an H100 takes longer to run a block than a slow host takes to launch it.
MOST_ELEMENTS = 40_000_000
MOST_GRAPHS = 64  # for a block. A ramp of sparsities takes one for each step

_FIXED_PARTS = (*BASE_LAYERS, FeedForward, GELU, FP32LayerNorm, nn.RMSNorm)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)

# From the tokens and a block's other inputs to the new tokens.
Run = Callable[..., Tensor]


class Replayer:
    """For one transformer. A block is recorded the second time that it is called alike, when its kernels exist."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recording: _Recording | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replayer, ()

    def __call__(
        self, block: nn.Module, run: Run, inputs: Sequence[Tensor], sent: Forward | None = None
    ) -> Tensor:
        if not _is_worth_replaying(inputs[0]):
            self._recording = None
            return run(*inputs)
        if (state := state_of(block, sent)) is None:
            return run(*inputs)
        inputs = [each.contiguous() for each in inputs]
        stream = torch.cuda.current_stream(inputs[0].device)
        shapes = [(each.shape, each.dtype) for each in inputs]
        signature = stream, torch.is_inference_mode_enabled(), shapes
        with self._lock:
            recording = self._recording
            if (
                recording is None
                or recording.signature != signature
                or recording.states.get(block, state) != state
            ):
                recording = self._recording = _Recording(signature, recording)
            recording.states[block] = state
            return recording.call(block, run, inputs, sent and sent._replace(symbolic=None))


class _Recording:
    """The graphs for one signature and one state of the blocks. They share their inputs and working memory."""

    def __init__(self, signature: object, earlier: "_Recording | None") -> None:
        self.signature = signature
        self.states: dict[nn.Module, list[object]] = {}
        self.graphs: dict[nn.Module, dict[Hashable, torch.cuda.CUDAGraph | None]] = {}
        self.inputs: list[Tensor] = []
        self.pool: Any = None
        self.stream: Any = earlier and earlier.stream  # cuBLAS keeps a workspace for each one, for good

    def call(self, block: nn.Module, run: Run, inputs: list[Tensor], key: Hashable) -> Tensor:
        graphs = self.graphs.setdefault(block, {})
        if key not in graphs:
            output = run(*inputs)
            if len(graphs) < MOST_GRAPHS:
                graphs[key] = None
            return output
        graph = graphs[key] = graphs[key] or self._record(run, inputs)
        torch._foreach_copy_(self.inputs, inputs)
        graph.replay()
        return self.inputs[0].clone()

    def _record(self, run: Run, inputs: list[Tensor]) -> torch.cuda.CUDAGraph:
        if self.pool is None:
            torch.cuda.empty_cache()  # while recording, PyTorch cannot free what it or earlier graphs hold
            self.inputs = [torch.empty_like(each) for each in inputs]
        if self.stream is None or self.stream.device != inputs[0].device:
            self.stream = torch.cuda.Stream(inputs[0].device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            # "relaxed" lets other threads go on, and the garbage collector free other graphs.
            graph.capture_begin(self.pool, capture_error_mode="relaxed")
            try:
                self.inputs[0].copy_(run(*self.inputs))
            finally:
                graph.capture_end()
        self.pool = graph.pool()
        return graph


def _is_worth_replaying(x: Tensor) -> bool:
    return x.is_cuda and x.numel() <= MOST_ELEMENTS and not torch.cuda.is_current_stream_capturing()


def state_of(block: nn.Module, sent: Forward | None) -> list[object] | None:
    """All of the block that decides what it launches. None if some code must run in each call, or may have to."""
    if vars(block).get(WEIGHTS_MOVE) or torch.overrides.has_torch_function((block.scale_shift_table,)):
        return None
    state: list[object] = []
    parts: list[Any] = [block]
    for part in parts:
        if is_plain(part, lora.Linear):
            state += tuple(part.active_adapters), dict(part.scaling), part.merged, part.disable_adapters
        elif is_plain(part, WanAttention) and _repeats_itself(part.processor, sent):
            state += part.processor, part.fused_projections
        elif not (
            type(part) in _CONTAINERS or is_plain(part, *_FIXED_PARTS) or does_nothing(part) or part is block
        ):
            return None
        state.append(type(part))
        for tensor in *part._parameters.values(), *part._buffers.values():
            if tensor is not None:
                state += tensor.data_ptr(), tensor.shape, tensor.dtype
        parts += [child for child in part._modules.values() if child is not None]
    return state


def _repeats_itself(processor: Any, sent: Forward | None) -> bool:
    is_ours = type(processor) is VSAAttnProcessor and processor._only_attends(sent)
    return (is_ours or type(processor) is WanAttnProcessor) and attends_natively(processor)
