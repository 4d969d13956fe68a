"""The tables of the performance page are those of `docs/bench.json`."""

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
    shutil.copy(DOCS / "bench.json", tmp_path)
    monkeypatch.setattr(sys, "argv", ["publish_bench.py", str(tmp_path)])
    publish_bench.main()
    assert (tmp_path / "performance.md").read_text(encoding="utf-8") == page


def test_a_video_is_in_seconds_beside_the_stock_model():
    rows = [
        {"workload": "small", "case": "stock", "forward_ms": 60_000},
        {"workload": "small", "case": "grouped", "forward_ms": 24_000},
        {"workload": "small", "case": "decoding", "forward_ms": 5_000},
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
    ]
