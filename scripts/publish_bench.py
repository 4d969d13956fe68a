"""Draw the README's chart and fill the performance page's tables from the JSON of `vsa bench`.

    vsa bench --suite op block compiled families scaling grids stages -o docs/bench.json
    vsa bench --suite video few-steps -o docs/bench-fast.json
    vsa bench --suite masks -o docs/bench-masks.json
    python scripts/publish_bench.py docs

A table stands between the lines `<!-- NAME -->` and `<!-- /NAME -->`.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from vsa_pipelines.files import atomic_path

Cases = dict[str, dict[str, Any]]
Suite = dict[str, Cases]  # by workload

REPORTS = ("bench.json", "bench-fast.json", "bench-masks.json")
IN_INT8_TABLE = re.compile("int8|tolerance|its share|Sol")  # of the op suite's cases
WAN_SIZES = ("480p", "720p")
PASSES = {"forward": "forward", "with_backward": "forward + backward"}
GAINS = {
    "fast over stock with its cache, FP8 and compiling": (["stock, cache, FP8, compiled"], ["fast"]),
    "fast over itself with stock attention": (["fast, stock attention"], ["fast"]),
    "fast over stock, decoding included": (["stock", "decoding"], ["fast", "decoding, fast"]),
}
COLOURS = {"dense": "#9aa0a6", "FastVideo": "#e8a33d", "vsa": "#1a73e8", "grouped": "#34a853"}


def read_reports(docs: Path) -> list[dict[str, Any]]:
    return [json.loads((docs / name).read_text(encoding="utf-8")) for name in REPORTS]


def suites_of(rows: Iterable[dict[str, Any]]) -> dict[str, Suite]:
    """Each of FastVideo's figures is the lower of its CUDA and Triton paths'."""
    suites: dict[str, Suite] = {}
    for row in rows:
        cases = suites.setdefault(row["suite"], {}).setdefault(row["workload"], {})
        case = cases.setdefault(re.sub(r"^FastVideo \w+", "FastVideo", row["case"]), {})
        for key, value in row.items():
            if not isinstance(value, str):
                case[key] = min(value, case.get(key, value))
    return suites


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def with_speedup(time: float, stock: float) -> str:
    return f"{number(time)} ({stock / time:.2f}x)"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def op_table(suite: Suite, key: str, shows: Callable[[str], object]) -> str:
    """A column for each workload."""
    timed = (name for cases in suite.values() for name, case in cases.items() if key in case)
    names = dict.fromkeys(filter(shows, timed))
    rows = [[name, *(number(cases.get(name, {}).get(key)) for cases in suite.values())] for name in names]
    return markdown(["", *suite], rows)


def block_table(suites: dict[str, Suite]) -> str:
    rows = []
    for suite, label in ("block", "Wan {}"), ("compiled", "Wan {}, compiled"), ("families", "{}"):
        for workload, cases in suites.get(suite, {}).items():
            stock, *ours = (cases[name]["forward_ms"] for name in ("stock", "grouped", "pooled", "vsa"))
            rows.append([label.format(workload), number(stock), *(with_speedup(t, stock) for t in ours)])
    return markdown(["block", "stock", "`grouped`", "`pooled`", "`vsa`"], rows)


def video_table(suite: Suite) -> str:
    """Seconds, and for denoising the speedup over the stock model run eagerly. A column for each model.

    Where `fast` was run, more rows give its other gains.
    """

    def cell(cases: Cases, name: str) -> str:
        stock, own = (cases.get(case, {}).get("forward_ms") for case in ("stock", name))
        if own is None:
            return ""
        if stock is None or name == "stock" or name.startswith("decoding"):
            return number(own / 1000)
        return with_speedup(own / 1000, stock / 1000)

    names = dict.fromkeys(name for cases in suite.values() for name in cases if "forward_ms" in cases[name])
    rows = [[name, *(cell(cases, name) for cases in suite.values())] for name in names]
    for label, (slow, fast) in GAINS.items():
        gains = [gain(cases, slow, fast) for cases in suite.values()]
        rows += [[label, *gains]] if any(gains) else []
    return markdown(["seconds", *suite], rows) if rows else ""


def gain(cases: Cases, slow: Sequence[str], fast: Sequence[str]) -> str:
    """The time of the `slow` cases together over that of the `fast` ones."""
    if any("forward_ms" not in cases.get(name, {}) for name in (*slow, *fast)):
        return ""
    before, after = (sum(cases[name]["forward_ms"] for name in names) for names in (slow, fast))
    return f"{before / after:.2f}x"


def few_steps_table(suite: Suite) -> str:
    """A whole command has only its total."""
    rows = []
    for workload, cases in suite.items():
        stock = cases.get("stock", {}).get("forward_ms")
        for name, case in cases.items():
            if "forward_ms" not in case:
                continue
            seconds, parts = case["forward_ms"] / 1000, ["", "", ""]
            total = number(seconds) if name == "stock" or not stock else with_speedup(seconds, stock / 1000)
            if "denoising_ms" in case:
                denoising = case["denoising_ms"] / 1000
                parts = [number(denoising), number(seconds - denoising), number(case["peak_mib"] / 1024)]
            rows.append([f"{workload}: {name}", total, *parts])
    return markdown(["seconds", "in all", "denoising", "the rest", "peak GiB"], rows) if rows else ""


def size_table(suite: Suite) -> str:
    rows = []
    for workload, cases in suite.items():
        ours, dense = cases["vsa"], cases.get("dense", {})
        times = [case.get(f"{part}_ms") for part in PASSES for case in (ours, dense)]
        per_pair = ours["with_backward_ms"] * 1e6 / ours["kept_pairs"]
        rows.append([workload, *map(number, [ours["tokens"], *times, per_pair, ours["with_backward_mib"]])])
    header = ["grid", "tokens", "forward", "dense", "with backward", "dense", "ns a kept pair", "MiB"]
    return markdown(header, rows)


def grouped_size_table(suite: Suite) -> str:
    columns = ["grouped", "grouping alone", "dense"]
    rows = [
        [
            workload,
            *(number(cases.get(name, {}).get("forward_ms")) for name in columns),
            number(cases["grouped"]["forward_mib"]),
        ]
        for workload, cases in suite.items()
    ]
    return markdown(["grid", *columns, "MiB"], rows)


def mask_table(suite: Suite) -> str:
    """FlexAttention's figure is that of its better block size."""
    rows = []
    for workload, cases in suite.items():
        for mask in (name for name in cases if "," not in name):
            peers = [case for name, case in cases.items() if name.startswith(f"{mask}, Flex")]
            forward, backward = (min(peer[f"{part}_ms"] for peer in peers) for part in PASSES)
            ours, int8 = cases[mask], cases[f"{mask}, int8"]
            cells = [number(forward), *(with_speedup(case["forward_ms"], forward) for case in (ours, int8))]
            cells += [number(backward), with_speedup(ours["with_backward_ms"], backward)]
            rows.append([f"{workload}: {mask}", *cells])
    return markdown(["ms", "Flex", "ours", "ours, int8", "Flex, with backward", "ours, with backward"], rows)


def stage_table(suite: Suite) -> str:
    (cases,) = suite.values()
    kernels = [name for name in cases if not name.endswith(", torch")]
    rows = [
        [name, *(number(cases[case]["forward_ms"]) for case in (name, f"{name}, torch"))] for name in kernels
    ]
    return markdown(["stage", "`triton`", "`torch`"], rows)


def tables_of(suites: dict[str, Suite]) -> dict[str, str]:
    keys = [f"{part}_{unit}" for part in PASSES for unit in ("ms", "mib")]
    native = {key: op_table(suites["op"], key, lambda name: not IN_INT8_TABLE.search(name)) for key in keys}
    wan = {workload: suites["op"][workload] for workload in WAN_SIZES}
    return native | {
        "int8": op_table(wan, "forward_ms", lambda name: name == "dense" or IN_INT8_TABLE.search(name)),
        "blocks": block_table(suites),
        "video": video_table(suites["video"]),
        "few_steps": few_steps_table(suites["few-steps"]),
        "scaling": size_table(suites["scaling"]),
        "grouped_scaling": grouped_size_table(suites["scaling"]),
        "grids": size_table(suites["grids"]),
        "masks": mask_table(suites["masks"]),
        "stages": stage_table(suites["stages"]),
    }


def draw(suite: Suite, gpu: str) -> Figure:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    figure.suptitle(f"Attention of one Wan layer, in ms ({gpu}, bf16)")
    panels = [(workload, part) for workload in WAN_SIZES for part in PASSES]
    for axes, (workload, part) in zip(figure.subplots(2, 2).flat, panels, strict=True):
        names = [name for name in COLOURS if name in suite[workload]]
        times = [suite[workload][name][f"{part}_ms"] for name in names]
        labels = [
            {"dense": "dense (cuDNN)", "vsa": "vsa mode", "grouped": "grouped mode"}.get(name, name)
            for name in names
        ]
        bars = axes.barh(labels, times, color=[COLOURS[name] for name in names])
        axes.bar_label(bars, list(map(number, times)), padding=3)
        axes.set_title(f"{workload}, {PASSES[part]}", loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.15 * max(times)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("docs", type=Path, help="the folder with the JSON files and performance.md")
    docs = parser.parse_args().docs
    reports, page = read_reports(docs), (docs / "performance.md").read_text(encoding="utf-8")
    suites = suites_of(row for report in reports for row in report["rows"])
    for name, table in tables_of(suites).items():
        page = re.sub(
            rf"(<!-- {name} -->\n).*?(<!-- /{name} -->)", rf"\g<1>{table}\n\2", page, flags=re.DOTALL
        )
    with atomic_path(docs / "performance.md") as partial:
        partial.write_text(page, encoding="utf-8")
    with atomic_path(docs / "speed.png") as partial:
        draw(suites["op"], reports[0]["card"]).savefig(partial, dpi=120)


if __name__ == "__main__":
    main()
