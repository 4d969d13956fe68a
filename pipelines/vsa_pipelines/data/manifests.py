"""Manifests: CSV, JSON and JSON Lines files with a video and a caption in each record."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.clips import VIDEO_SUFFIXES, Row, clean_captions
from vsa_pipelines.files import read_text

VIDEO_FIELDS = ("file_name", "video", "video_path", "file_path", "path")
CAPTION_FIELDS = ("caption", "text", "prompt", "cap")
MANIFEST_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")

_SEPARATORS = ",;\t|"
_FIELDS_NEEDED = f"one of {', '.join(VIDEO_FIELDS)} and one of {', '.join(CAPTION_FIELDS)}"
_BLANK = re.compile(r"\s*")

Records = Iterator[tuple[str, dict[str, Any]]]  # each record with its place, keyed by `_field`


def read_manifest(path: Path, text: str | None = None) -> list[Row]:
    """A manifest of captions alone gives rows with no video. `text` is JSON that stands in for the file's."""
    read = _json_records if text or path.suffix.lower().startswith(".json") else _csv_records
    records = list(read(path, text or read_text(path)))
    if not records:
        raise UserError(f"{path} lists no clips.")
    present = {name for _, record in records for name in record}
    videos, captions = _known(VIDEO_FIELDS, present), _known(CAPTION_FIELDS, present)
    values = (value for _, record in records for value in record.values())
    if not captions or (not videos and any(map(_names_a_video, values))):
        raise UserError(f"{records[0][0]}: a record needs {_FIELDS_NEEDED}.")
    for names in (videos, captions):
        if len(names) > 1:
            say(f"{path} has the fields {' and '.join(names)}: using the first of them that is filled in")
    return [_row(place, _first(record, videos), _first(record, captions)) for place, record in records]


def _names_a_video(value: Any) -> bool:
    return str(value).lower().endswith(tuple(VIDEO_SUFFIXES))


def _field(name: str) -> str:
    """`File Name`, `file-name` and `fileName` are all `file_name`."""
    return re.sub(r"[\W_]", "", name).casefold()


def _known(names: Iterable[str], present: Iterable[str]) -> list[str]:
    return [name for name in names if _field(name) in present]


def _first(record: dict[str, Any], names: list[str]) -> Any:
    values = (record.get(_field(name)) for name in names)
    return next((value for value in values if value not in (None, "", [])), "")


def _row(place: str, video: Any, caption: Any) -> Row:
    captions = caption if isinstance(caption, list) else [caption]
    if not isinstance(video, str):
        raise UserError(f"{place}: the video must be a path in quotes, got {video!r}.")
    if not all(isinstance(text, str) for text in captions):
        raise UserError(f"{place}: the caption must be text or a list of texts, got {caption!r}.")
    return Row(place, video, clean_captions(*captions))


def _json_records(path: Path, text: str) -> Records:
    """Arrays of records and runs of records are both read, whichever the file's suffix promises."""
    decoder = json.JSONDecoder(strict=False)
    end, line, counted = 0, 1, 0
    while (blank := _BLANK.match(text, end)) and (start := blank.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}: not valid JSON at {text[error.pos : error.pos + 20]!r} "
                f"({error.msg}). JSON allows no comments, and no comma after the last item."
            ) from error
        is_array = isinstance(value, list)
        if is_array and all(isinstance(item, str) and not _names_a_video(item) for item in value):
            value = [{CAPTION_FIELDS[0]: item} for item in value]
        for number, record in enumerate(value if is_array else [value], 1):
            place = f"{path}, record {number}" if is_array else f"{path}, line {line}"
            if not isinstance(record, dict):
                raise UserError(f"{place}: expected an object in braces with {_FIELDS_NEEDED}.")
            yield place, {_field(name): item for name, item in record.items()}


def _csv_records(path: Path, text: str) -> Records:
    lines = io.StringIO(text).readlines()
    skipped, separator, header = _find_header(path, lines)
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise UserError(
                f'{place}: a quote is not closed, or text follows it. Inside quotes, write a quote as "".'
            ) from error
        if any(cells[len(header) :]):
            raise UserError(
                f"{place}: more values than the header's {len(header)} columns. "
                f"Put a caption that holds {separator!r} in double quotes."
            )
        if any(cells):
            yield place, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its separator and its fields. Titles above it are passed over."""
    for needed in (VIDEO_FIELDS, CAPTION_FIELDS), (CAPTION_FIELDS,):
        for number, line in enumerate(lines, 1):
            for separator in _SEPARATORS:
                header = [_field(cell) for cell in line.split(separator)]
                if all(_known(fields, header) for fields in needed):
                    return number, separator, _checked_header(f"{path}, line {number}", header)
    raise UserError(f"{path}, line 1: no header found. A row must name the columns, with {_FIELDS_NEEDED}.")


def _checked_header(place: str, header: list[str]) -> list[str]:
    while not header[-1]:
        header.pop()
    for name in _known(CAPTION_FIELDS, header):
        if header.count(_field(name)) > 1:
            raise UserError(f"{place}: two columns are called {name}. Rename one.")
    return header
