"""The prompts to run, each with what its row of a table sets."""

import re
import reprlib
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.clips import FileFinder, clean_captions
from vsa_pipelines.data.tables import COLUMNS, read_table
from vsa_pipelines.request import Request

MOST_VIDEOS = 10**6

_ROW_COLUMNS = [column for column in COLUMNS if column != "video"]
_NOTHING = Request()
_FAULTS_SHOWN = 50
_WHOLE = re.compile(r"(\+?\d{1,30})(?:[.,]00?)?")  # 7.0 is from a column with gaps, but 7.000 may be 7000
_DECIMAL = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Row:
    """What a row leaves out comes from the command line."""

    place: str  # the file and line, for messages
    prompt: str
    output: str | None = None
    request: Request = _NOTHING


class Faults:
    """Collects what is wrong with a table's rows, so that one run lists it all."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], None] = {}

    def add(self, place: str, fault: object) -> None:
        self._found[place, str(fault)] = None

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.add(place, error)

    def raise_any(self) -> None:
        if not self._found:
            return
        found = sorted(self._found, key=lambda fault: int("0" + fault[0].rpartition(" ")[2]))
        lines = [f"{place}: {fault}" if place else fault for place, fault in found[:_FAULTS_SHOWN]]
        if len(found) > _FAULTS_SHOWN:
            lines.append(f"and {len(found) - _FAULTS_SHOWN:,} more.")
        raise UserError(lines[0] if len(found) == 1 else "\n  ".join([f"{len(found):,} faults:", *lines]))


def given_rows(prompt: str | None, file: Path | None, encoding: str | None, faults: Faults) -> list[Row]:
    return read_rows(file, encoding, faults) if file else [Row("", clean_prompt(prompt or ""))]


def given_prompts(prompt: str | None, file: Path | None, encoding: str | None) -> list[str]:
    """For a command that runs every prompt with the same settings."""
    faults = Faults()
    rows = given_rows(prompt, file, encoding, faults)
    faults.raise_any()
    if any(row != Row(row.place, row.prompt) for row in rows):
        warnings.warn(f"only the prompts of {file} are used, not its other columns.", stacklevel=2)
    return [row.prompt for row in rows]


def clean_prompt(prompt: str) -> str:
    """Cleaned as training captions are, since pasting brings no-break spaces and split accents."""
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise UserError("the prompt is not in the terminal's encoding. Put it in a --prompt-file.") from error
    if not (cleaned := clean_captions(prompt)):
        raise UserError("the prompt is empty. Describe the video, in quotes.")
    return cleaned[0]


def read_rows(path: Path, encoding: str | None, faults: Faults) -> list[Row]:
    """A record with a list of prompts gives a row for each. One with a fault gives none."""
    table = read_table(path, _ROW_COLUMNS, encoding, limit=MOST_VIDEOS)
    if unused := [name or "one with no name" for name in table.unused]:
        warnings.warn(
            f"{path} has columns that are not used: {', '.join(unused)}. A row may set {', '.join(_ROW_COLUMNS)}.",
            stacklevel=2,
        )
    rows: list[Row] = []
    empty, finder = [], FileFinder()
    for place, record in table.records:
        with faults.at(place):
            written = record.pop("prompt", "")
            texts = [_text("prompt", text) for text in (written if isinstance(written, list) else [written])]
            prompts = clean_captions(*texts)
            empty += [place] * (len(texts) - len(prompts))
            if prompts:
                output, request = _own_values(record, path.parent, finder)
                rows += [Row(place, prompt, output, request) for prompt in prompts]
    if not rows:
        faults.raise_any()
        raise UserError(f"{path} has no prompt." + " Fill in a column called `prompt`." * bool(empty))
    if empty:
        say(f"skipped {len(empty):,} row{'s' * (len(empty) > 1)} with no prompt, the first at {empty[0]}")
    return rows


def _own_values(record: dict[str, Any], folder: Path, finder: FileFinder) -> tuple[str | None, Request]:
    """A row's output, and what it asks for."""
    readers = {"output": _name, "image": _name, "negative_prompt": _text, "guidance": _decimal}
    values: dict[str, Any] = {name: readers.get(name, _whole)(name, cell) for name, cell in record.items()}
    if name := values.pop("image", None):
        values["image"] = finder.find(folder, name)
        if values["image"] is None:
            raise UserError(
                f"there is no image {name}. A relative path starts at the table's folder, {folder}."
            )
    return values.pop("output", None), Request.of(**values) if values else _NOTHING


def _text(column: str, cell: Any) -> str:
    if not isinstance(cell, str):
        raise UserError(f"{column} must be text, got {reprlib.repr(cell)}.")
    return cell


def _name(column: str, cell: Any) -> str:
    """Windows' "Copy as path" adds the quotes."""
    return _text(column, str(cell) if type(cell) is int else cell).strip().strip('"')


def _digits(cell: Any) -> str:
    """Chinese and Japanese keyboards type them at full width."""
    return unicodedata.normalize("NFKC", str(cell)).strip()


def _whole(column: str, cell: Any) -> int:
    if not (match := _WHOLE.fullmatch(_digits(cell))) or (isinstance(cell, float) and cell > 2**53):
        raise UserError(f"{column} must be a whole number in plain digits, got {reprlib.repr(cell)}.")
    return int(match[1])


def _decimal(column: str, cell: Any) -> float:
    if not _DECIMAL.fullmatch(text := _digits(cell)):
        raise UserError(f"{column} must be a number, 0 or more, got {reprlib.repr(cell)}.")
    return float(text.replace(",", "."))
