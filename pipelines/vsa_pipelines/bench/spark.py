"""Spark-Attn from the installed comfy-kitchen (written against 0.2.44), which also groups tokens by content."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from torch import Tensor

from vsa_backend.ops.dense import sdpa
from vsa_pipelines.bench.measure import Case, check, relative_error
from vsa_pipelines.console import say


def spark_runs_on(q: Tensor) -> bool:
    """False in silence only if comfy-kitchen is not installed."""
    if not find_spec("comfy_kitchen"):
        return False
    runs = import_module("comfy_kitchen").sol_attn_is_available(q.device, q.shape[-1])
    if not runs:
        say("comfy-kitchen's kernels do not run on this device, so Spark is left out.")
    return runs


def spark(q: Tensor, k: Tensor, v: Tensor, sparsity: float) -> Tensor:
    return import_module("comfy_kitchen").sol_attn(q, k, v, topk_ratio=1 - sparsity, key_order_from=0)


def spark_cases(q: Tensor, k: Tensor, v: Tensor, sparsity: float) -> Iterator[Case]:
    """With nearly every tile kept it must be dense attention, up to its eight-bit products."""
    if spark_runs_on(q):
        last = q[:, :, -1:].contiguous(), k[:, :, -1:].contiguous(), v[:, :, -1:].contiguous()
        notes = check("Spark", [relative_error(spark(*last, sparsity=1e-4), sdpa(*last))], 5e-2)
        yield Case("Spark", partial(spark, sparsity=sparsity), (q, k, v), notes=notes)
