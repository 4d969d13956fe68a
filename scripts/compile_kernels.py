"""Compile every kernel for some GPUs, with no GPU, and check that each fits the GPU's shared memory.

For Hopper it also looks for a fault of ptxas, which can lose the address of a matrix product's operand.

python scripts/compile_kernels.py 80 90
"""

import argparse
import importlib
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from vsa_backend import kernels
from vsa_backend.kernels import launch, norm_rope
from vsa_backend.kernels.fused import pixels
from vsa_backend.kernels.selection import indexer, mass, tokens
from vsa_backend.ops import fused
from vsa_backend.ops.stages import Inputs
from vsa_backend.precision import LONG_ROW, SHORT_ROW
from vsa_backend.problem import SparseProblem
from vsa_backend.selection import equal_rows
from vsa_backend.tiles import Tiling

# KiB that one program may use, from NVIDIA's CUDA programming guide.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def launch_rows() -> None:
    """At the widths of Wan 14B. Before Ada there is only the wide form."""
    x, hidden = (torch.zeros(1, 2, width, dtype=torch.bfloat16) for width in (5120, 13824))
    table = torch.zeros(1, 6, x.shape[-1])
    vectors = fused.Vectors(table, table.to(x.dtype).expand(1, 2, -1, -1), table[0, 0], table[0, 1])
    forms = fused.Forms(wide=True, rounded=launch.has_fp8(x.device))
    with mock.patch.object(fused, "has_kernels", lambda x: True):
        fused.add_and_norm(fused.Sum(x, x, 2, x), vectors, fused.Norm(forms, 1e-6, shift=3))
        fused.gelu(hidden, forms)
        for update in None, fused.Update(x[0, :, :64], x.new_zeros(x.shape[-1], 64), 0.5):
            fused.scale_product(x[0], torch.ones(2, 1), table[0, :1].T, x[0, 0], update)


def launch_everything(dim: int, only_int8: bool) -> None:
    """Call each launcher in its largest form: a gate, pooled keys and masked text at once."""
    tiling, heads = Tiling((5, 6, 7), text_tokens=20), 40
    x = torch.zeros(2, tiling.tokens, heads, dim, dtype=torch.bfloat16)
    means = x[:, : tiling.video_tiles]
    selection = equal_rows(torch.zeros(2, heads, tiling.video_tiles, 3, dtype=torch.int32))
    problem = SparseProblem(
        q=x, k=x, v=x, queries=tiling, keys=tiling, selection=selection, text_mask=torch.ones(2, 20, dtype=torch.bool),
        gate=x, coarse=means, k_mean=means, v_mean=means,
    )  # fmt: skip
    long_rows = equal_rows(torch.zeros(2, heads, tiling.video_tiles, LONG_ROW + 1, dtype=torch.int32))
    kernels.sparse(problem._replace(selection=long_rows, int8=True, returns_lse=True))
    long = torch.zeros(1, 2 * launch.LARGE_GROUP, 2, dim, dtype=x.dtype)
    order = torch.zeros(1, 2, long.shape[1], dtype=torch.int32)
    grouped = Inputs(q=long, k=long, v=long, order=order, mode="grouped", top_k=SHORT_ROW, backend="triton")
    torch.ops.vsa.grouped_attention(*grouped._replace(int8=True))
    if only_int8:
        return
    attended = kernels.sparse(problem)
    kernels.sparse_backward(x, attended, problem, attended.lse)
    kernels.dense_backward(x, kernels.dense(x, x, x, causal=True), x, x, x, causal=True)
    joined = kernels.block_means([x, x, x], tiling)
    kernels.add_mean_grads([x, x, x], joined, tiling)
    kernels.tile_scores(joined, joined, tiling, by_size=True)
    kernels.group_tokens(long, long, "both")
    kernels.top_k(torch.zeros(4, 9), 3)
    grouped = grouped._replace(top_k=0, tolerance=50_000)
    torch.ops.vsa.grouped_attention_backward(long, None, *torch.ops.vsa.grouped_attention(*grouped), *grouped)
    rows = torch.zeros(tiling.tokens, dtype=torch.int32)
    indexer.indexer_topk(x.float(), x[:, :, 0].float(), x[..., 0].float(), rows, rows, 3)
    mass.tile_mass(x, x, tiling, problem.text_mask)
    tokens.token_table(selection, Tiling(tiling.grid), selection.counts, selection.counts[:, 0], 64)
    tables = [torch.zeros(1, tiling.tokens, 1, dim)] * 2
    norm_rope.norm_rope(x, x[0, 0].flatten(), 1e-6, tables, 0, interleaved=True)
    norm_rope.norm_rope_backward(x, x, x[0, 0, 0], 1e-6, tables, 0, interleaved=False)
    pixels.add_norm_silu(x, torch.zeros(dim), x, x, torch.zeros(dim), x)


def compile_for(architecture: int, dim: int, only_int8: bool) -> list[Any]:
    compiled = []
    run = triton.JITFunction.run

    def compile_only(kernel: triton.JITFunction, *args: Any, **keywords: Any) -> None:
        compiled.append(run(kernel, *args, **(keywords | {"warmup": True})))

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
            get_current_device=lambda: architecture,  # Triton keeps a cache for each device
            get_current_stream=lambda device: 0,
        )
    )
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(launch, "architecture", lambda device: architecture),
    ):
        launch_everything(dim, only_int8)
        launch_rows()
    return list(dict.fromkeys(compiled))


def launched_in_source() -> set[str]:
    """Private jitted functions that the launchers of their own file name."""
    names = set()
    for info in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        module = importlib.import_module(info.name)
        source = Path(module.__file__ or "").read_text()
        names |= set(re.findall(r"(?:launch|_run)\(\s*(_\w+),", source))
    return names


def dump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def adds_to_unset_register(sass: str) -> bool:
    """Whether an addition reads a uniform register that no earlier instruction names."""
    named: set[int] = set()
    for operation, operands in re.findall(r"\*/ +(?:@\S+ )?(\S+) (.*);", sass):
        numbers = [int(number) for number in re.findall(r"UR(\d+)", operands)]
        if operation.startswith("UIADD3") and not named.issuperset(numbers[1:]):
            return True
        named.update(numbers)
        if numbers and (".64" in operation or ".WIDE" in operation):  # writes a pair
            named.add(numbers[0] + 1)
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", type=int, nargs="*", default=list(SHARED_MEMORY))
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--only-int8", action="store_true", help="the 8-bit forwards alone")
    args = parser.parse_args()
    faults = []
    for architecture in args.architectures:
        compiled = compile_for(architecture, args.head_dim, args.only_int8)
        print(f"sm_{architecture}, Triton {triton.__version__}, head_dim {args.head_dim}")
        for kernel in compiled:
            shared = kernel.metadata.shared / 1024
            registers = re.findall(r"(?:REG|STACK):\d+", dump(kernel, "-res-usage"))
            print(f"  {kernel.name:22} {shared:6.1f} KiB ", *registers, flush=True)
            if architecture == 90 and adds_to_unset_register(dump(kernel, "-sass")):
                faults.append(f"ptxas made wrong code for {kernel.name}: see Kernels in docs/design.md")
            if shared > SHARED_MEMORY[architecture]:
                faults.append(f"{kernel.name} needs {shared:.0f} KiB of shared memory on sm_{architecture}")
        missed = set() if args.only_int8 else launched_in_source() - {kernel.name for kernel in compiled}
        faults += [f"{name} was not compiled: call its launcher in launch_everything" for name in missed]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
