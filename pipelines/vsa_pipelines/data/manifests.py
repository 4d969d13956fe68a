"""Manifests: CSV, JSON and JSON Lines files with a video and a caption in each record."""

import io
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.clips import VIDEO_SUFFIXES, Row, clean_captions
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

VIDEO_FIELDS = ("file_name", "video", "video_path", "file_path", "path", "media_path")
CAPTION_FIELDS = ("caption", "text", "prompt", "cap")
MANIFEST_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")

_FIELDS_NEEDED = f"one of {', '.join(VIDEO_FIELDS)} and one of {', '.join(CAPTION_FIELDS)}"


def read_manifest(path: Path, text: str) -> list[Row]:
    """`text` is the file's. A manifest of captions alone gives rows with no video."""
    read = _csv_records if path.suffix.lower() in (".csv", ".tsv") else _json_records
    records = list(read(path, text))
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
    return isinstance(value, str) and value.lower().endswith(VIDEO_SUFFIXES)


def _known(names: Iterable[str], present: Iterable[str]) -> list[str]:
    return [name for name in names if field_key(name) in present]


def _first(record: dict[str, Any], names: list[str]) -> Any:
    values = (record.get(field_key(name)) for name in names)
    return next((value for value in values if value not in (None, "", [])), "")


def _row(place: str, video: Any, caption: Any) -> Row:
    captions = caption if isinstance(caption, list) else [caption]
    if not isinstance(video, str):
        raise UserError(f"{place}: the video must be a path in quotes, got {reprlib.repr(video)}.")
    if not all(isinstance(text, str) for text in captions):
        raise UserError(f"{place}: the caption must be text or a list of texts, got {reprlib.repr(caption)}.")
    return Row(place, video, clean_captions(*captions))


def _json_records(path: Path, text: str) -> Records:
    """Arrays of records and runs of records are both read, whichever the file's suffix promises."""
    for line, value in json_values(path, text):
        value = _unwrapped(value)
        is_array = isinstance(value, list)
        if is_array and all(isinstance(item, str) and not _names_a_video(item) for item in value):
            value = [{CAPTION_FIELDS[0]: item} for item in value]
        for number, record in enumerate(value if is_array else [value], 1):
            place = f"{path}, record {number}" if is_array else f"{path}, line {line}"
            if not isinstance(record, dict):
                raise UserError(f"{place}: expected an object in braces with {_FIELDS_NEEDED}.")
            yield place, {field_key(name): item for name, item in record.items()}


def _unwrapped(value: Any) -> Any:
    """The records of an object that holds a whole table. Any other value is returned as it is."""
    if not isinstance(value, dict):
        return value
    has_captions = _known(CAPTION_FIELDS, set(map(field_key, value)))
    if has_captions and all(isinstance(item, dict) for item in value.values()):
        return list(rows_of(value))
    return (
        value["data"]
        if not has_captions and isinstance(value.get("data"), list)
        else unwrapped_by_video(value)
    )


def unwrapped_by_video(value: dict[str, Any]) -> Any:
    """The records of {file: captions} or {file: record}. Any other object is returned as it is."""
    if not value or not all(map(_names_a_video, value)):
        return value
    return [
        {**(item if isinstance(item, dict) else {CAPTION_FIELDS[0]: item}), VIDEO_FIELDS[0]: name}
        for name, item in value.items()
    ]


def _csv_records(path: Path, text: str) -> Records:
    lines = io.StringIO(text).readlines()
    skipped, separator, header = _find_header(path, lines)
    spaced = f"{separator} " in lines[skipped - 1]
    captions = [header.index(field_key(name)) for name in _known(CAPTION_FIELDS, header)]
    for place, cells, written in csv_rows(path, lines, skipped, separator, len(header)):
        if any(_is_a_row(line, separator, header) for line in written[1:]) and _is_a_row(
            written[0], separator, header
        ):
            raise unclosed_quote(place, written)
        if not spaced and looks_cut(written, separator, captions):
            say(
                f"warning: {place}: the caption seems to go on in the next column. If so, put it in double quotes."
            )
        if any(cells):
            yield place, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


def _is_a_row(line: str, separator: str, header: list[str]) -> bool:
    """Whether a video's name stands in the video's column."""
    cells = dict(zip(header, line.split(separator), strict=False))
    return any(_names_a_video(cells.get(field_key(name), "").strip().strip('"')) for name in VIDEO_FIELDS)


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its separator and its fields. Titles above it are passed over."""
    for needed in (VIDEO_FIELDS, CAPTION_FIELDS), (CAPTION_FIELDS,):
        for number, line in enumerate(lines, 1):
            for separator in SEPARATORS:
                header = [field_key(cell) for cell in line.split(separator)]
                if all(_known(fields, header) for fields in needed):
                    return number, separator, _checked_header(f"{path}, line {number}", header)
    raise UserError(f"{path}, line 1: no header found. A row must name the columns, with {_FIELDS_NEEDED}.")


def _checked_header(place: str, header: list[str]) -> list[str]:
    while not header[-1]:
        header.pop()
    for name in _known(CAPTION_FIELDS, header):
        if header.count(field_key(name)) > 1:
            raise UserError(f"{place}: two columns are called {name}. Rename one.")
    return header
