"""The installed peers on the same work: fastvideo-kernel 0.3.2, and the 8-bit attentions of comfy-kitchen 0.2.44."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_backend import video_sparse_attention
from vsa_backend.ops import Selection, block_sparse_attention
from vsa_backend.tiles import TILE_TOKENS
from vsa_backend.torch_backend.attention import sdpa
from vsa_backend.torch_backend.mean import tile_sizes
from vsa_pipelines.bench.measure import Case, check, relative_error
from vsa_pipelines.bench.workloads import Workload
from vsa_pipelines.console import say


class _Peer:
    """Its kernels take padded tiles with heads first, so its attention layer copies into that order and back."""

    def __init__(self, workload: Workload, selection: Selection) -> None:
        # Its wheel bundles a copy of the driver that is never initialised. This makes it link to the real one.
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        self.library = import_module("fastvideo_kernel")
        device, self.tiles = selection.indices.device, workload.tiling.tiles
        layout = self.library.build_vsa_metadata(workload.grid)
        self.tile_order, self.real_slots = layout["tile_partition_indices"], layout["non_pad_index"]
        self.slots = self.real_slots[self.tile_order.argsort()]
        self.sizes, self.top_k = tile_sizes(workload.tiling, device).int(), workload.top_k
        self.lists = F.pad(selection.indices, (0, self.tiles - self.top_k)), selection.counts
        self.padded: Tensor | None = None

    def tile(self, *inputs: Tensor) -> list[Tensor]:
        stacked = torch.cat(inputs)
        if self.padded is None or torch.is_grad_enabled():  # at inference its layer reuses the buffer
            padded = stacked.new_zeros(len(inputs), self.tiles * TILE_TOKENS, *stacked.shape[2:])
            self.padded = None if torch.is_grad_enabled() else padded
        else:
            padded = self.padded
        padded[:, self.real_slots] = stacked[:, self.tile_order]
        return [x.transpose(1, 2).contiguous() for x in padded.chunk(len(inputs))]

    def untile(self, out: Tensor) -> Tensor:
        return out.transpose(1, 2)[:, self.slots]

    def kernel(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.library.block_sparse_attn_from_indices(q, k, v, *self.lists, self.sizes)[0]

    def pre_tiled(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        return self.library.video_sparse_attn(q, k, v, self.sizes, self.sizes, self.top_k, (4, 4, 4), gate)

    def whole(self, *inputs: Tensor) -> Tensor:
        return self.untile(self.pre_tiled(*self.tile(*inputs)))


def _paths() -> list[str]:
    """It falls back to Triton in silence, so ask whether its CUDA kernel is there."""
    dispatch = import_module("fastvideo_kernel.block_sparse_attn")
    if torch.cuda.get_device_capability() == (9, 0) and dispatch._get_sm90_ops()[0] is not None:
        return ["cuda", "triton"]
    say("FastVideo's CUDA kernel does not load with this GPU and PyTorch: timing its Triton kernel only.")
    return ["triton"]


def fastvideo_cases(workload: Workload, inputs: Sequence[Tensor], selection: Selection) -> Iterator[Case]:
    peer, (q, k, v, gate) = _Peer(workload, selection), inputs
    tiled = peer.tile(*inputs)
    for path in _paths():
        name = f"FastVideo {path}"
        with mock.patch.dict(os.environ, FASTVIDEO_VSA_TRITON=str(int(path == "triton"))):
            ours = block_sparse_attention(q, k, v, workload.grid, selection)
            notes = check(name, [relative_error(peer.untile(peer.kernel(*tiled[:3])), ours)], 1e-2)
            # It scores tiles in bf16, so many of its rows swap a near-tied tile. The other rows must agree.
            ours = video_sparse_attention(q, k, v, workload.grid, top_k=workload.top_k, gate=gate)
            by_token = (peer.whole(*inputs) - ours)[0, :, -1].norm(dim=-1) / ours[0, :, -1].norm(dim=-1)
            check(name, [by_token.float().quantile(0.1).item()], 1e-2)
            yield Case(name, peer.whole, inputs, backward=True)
            yield Case(f"{name}, pre-tiled", peer.pre_tiled, tiled)
            yield Case(f"{name}, kernel alone", peer.kernel, tiled[:3], backward=True, notes=notes)


def spark_runs_on(q: Tensor) -> bool:
    """Sol has the same kernels. False in silence only if comfy-kitchen is not installed."""
    if not find_spec("comfy_kitchen"):
        return False
    runs = import_module("comfy_kitchen").sol_attn_is_available(q.device, q.shape[-1])
    if not runs:
        say("comfy-kitchen's kernels do not run on this device, so Spark and Sol are left out.")
    return runs


def spark(q: Tensor, k: Tensor, v: Tensor, sparsity: float) -> Tensor:
    return import_module("comfy_kitchen").sol_attn(q, k, v, topk_ratio=1 - sparsity, key_order_from=0)


def sol(q: Tensor, k: Tensor, v: Tensor, **options: float) -> Tensor:
    """With no options this is diffusers' backend `comfy_kitchen_sol`, which finds its own sparsity."""
    return import_module("comfy_kitchen").sol_attn(q, k, v, **options)


def dense_int8_runs_on(q: Tensor) -> bool:
    return bool(find_spec("comfy_kitchen")) and import_module("comfy_kitchen").int8_attention_is_available(
        q.device
    )


def dense_int8(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """As diffusers' backend `comfy_kitchen_int8` calls it."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return import_module("comfy_kitchen").int8_attention(q, k, v).transpose(1, 2)


def kitchen_cases(q: Tensor, k: Tensor, v: Tensor, sparsity: float) -> Iterator[Case]:
    """With nearly every tile kept each must be dense attention, up to its INT8 products."""
    last = q[:, :, -1:].contiguous(), k[:, :, -1:].contiguous(), v[:, :, -1:].contiguous()

    def case(name: str, timed: Callable[..., Tensor], nearly_dense: Callable[..., Tensor]) -> Case:
        notes = check(name, [relative_error(nearly_dense(*last), sdpa(*last))], 5e-2)
        return Case(name, timed, (q, k, v), notes=notes)

    if spark_runs_on(q):
        yield case("Spark", partial(spark, sparsity=sparsity), partial(spark, sparsity=1e-4))
        yield case("Sol", sol, partial(sol, topk_ratio=1 - 1e-4))
    if dense_int8_runs_on(q):
        yield case("dense, comfy-kitchen int8", dense_int8, dense_int8)
