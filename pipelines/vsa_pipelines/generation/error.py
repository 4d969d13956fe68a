"""Telling the user what a tolerance came to."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vsa_backend.models import measure_error, settings_of


@contextmanager
def measured_error(pipe: Any) -> Iterator[list[str]]:
    """Around one video, on every rank that shares it. With a tolerance, the list has a line when this ends."""
    lines: list[str] = []
    if settings_of(pipe).tolerance is None:
        yield lines
        return
    with measure_error(pipe) as rows:
        yield lines
    if rows:
        worst = max(rows, key=lambda row: row.worst_error)
        lines.append(
            f"Kept {statistics.fmean(row.share_kept for row in rows):.0%} of the tiles on average. The largest error "
            f"was {worst.worst_error:.3f} (step {worst.step}, layer {worst.layer}, head {worst.worst_head})."
        )
