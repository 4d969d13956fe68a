"""Cutting CSV and JSON text into records. Manifests and prompt files each have their own rules on top."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vsa_pipelines.console import UserError
from vsa_pipelines.text import reading_json

SEPARATORS = ",;\t|"

_BLANK = re.compile(r"\s*")

Records = Iterator[tuple[str, dict[str, Any]]]  # each record with its place, for messages


def field_key(name: str) -> str:
    """`File Name`, `file-name` and `fileName` are all `file_name`."""
    return re.sub(r"[\W_]", "", name).casefold()


def json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each value at the top level, with its line: one for JSON, and many for JSON Lines."""
    decoder = json.JSONDecoder(strict=False)
    end, line, counted = 0, 1, 0
    while (blank := _BLANK.match(text, end)) and (start := blank.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        with reading_json(path):
            value, end = decoder.raw_decode(text, start)
        yield line, value


def rows_of(columns: dict[str, dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """From pandas' {column: {row: cell}}."""
    rows = dict.fromkeys(row for column in columns.values() for row in column)
    return ({name: column.get(row) for name, column in columns.items()} for row in rows)


def csv_rows(
    path: Path, lines: Sequence[str], skipped: int, separator: str, columns: int
) -> Iterator[tuple[str, list[str], Sequence[str]]]:
    """The place, cells and lines of each row below the first `skipped` lines."""
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        start = skipped + reader.line_num
        place = f"{path}, line {start + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise UserError(
                    f"{place}: a value is over the limit of {csv.field_size_limit():,} characters, or its quote "
                    "is not closed."
                ) from error
            raise UserError(
                f'{place}: a quote is not closed, or text follows it. Inside quotes, write a quote as "".'
            ) from error
        if any(cells[columns:]):
            raise UserError(
                f"{place}: more values than the header's {columns} columns. "
                f"Put a text that holds {separator!r} in double quotes."
            )
        yield place, cells, lines[start : skipped + reader.line_num]


def unclosed_quote(place: str, lines: Sequence[str]) -> UserError:
    """For a row that is valid CSV, but whose `lines` each look like a row of their own."""
    return UserError(
        f"{place}: a quote is not closed, so its value runs on through {len(lines) - 1} more lines. "
        'Inside quotes, write a quote as "".'
    )


def looks_cut(lines: Sequence[str], separator: str, text_columns: Sequence[int]) -> bool:
    """Prose has a space after its commas, which a table does not have before its values."""
    if not any(f"{separator} " in line for line in lines):
        return False
    cells = next(csv.reader(lines, delimiter=separator), [])
    pairs = ((cells[column], cells[column + 1]) for column in text_columns if column + 1 < len(cells))
    return any(
        not text.startswith(" ") and following.startswith(" ") and bool(following.strip())
        for text, following in pairs
    )
