"""Running the suites: a line a case on the terminal, and everything in a JSON file."""

import dataclasses
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from vsa_pipelines.bench import blocks, few_steps, video, workloads
from vsa_pipelines.bench.masks import MaskBenchmark
from vsa_pipelines.bench.measure import Benchmark, Measurement, measure
from vsa_pipelines.bench.op import OpBenchmark, StageBenchmark
from vsa_pipelines.console import UserError
from vsa_pipelines.files import check_writable, write_json
from vsa_pipelines.machine import describe_backends, versions

FORMAT_VERSION = 1

_COLUMNS = {
    "forward_ms": "{:11.3f} ms",
    "forward_mib": "{:8.0f} MiB",
    "with_backward_ms": "{:11.3f} ms",
    "with_backward_mib": "{:8.0f} MiB",
    "denoising_ms": ", of which denoising is {:.0f}",
    "peak_mib": "; {:.0f} MiB with the weights",
}

SUITES: dict[str, Sequence[Benchmark]] = {
    "op": [
        OpBenchmark(workloads.PAPER, full=True),
        OpBenchmark(workloads.WAN_480P, full=True),
        OpBenchmark(workloads.HOT),
        OpBenchmark(workloads.WAN_720P, full=True),
    ],
    "block": blocks.WAN,
    "compiled": [dataclasses.replace(blocks.WAN[0], compiled=True)],
    "families": blocks.FAMILIES,
    "video": video.VIDEOS,
    "few-steps": few_steps.WORKLOADS,
    "scaling": [OpBenchmark(workload, grouped=True) for workload in workloads.SCALING],
    "grids": [OpBenchmark(workload) for workload in workloads.GRIDS],
    "masks": [MaskBenchmark(workloads.WAN_480P), MaskBenchmark(workloads.WAN_720P)],
    "stages": [StageBenchmark(workloads.WAN_480P)],
}


def run_suites(suites: Sequence[str], only: Sequence[str] | None, output: Path) -> None:
    chosen = [(suite, benchmark) for suite in suites for benchmark in SUITES[suite]]
    names = list(dict.fromkeys(benchmark.name for _, benchmark in chosen))
    if unknown := set(only or ()) - set(names):
        raise UserError(
            f"no workload is called {', '.join(sorted(unknown))}. Choose from {', '.join(names)}."
        )
    if not torch.cuda.is_available():
        raise UserError(f"the benchmarks need a GPU. {describe_backends()[0]}")
    if output.is_dir():
        raise UserError(f"{output} is a folder. Give --output the name of a JSON file.")
    check_writable(output.parent)

    rows: list[Measurement] = []
    report = {
        "version": FORMAT_VERSION,
        "card": torch.cuda.get_device_name(),
        "packages": versions(),
        "rows": rows,
    }
    print(f"{report['card']}, bf16. Blocks have random weights. Memory is the peak beyond the inputs.")
    for suite, benchmark in chosen:
        if only and benchmark.name not in only:
            continue
        print(f"\n{f'{suite}: {benchmark.name}':34}{'forward':>26}{'with backward':>26}")
        for row in _rows(benchmark, torch.device("cuda")):
            print(format_row(row), flush=True)
            rows.append({"suite": suite, "workload": benchmark.name} | row)
            write_json(output, report)
        torch.cuda.empty_cache()
    print(f"\nWrote {output}")
    if failed := [f"{row['workload']}: {row['case']}" for row in rows if "failed" in row]:
        raise UserError(f"these cases failed: {'; '.join(failed)}.")


def _rows(benchmark: Benchmark, device: torch.device) -> Iterator[Measurement]:
    """A case that fails or does not fit the GPU is reported, and the others still run."""
    try:
        for case in benchmark.cases(device):
            try:
                yield measure(case)
            except Exception as error:
                yield _unmeasured(case.name, error)
    except Exception as error:
        yield _unmeasured("the other cases", error)


def _unmeasured(name: str, error: Exception) -> Measurement:
    if isinstance(error, torch.OutOfMemoryError):
        return {"case": name, "skipped": "out of memory"}
    if not isinstance(error, UserError):
        traceback.print_exception(error)
    return {"case": name, "failed": str(error) or repr(error)}


def format_row(row: Measurement) -> str:
    costs = "".join(form.format(row[key]) for key, form in _COLUMNS.items() if key in row)
    return f"  {row['case']:32}{costs or row.get('skipped') or row['failed']}"
