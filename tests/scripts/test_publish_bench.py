"""The README's speeds and the tables of the performance page are those of the JSON files in `docs/`."""

import re
import shutil
import sys
from pathlib import Path

import publish_bench

DOCS = Path(__file__).parents[2] / "docs"


def test_the_published_tables_come_from_the_published_run(tmp_path, monkeypatch):
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    without_tables = re.sub(r"(<!-- \w+ -->\n).*?(<!-- /)", r"\1\2", page, flags=re.DOTALL)
    assert without_tables != page
    (tmp_path / "performance.md").write_text(without_tables, encoding="utf-8")
    for name in publish_bench.REPORTS:
        shutil.copy(DOCS / name, tmp_path)
    monkeypatch.setattr(sys, "argv", ["publish_bench.py", str(tmp_path)])
    publish_bench.main()
    assert (tmp_path / "performance.md").read_text(encoding="utf-8") == page


def test_the_readmes_speeds_come_from_the_published_run():
    """Every number of seconds and every multiple in its section on speed, in their order."""
    reports = publish_bench.read_reports(DOCS)
    suites = publish_bench.suites_of(row for report in reports for row in report["rows"])

    def seconds(suite, workload):
        return {name: case["forward_ms"] / 1000 for name, case in suite[workload].items()}

    def row(stock, ours, alone=None):
        gains = [stock / ours] if alone is None else [stock / ours, alone / ours]
        return [f"{stock:.1f}", f"{ours:.1f}", *(f"{gain:.2f}x" for gain in gains)]

    want = []
    for workload in suites["few-steps"]:
        times = seconds(suites["few-steps"], workload)
        want += row(times["stock"], times["fast"], times["fast, dense"])
        want += row(times["stock"], times["fast, first run"]) if "fast, first run" in times else []
    wan, large = (seconds(suites["video"], workload) for workload in ("Wan-1.3B", "Wan-14B"))
    want += row(wan["stock"], wan["grouped"], wan["stock"])
    for times in wan, large:
        want += row(times["stock"], times["fast"], times["fast, stock attention"])
    layers = [seconds(suites["op"], size) for size in publish_bench.WAN_SIZES]
    for name in "grouped", "grouped, int8", "vsa", "vsa, int8":
        want += [f"{layer['dense'] / layer[name]:.1f}x" for layer in layers]
    want += [f"{layer['FastVideo'] / layer['vsa']:.1f}x" for layer in layers]

    sections = (DOCS.parent / "README.md").read_text(encoding="utf-8").split("\n## ")
    (section,) = (text for text in sections if text.startswith("Speed"))
    assert re.findall(r"[\d.]+x\b|(?<=\| )[\d.]+(?= \|)", section) == want


def test_a_video_is_in_seconds_beside_the_stock_model():
    rows = [
        {"workload": "small", "case": "stock", "forward_ms": 60_000},
        {"workload": "small", "case": "grouped", "forward_ms": 24_000},
        {"workload": "small", "case": "decoding", "forward_ms": 5_000},
        {"workload": "small", "case": "stock, cache, FP8, compiled", "forward_ms": 20_000},
        {"workload": "small", "case": "fast", "forward_ms": 10_000},
        {"workload": "small", "case": "decoding, fast", "forward_ms": 3_000},
        {"workload": "large", "case": "stock", "skipped": "out of memory"},
        {"workload": "large", "case": "grouped", "forward_ms": 1_500},
        {"workload": "large", "case": "the other cases", "skipped": "out of memory"},
    ]
    suites = publish_bench.suites_of(row | {"suite": "video"} for row in rows)
    assert publish_bench.video_table(suites["video"]).splitlines() == [
        "| seconds | small | large |",
        "| --- | ---: | ---: |",
        "| stock | 60.0 |  |",
        "| grouped | 24.0 (2.50x) | 1.50 |",
        "| decoding | 5.00 |  |",
        "| stock, cache, FP8, compiled | 20.0 (3.00x) |  |",
        "| fast | 10.0 (6.00x) |  |",
        "| decoding, fast | 3.00 |  |",
        "| fast over stock with its cache, FP8 and compiling | 2.00x |  |",
        "| fast over stock, decoding included | 5.00x |  |",
    ]


def test_few_steps_have_their_parts_and_a_command_only_its_total():
    rows = [
        {"workload": "warm", "case": "stock", "forward_ms": 6000, "denoising_ms": 2500, "peak_mib": 12288},
        {"workload": "warm", "case": "fast", "forward_ms": 2400, "denoising_ms": 1300, "peak_mib": 5120},
        {"workload": "warm", "case": "fast, dense", "failed": "a wrong result"},
        {"workload": "command", "case": "stock", "forward_ms": 20_000},
        {"workload": "command", "case": "fast, first run", "forward_ms": 25_000},
    ]
    suites = publish_bench.suites_of(row | {"suite": "few-steps"} for row in rows)
    assert publish_bench.few_steps_table(suites["few-steps"]).splitlines()[2:] == [
        "| warm: stock | 6.00 | 2.50 | 3.50 | 12.0 |",
        "| warm: fast | 2.40 (2.50x) | 1.30 | 1.10 | 5.00 |",
        "| command: stock | 20.0 |  |  |  |",
        "| command: fast, first run | 25.0 (0.80x) |  |  |  |",
    ]


def test_a_mask_stands_beside_flex_attentions_best_in_each_pass():
    rows = [
        {"case": "window", "forward_ms": 2, "with_backward_ms": 8},
        {"case": "window, int8", "forward_ms": 1},
        {"case": "window, Flex 64", "forward_ms": 4, "with_backward_ms": 10},
        {"case": "window, Flex 128", "forward_ms": 3, "with_backward_ms": 12},
    ]
    suites = publish_bench.suites_of(row | {"suite": "masks", "workload": "toy"} for row in rows)
    assert publish_bench.mask_table(suites["masks"]).splitlines()[2:] == [
        "| toy: window | 3.00 | 2.00 (1.50x) | 1.00 (3.00x) | 10.0 | 8.00 (1.25x) |"
    ]
