"""Telling the user what a tolerance came to."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vsa_backend.models import measure_error, settings_of
from vsa_pipelines.console import report


@contextmanager
def reporting_error(pipe: Any, quiet: bool = False) -> Iterator[None]:
    """With a tolerance, measures the videos made inside, and ends with a line. Ranks that share a video all enter."""
    if settings_of(pipe).tolerance is None:
        yield
        return
    with measure_error(pipe) as rows:
        yield
    if rows and not quiet:
        worst = max(rows, key=lambda row: row.worst_error)
        report(
            f"Kept {statistics.fmean(row.share_kept for row in rows):.0%} of the tiles on average. The largest error "
            f"was {worst.worst_error:.3f} (step {worst.step}, layer {worst.layer}, head {worst.worst_head})."
        )
