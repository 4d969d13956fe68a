"""Count the work of the forward kernel, time it beside its limits, and print a Markdown table.

Needs a CUDA GPU. docs/performance.md explains the rows.
"""

import argparse
import math
import subprocess
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import TILE, Extent
from vsa_backend.kernels.attention.forward import launch_forward
from vsa_backend.kernels.attention.loop import Keys, Pair, find_bundle, sweep_pooled, sweep_tokens
from vsa_backend.kernels.attention.operands import Operands, shared_arguments, sparse_operands
from vsa_backend.kernels.attention.schedule import sparse_schedule
from vsa_backend.kernels.attention.softmax import DIRECT_LIMIT
from vsa_backend.ops import block_mean
from vsa_backend.ops.scores import select_tiles
from vsa_backend.problem import SparseProblem
from vsa_backend.tiles import TILE_TOKENS, ceil_div
from vsa_backend.torch_backend.mean import tile_sizes
from vsa_pipelines.bench.op import dense_attention
from vsa_pipelines.bench.workloads import WAN_480P, WAN_720P, Workload

COLUMNS = tl.constexpr(8)  # of the products that use up the loads: an eighth of a real step's arithmetic


def problem_of(workload: Workload, pooled: bool, device: torch.device) -> SparseProblem:
    q, k, v, gate = workload.inputs(device)
    q_mean, k_mean, v_mean = (block_mean(x, workload.grid) for x in (q, k, v))
    selection = select_tiles(q_mean, k_mean, workload.grid, workload.top_k, pooled, "torch")
    k_mean, v_mean = k_mean.to(q.dtype), v_mean.to(q.dtype)
    problem = SparseProblem(q=q, k=k, v=v, queries=workload.tiling, keys=workload.tiling, selection=selection)
    # Any coarse term costs the same, so the means of v stand in for it.
    return (
        problem._replace(k_mean=k_mean, v_mean=v_mean)
        if pooled
        else problem._replace(gate=gate, coarse=v_mean)
    )


def keys_a_query(problem: SparseProblem) -> float:
    """How many keys the formulas have a query see, on average. This does not depend on the kernel."""
    sizes = tile_sizes(problem.keys, problem.q.device)
    keys = torch.where(problem.selection.to_mask(), sizes, 0 if problem.k_mean is None else 1).sum(-1)
    return ((keys * sizes).sum(-1).mean() / sizes.sum()).item()


def steps(x: Operands, problem: SparseProblem) -> int:
    """Of all the programs together."""
    assert x.plan is not None and x.query_table is not None
    _, wholes, _, quarters = x.plan.spans.view(-1, problem.queries.tiles, 4)[
        :, x.query_table.bundles > 0
    ].unbind(-1)
    pooled = ceil_div(problem.keys.video_tiles, TILE_TOKENS) if x.pooled else 0
    return int((wholes + (quarters + 3) // 4 + pooled).sum())


@triton.jit
def _sum_step(
    sums: tl.tensor, ones: tl.tensor, k: tl.tensor, v: tl.tensor, tokens: tl.tensor, bias: tl.tensor
) -> tl.tensor:
    """Sums by products, because Triton reads ahead only for those."""
    return tl.dot(v, ones, tl.dot(k, ones, sums))


@triton.jit
def _load(
    sums: tl.tensor,
    x: Operands,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    pooled_k_desc: tl.tensor_descriptor,
    pooled_v_desc: tl.tensor_descriptor,
    query_tokens: tl.tensor,
    query_video_tiles: tl.tensor,
    key_tokens: tl.tensor,
    key_tiles: tl.tensor,
    key_video_tiles: tl.tensor,
    frame_pitch: tl.tensor,
    row_pitch: tl.tensor,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    bundle = find_bundle(x.query_table, query_tokens, query_video_tiles)
    if bundle.size > 0:
        pair = Pair(x.k, x.v, k_desc, v_desc, frame_pitch, row_pitch, None, None)
        extent = Extent(key_tokens, key_tiles, key_video_tiles)
        keys = Keys(pair, x.plan, x.pooled, (pooled_k_desc, pooled_v_desc), x.kept, extent)
        ones = tl.full([DIM, COLUMNS], 1, tl.load(x.k.base).dtype)
        totals = sweep_tokens(
            _sum_step, tl.zeros([TILE, COLUMNS], tl.float32), ones, keys, bundle, DIM, CAUSAL
        )
        totals = sweep_pooled(_sum_step, totals, ones, keys, bundle, DIM)
        tl.store(sums + bundle.row, tl.sum(totals) / COLUMNS)


def loads_alone(problem: SparseProblem, arguments: dict[str, object]) -> Tensor:
    """Load the keys and values as the forward does. [batch, heads, tiles]: the sum of what each program loaded."""
    sums = torch.zeros_like(problem.selection.counts, dtype=torch.float32)
    _load[sums.shape[::-1]](sums, **arguments)
    return sums


def sustained_ms(call: Callable[[], object]) -> float:
    """The warm-up is long enough for the clock to settle at the power limit."""
    return triton.testing.do_bench(call, warmup=500, rep=1000, return_mode="median")


def clock_mhz(call: Callable[[], object], milliseconds: float) -> int:
    """Read while a second's worth of calls is queued."""
    for _ in range(math.ceil(1000 / milliseconds)):
        call()
    gpu = f"--id=GPU-{torch.cuda.get_device_properties().uuid}"
    query = ["nvidia-smi", gpu, "--query-gpu=clocks.sm", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


def profile(workload: Workload, pooled: bool) -> dict[str, str]:
    problem = problem_of(workload, pooled, torch.device("cuda"))
    schedule = sparse_schedule(problem)
    operands = sparse_operands(problem, schedule)
    q, k, v = problem.q, problem.k, problem.v
    kernel = partial(launch_forward, operands, schedule)
    keys, rows = keys_a_query(problem), steps(operands, problem) * TILE_TOKENS
    direct = sustained_ms(kernel)
    clock = clock_mhz(kernel, direct)
    with mock.patch.dict(DIRECT_LIMIT, {q.dtype: 0}):
        online = sustained_ms(kernel)
    loads = sustained_ms(partial(loads_alone, problem, shared_arguments(operands, schedule)))
    dense = sustained_ms(partial(dense_attention, q, k, v))
    return {
        "keys that a query sees": f"{keys:,.0f}",
        "kernel, ms": f"{direct:#.3g}",
        "with the online softmax, ms": f"{online:#.3g}",
        "its loads alone, ms": f"{loads:#.3g}",
        "GB loaded": f"{2 * rows * workload.dim * q.itemsize / 1e9:.3g}",
        "TFLOP/s": f"{4 * rows * TILE_TOKENS * workload.dim / direct / 1e9:.0f}",
        "TFLOP/s on pairs that count": f"{4 * keys * q.numel() / direct / 1e9:.0f}",
        "TFLOP/s of dense attention": f"{4 * workload.tiling.tokens * q.numel() / dense / 1e9:.0f}",
        "clock, MHz": f"{clock:,}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    columns = {
        f"{workload.name} `{mode}`": profile(workload, mode == "pooled")
        for workload in (WAN_480P, WAN_720P)
        for mode in ("vsa", "pooled")
    }
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n")
    print(f"| | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")


if __name__ == "__main__":
    main()
