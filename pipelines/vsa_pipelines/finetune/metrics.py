"""`metrics.jsonl`, which has a line for each step, and its plot."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from vsa_pipelines.files import atomic_path, naming

METRICS_FILE, PLOT_FILE = "metrics.jsonl", "vsa_metrics.png"

_IN_EVERY_ROW = {"step", "loss", "sparsity", "learning_rate"}
_PANELS = {
    "loss": "training loss, and its running mean",
    "validation_loss": "validation loss",
    "grad_norm": "gradient norm",
    "step_seconds": "seconds a step",
}


def holds_our_metrics(folder: Path) -> bool:
    """True too if there are none."""
    lines = _lines(folder)
    return not lines or _row(lines[0]).keys() >= _IN_EVERY_ROW


def keep_first(folder: Path, steps: int) -> None:
    """The later ones are about to be taken again."""
    with atomic_path(folder / METRICS_FILE) as partial:
        partial.write_bytes(b"".join(_lines(folder)[:steps]))


def append_row(folder: Path, row: dict[str, Any]) -> None:
    path = folder / METRICS_FILE
    with naming(path), path.open("a", encoding="utf-8") as file:
        print(json.dumps(row), file=file)


def add_to_last_row(folder: Path, values: dict[str, float]) -> None:
    if not (lines := _lines(folder)):
        return
    with atomic_path(folder / METRICS_FILE) as partial:
        partial.write_bytes(b"".join(lines[:-1]) + json.dumps(_row(lines[-1]) | values).encode() + b"\n")


def plot(folder: Path) -> None:
    rows = list(map(_row, _lines(folder)))
    rows[:0] = [
        {"step": 0, "validation_loss": row["validation_loss_before"]}
        for row in rows[:1]
        if "validation_loss_before" in row
    ]
    series = {key: [(row["step"], row[key]) for row in rows if key in row] for key in _PANELS}
    series = {key: points for key, points in series.items() if points}
    figure = Figure(figsize=(7, 1.9 * len(series)))
    figure.subplots_adjust(hspace=0.35, top=0.95, bottom=0.08, right=0.97)
    for (axes,), (key, points) in zip(
        figure.subplots(len(series), sharex=True, squeeze=False), series.items(), strict=True
    ):
        steps, values = np.array(points).T
        axes.plot(steps, values, "o-" if key == "validation_loss" else "-", alpha=0.3 if key == "loss" else 1)
        if key == "loss":
            window = max(1, len(values) // 20)
            axes.plot(steps[window - 1 :], np.convolve(values, np.ones(window) / window, "valid"), "C0")
        axes.set_title(_PANELS[key], loc="left", fontsize=10)
    axes.set_xlabel("step")
    with atomic_path(folder / PLOT_FILE) as partial:
        figure.savefig(partial)


def _lines(folder: Path) -> list[bytes]:
    path = folder / METRICS_FILE
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []


def _row(line: bytes) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except ValueError:
        return {}
    return row if isinstance(row, dict) else {}
