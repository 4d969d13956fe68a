"""The layouts of a prompt file: a prompt a line, or a table as CSV, TSV, JSON or JSON Lines."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.clips import clean_captions
from vsa_pipelines.data.manifests import CAPTION_FIELDS, VIDEO_FIELDS, unwrapped_by_video
from vsa_pipelines.data.tables import (
    SEPARATORS,
    Records,
    csv_rows,
    field_key,
    json_values,
    looks_cut,
    rows_of,
    unclosed_quote,
)
from vsa_pipelines.text import read_text

MOST_PROMPTS = 10**6

# The names that each column goes by. Of several in one table, the first that is filled in is used.
COLUMNS = {
    "prompt": (*CAPTION_FIELDS, "prompts", "prompt_en"),  # the last is VBench's
    "seed": ("seed",),
    "output": ("output", "output_name"),
    "image": ("image", "image_path"),
    "negative_prompt": ("negative_prompt", "negative"),
    "height": ("height",),
    "width": ("width",),
    "num_frames": ("num_frames", "frames"),
    "steps": ("steps", "num_inference_steps"),
    "guidance": ("guidance", "guidance_scale"),
}

_MEANINGS = {field_key(name): column for column, names in COLUMNS.items() for name in names}
_RANKS = {key: rank for rank, key in enumerate(_MEANINGS)}
_USUAL_IN_HEADERS = {*_MEANINGS, *map(field_key, VIDEO_FIELDS), "id", "index", "name"}
_NO_SEPARATOR = "\0"  # which `read_text` lets through in no file
# An object's first key, a bracket on a line of its own, or a whole list of texts. A prompt may start with `["`.
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:|\s*\[ *\n|\s*\[\s*".*"[\s,]*\]\s*\Z', re.DOTALL)
_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)  # Markdown's, which comes along with a pasted list
_TEMPLATE = re.compile(r"!\s*\{[^}]*\}\s*=")


def read_records(path: Path, encoding: str | None) -> Records:
    """Each record holds the cells that are filled in, under the keys of `COLUMNS`."""
    text, suffix = _FENCE.sub("", read_text(path, encoding)), path.suffix.lower()
    if not text.strip():
        raise UserError(f"{path} is empty.")
    if suffix in (".csv", ".tsv"):
        records = _csv_records(path, text)
    elif suffix in (".json", ".jsonl") or _JSON.match(text):
        records = _json_records(path, text)
    else:
        records = _line_records(path, text)
    key_of, names = cache(field_key), dict[str, None]()
    for place, record in _within_limit(path, records):
        names |= dict.fromkeys(record)
        cells = {key_of(name): cell for name, cell in record.items() if _is_filled(cell)}
        known = sorted(cells.keys() & _MEANINGS.keys(), key=_RANKS.__getitem__, reverse=True)
        yield place, {_MEANINGS[key]: cells[key] for key in known}
    _report_columns(path, names)


def _within_limit(path: Path, records: Records) -> list[tuple[str, dict[str, Any]]]:
    """Counts before any cell is checked, and stops reading at the limit. A cell may hold a list of prompts."""
    kept, count = [], 0
    for place, record in records:
        lists = [
            cell for name, cell in record.items() if isinstance(cell, list) and _meaning(name) == "prompt"
        ]
        count += len(lists[0]) if lists else 1
        if count > MOST_PROMPTS:
            raise UserError(f"{path} has more than {MOST_PROMPTS:,} prompts, the most for one run. Split it.")
        kept.append((place, record))
    return kept


def _is_filled(cell: Any) -> bool:
    return cell not in (None, "", []) and cell == cell  # pandas writes NaN for an empty cell


def _report_columns(path: Path, names: Iterable[str]) -> None:
    if unknown := [name or "one with no name" for name in names if _meaning(name) is None]:
        warnings.warn(
            f"{path} has columns that are not used: {', '.join(unknown)}. A row may set {', '.join(COLUMNS)}.",
            stacklevel=2,
        )
    keys = set(map(field_key, names))
    for aliases in COLUMNS.values():
        if len(present := [name for name in aliases if field_key(name) in keys]) > 1:
            say(f"{path} has the fields {' and '.join(present)}: using the first of them that is filled in")


def _meaning(name: str) -> str | None:
    return _MEANINGS.get(field_key(name))


def _line_records(path: Path, text: str) -> Records:
    comments = 0
    for number, written in enumerate(io.StringIO(text), 1):
        place, line = f"{path}, line {number}", "".join(clean_captions(written))
        if line.startswith("#"):
            comments += 1
        elif _TEMPLATE.match(line):
            warnings.warn(
                f"skipped {place}, which defines another tool's template. Names in braces are not filled in here.",
                stacklevel=2,
            )
        elif line:
            yield place, {"prompt": line}
    if comments:
        say(f"skipped {comments} comment{'s' * (comments > 1)} in {path} (lines that start with #)")


def _json_records(path: Path, text: str) -> Records:
    for line, written in json_values(path, text):
        value = _unwrapped(written)
        is_array = isinstance(value, list | Iterator)
        for number, record in enumerate(value if is_array else [value], 1):
            place = f"{path}, record {number}" if is_array else f"{path}, line {line}"
            if not isinstance(record, dict | str):
                raise UserError(
                    f'{place}: expected a text in quotes, or an object such as {{"prompt": "a cat"}}.'
                )
            yield place, record if isinstance(record, dict) else {"prompt": record}


def _unwrapped(value: Any) -> Any:
    """The records of an object that holds a whole table. Any other value is returned as it is."""
    if not isinstance(value, dict):
        return value
    cells = list(value.values())
    if "prompt" not in map(_meaning, value):
        return value["data"] if isinstance(value.get("data"), list) else unwrapped_by_video(value)
    if all(isinstance(cell, dict) for cell in cells):
        return rows_of(value)
    if all(isinstance(cell, list) and len(cell) == len(cells[0]) for cell in cells):  # {column: cells}
        return (
            cells[0]
            if len(cells) == 1
            else (dict(zip(value, row, strict=True)) for row in zip(*cells, strict=True))
        )
    return value


def _csv_records(path: Path, text: str) -> Records:
    lines = io.StringIO(text).readlines()
    number, separator, header = _find_header(path, lines)
    if titles := sum(bool(line.strip(f"{SEPARATORS} \n")) for line in lines[: number - 1]):
        say(f"skipped {titles} line{'s' * (titles > 1)} above the header of {path}, which is line {number}")
    texts = [column for column, name in enumerate(header) if _meaning(name) in ("prompt", "negative_prompt")]
    spaced = f"{separator} " in lines[number - 1]
    for place, cells, written in csv_rows(path, lines, number, separator, len(header)):
        if len(written) > 1 and all(_is_a_row(line, separator, len(header)) for line in written):
            raise unclosed_quote(place, written)
        if not spaced and looks_cut(written, separator, texts):
            warnings.warn(
                f"{place}: the prompt seems to go on in the next column. If so, put it in double quotes.",
                stacklevel=2,
            )
        if any(cells) and cells[: len(header)] != header:  # files that were joined repeat their header
            yield place, dict(zip(header, cells, strict=False))


def _is_a_row(line: str, separator: str, columns: int) -> bool:
    """As against a line of a long prompt, which has a space or a line break after its commas."""
    return line.count(separator) == columns - 1 > 0 and f"{separator} " not in line.replace("\n", " ")


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its separator and its names. A lone column's cells may hold any separator."""
    for number, line in enumerate(lines, 1):
        for separator in [each for each in SEPARATORS if each in line] or [_NO_SEPARATOR]:
            header = [cell.strip().strip('"') for cell in line.split(separator)]
            if "prompt" in map(_meaning, header):
                while not header[-1]:
                    header.pop()
                _check_header(f"{path}, line {number}", header, spaced=f"{separator} " in line)
                return number, separator, header
    raise UserError(
        f"{path}, line 1: no header found. Name the columns in a first line, one of them `prompt`. "
        "A file with a prompt a line needs no header if its name ends in .txt."
    )


def _check_header(place: str, header: list[str], spaced: bool) -> None:
    keys = list(map(field_key, header))
    for key, name in zip(keys, header, strict=True):
        if key in _MEANINGS and keys.count(key) > 1:
            raise UserError(f"{place}: two columns are called {name}. Rename one.")
    reads_as_prose = spaced or any(len(name.split()) > 2 for name in header)
    if reads_as_prose and len(header) > 1 and sum(key in _USUAL_IN_HEADERS for key in keys) == 1:
        raise UserError(
            f"{place}: is {', '.join(header)!r} a prompt, or the names of the columns? If a prompt, put a line "
            "`prompt` above it. If names, write them without spaces."
        )
