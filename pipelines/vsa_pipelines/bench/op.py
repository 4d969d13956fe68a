"""The attention op beside its peers, and each stage's kernel beside its plain PyTorch form."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vsa_backend import ops, video_sparse_attention
from vsa_backend.attention import attend, prepared
from vsa_backend.error import error_and_share
from vsa_backend.ops.mass import tile_mass
from vsa_backend.ops.stages import Inputs, selection_of
from vsa_backend.selection import DEFAULT_SPARSITY, in_millionths, kept_tiles
from vsa_backend.torch_backend.attention import sdpa
from vsa_pipelines.bench.measure import Case, check, relative_error, with_gradients
from vsa_pipelines.bench.peers import fastvideo_cases, kitchen_cases
from vsa_pipelines.bench.workloads import Workload
from vsa_pipelines.console import UserError

_DENSE_UP_TO = 120_000  # tokens; past that one call takes seconds
_CHECKED_TILES = 150  # a row, at most: with more the torch backend would take minutes
_TOLERANCE = 0.5  # large, since v is noise: it keeps about as many tiles as the default sparsity


@dataclass(frozen=True)
class OpBenchmark:
    """`vsa` mode and dense attention. `grouped` adds that mode; `full` also the other forms and the peers."""

    workload: Workload
    full: bool = False
    grouped: bool = False

    @property
    def name(self) -> str:
        return self.workload.name

    def cases(self, device: torch.device) -> Iterator[Case]:
        workload = self.workload
        inputs = workload.inputs(device)
        q, k, v, _ = inputs
        if (
            workload.hot_tiles
            and workload.selection(q, k).to_mask().all(-2).sum(-1).min() < workload.hot_tiles
        ):
            raise UserError(f"the inputs of {workload.name} did not make {workload.hot_tiles} tiles hot")
        yield self._whole_op("vsa", inputs)
        if self.full or self.grouped:
            yield from self._grouped_cases(q, k, v)
        if self.full:
            for mode, sparsity, tensors in (
                ("vsa", workload.sparsity, inputs),
                ("grouped", DEFAULT_SPARSITY, inputs[:3]),
            ):
                yield self._in_int8(mode, mode, sparsity, tensors)
            yield self._in_int8("dense", "grouped", 0, inputs[:3])
            yield from self._tolerance_cases(q, k, v)
            grouped, quarter = partial(video_sparse_attention, mode="grouped"), q[:, -q.shape[1] // 4 :]
            yield Case("grouped, head size 96", grouped, [x[..., :96].contiguous() for x in (q, k, v)])
            yield Case("grouped, a quarter of q", grouped, (quarter, k, v))
            yield Case("dense, a quarter of q", dense_attention, (quarter, k, v))
            yield from kitchen_cases(q, k, v, DEFAULT_SPARSITY)
            yield self._whole_op("pooled", inputs[:3])
            selection = workload.selection(q, k)
            kernel = partial(ops.block_sparse_attention, grid=workload.grid, selection=selection)
            yield Case("vsa, kernel alone", kernel, inputs[:3], backward=True)
            if find_spec("fastvideo_kernel"):
                yield from fastvideo_cases(workload, inputs, selection)
        if workload.tiling.tokens <= _DENSE_UP_TO and not workload.hot_tiles:
            yield Case(
                "dense", dense_attention, (q, k, v), backward=self.full or workload.tiling.tokens < 20_000
            )

    def _grouped_cases(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[Case]:
        """At the default sparsity, which stock weights get. Checked as `_whole_op` is, given the kernels' choices."""
        tiling = self.workload.tiling.in_mode("grouped")
        op = partial(video_sparse_attention, mode="grouped")
        top_k = min(kept_tiles(DEFAULT_SPARSITY, tiling.tiles), _CHECKED_TILES)
        last_head = prepared(
            Inputs(q=q[:, :, -1:], k=k[:, :, -1:], v=v[:, :, -1:], mode="grouped", top_k=top_k)
        )
        selection = selection_of(last_head)
        given = last_head._replace(indices=selection.indices, counts=selection.counts, backend="torch")

        def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attend(given._replace(q=q, k=k, v=v)).out

        want = with_gradients(plain, [x[:, :, -1:] for x in (q, k, v)])
        got = [x[:, :, -1:] for x in with_gradients(partial(op, top_k=top_k), (q, k, v))]
        notes = check("grouped", list(map(relative_error, got, want)), 2e-2)
        yield Case("grouped", op, (q, k, v), backward=self.full, notes=notes)
        yield Case("grouping alone", ops.group_tokens, (q, k))

    def _tolerance_cases(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[Case]:
        """A tolerance, checked by the error that it gives, and the `top_k` that keeps as many tiles."""
        inputs = Inputs(q=q, k=k, v=v, mode="grouped", tolerance=in_millionths(_TOLERANCE))
        errors, shares = error_and_share(inputs, attend(inputs))
        share, op = shares.mean().item(), partial(video_sparse_attention, mode="grouped")
        notes = check("tolerance", errors.flatten().tolist(), 1.3 * _TOLERANCE) | {
            "share_kept": round(share, 3)
        }
        yield Case("grouped, a tolerance", partial(op, tolerance=_TOLERANCE), (q, k, v), notes=notes)
        top_k = round(share * inputs.keys.video_tiles)
        yield Case("grouped, its share", partial(op, top_k=top_k), (q, k, v))

    def _in_int8(self, name: str, mode: str, sparsity: float, inputs: Sequence[Tensor]) -> Case:
        """Checked against the same op in bf16. Sparse steps have weights in E5M2, which is coarser."""

        def op(precision: str, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None) -> Tensor:
            return video_sparse_attention(
                q, k, v, self.workload.grid, gate=gate, mode=mode, sparsity=sparsity, precision=precision
            )

        name, error = f"{name}, int8", relative_error(op("int8", *inputs), op("native", *inputs))
        return Case(name, partial(op, "int8"), inputs, notes=check(name, [error], 8e-2 if sparsity else 5e-2))

    def _whole_op(self, mode: str, inputs: Sequence[Tensor]) -> Case:
        """Checked on its last head, gradients too, against the torch backend in fp32."""
        workload = self.workload

        def op(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None, **options: Any) -> Tensor:
            return video_sparse_attention(q, k, v, workload.grid, gate=gate, mode=mode, **options)

        checked = partial(op, top_k=min(workload.top_k, _CHECKED_TILES))
        want = with_gradients(partial(checked, backend="torch"), [x[:, :, -1:].float() for x in inputs])
        got = [x[:, :, -1:] for x in with_gradients(checked, inputs)]
        # A hot channel makes the logits large, and with them bf16's rounding of the gradients.
        notes = check(mode, list(map(relative_error, got, want)), 5e-2 if workload.hot_tiles else 2e-2)
        sizes = {
            "tokens": workload.tiling.tokens,
            "kept_pairs": workload.heads * workload.tiling.tiles * workload.top_k,
        }
        return Case(mode, partial(op, sparsity=workload.sparsity), inputs, backward=True, notes=notes | sizes)


def dense_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """cuDNN where the GPU has it: on Hopper it is PyTorch's fastest."""
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return sdpa(q, k, v)


@dataclass(frozen=True)
class StageBenchmark:
    workload: Workload

    @property
    def name(self) -> str:
        return self.workload.name

    def _stages(self, device: torch.device) -> dict[str, Callable[..., Any]]:
        grid, top_k = self.workload.grid, self.workload.top_k
        q, k, v, gate = self.workload.inputs(device)
        selection, angles = self.workload.selection(q, k), v[0, :, 0].float()
        # An indexer of four heads for each attention head, on tiles.
        keys = ops.block_mean(k, grid)[0].transpose(0, 1)[..., :64].contiguous()
        queries = torch.stack([keys.roll(head, 1) for head in range(4)], 2)
        return {
            "rms_norm with rope": partial(
                ops.rms_norm, q, gate[0, 0].flatten(), rotary=(angles.cos(), angles.sin())
            ),
            "block_mean": partial(ops.block_mean, q, grid),
            "topk_select": partial(ops.topk_select, self.workload.scores(q, k), top_k),
            "block_sparse_attention": partial(ops.block_sparse_attention, q, k, v, grid, selection),
            "reverse_index": partial(ops.reverse_index, selection),
            "token_table": partial(ops.token_table, selection, grid),
            "indexer_topk": partial(ops.indexer_topk, queries, keys, keys[..., :4], top_k),
            "tile_mass": partial(tile_mass, q, k, grid),
            "flash_attention": partial(ops.flash_attention, q, k, v),
            "flash_attention, causal": partial(ops.flash_attention, q, k, v, True),
        }

    def cases(self, device: torch.device) -> Iterator[Case]:
        for name, stage in self._stages(device).items():
            kernel, plain = partial(stage, backend="auto"), partial(stage, backend="torch")
            notes = check(name, [relative_error(_main_result(kernel()), _main_result(plain()))], 1e-2)
            yield Case(name, kernel, notes=notes)
            yield Case(f"{name}, torch", plain)


def _main_result(result: Any) -> Tensor:
    if isinstance(result, Tensor):
        return result
    if isinstance(result, ops.Selection):
        return result.to_mask()
    return max(map(_main_result, result), key=Tensor.numel)
