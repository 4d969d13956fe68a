"""Reading a list of prompts or clips: a prompt a line, or a table as CSV, TSV, JSON or JSON Lines."""

import csv
import io
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.clips import names_a_video
from vsa_pipelines.text import json_values, read_text, unfenced

Cells = dict[str, Any]
Record = tuple[str, Cells]  # with its place, for messages
Report = Callable[[str], None]

# The names that each column goes by. Of several in one table, the first that is filled in is used.
COLUMNS = {
    "prompt": ("caption", "text", "prompt", "cap", "prompts", "prompt_en"),  # the last is VBench's
    "video": ("file_name", "video", "video_path", "file_path", "path", "media_path"),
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
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")

_MEANINGS = {name.replace("_", ""): column for column, names in COLUMNS.items() for name in names}
_USUAL_IN_HEADERS = {*COLUMNS, "id", "index", "name"}
_PUNCTUATION = re.compile(r"[\W_]")
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # for a lone column, whose cells may hold any of them. No text file holds this
_HEADER_WITHIN = 100  # lines
_LONGEST_NAME = 20  # characters. Longer cells are not looked up, which saves time on every row
# An object's first key, a bracket on a line of its own, or a whole list of texts. A prompt may start with `["`.
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:|\s*\[ *\n|\s*\[\s*".*"[\s,]*\]\s*\Z', re.DOTALL)
_LONE_HEADER = re.compile(r"(prompt|caption)\n", re.IGNORECASE)
_NUMBER_OR_FILE = re.compile(r"[\d.]+|.*\.\w{3,4}")
_TEXTS = ("prompt", "negative_prompt")
_TEMPLATE = re.compile(r"!\s*\{[^}]*\}\s*=")


@dataclass(frozen=True)
class Table:
    records: list[Record]  # the cells that are filled in, under the keys of `COLUMNS`
    unused: Cells  # the other columns under their own names, each with one of its cells


def read_table(
    path: Path, columns: Collection[str], encoding: str | None, report: Report = say, limit: float = math.inf
) -> Table:
    """Those `columns` of the file. `report` hears of its comments. Reading stops at more than `limit` prompts."""
    written, prompts = [], 0
    for place, cells in _records(path, unfenced(read_text(path, encoding)), report):
        written.append((place, _filled(cells)))
        prompts += _count_prompts(cells)
        if prompts > limit:
            raise UserError(f"{path} has more than {limit:,} prompts, the most for one run. Split it.")
    samples = {name: cell for _, cells in written for name, cell in cells.items()}
    used = {name: column for name in samples if (column := _meaning(name)) and column in columns}
    for column in columns:
        if len(names := [name for name in COLUMNS[column] if _key(name) in map(_key, used)]) > 1:
            say(f"{path} has the fields {' and '.join(names)}: using the first of them that is filled in")
    best_last = sorted(used, key=lambda name: list(_MEANINGS).index(_key(name)), reverse=True)
    records = [
        (place, {used[name]: cells[name] for name in best_last if name in cells}) for place, cells in written
    ]
    return Table(records, {name: cell for name, cell in samples.items() if name not in used})


def _records(path: Path, text: str, report: Report) -> Iterator[Record]:
    """With the columns' names as written. Where the suffix names no layout, the text decides."""
    if not text.strip():
        raise UserError(f"{path} is empty.")
    is_csv = path.suffix.lower() in (".csv", ".tsv")
    if not is_csv and (path.suffix.lower() in TABLE_SUFFIXES or _JSON.match(text)):
        return _json_records(path, text)
    headers = list(_possible_headers(text))
    if certain := [header for header in headers if header.is_certain]:
        return _csv_records(path, text, certain[0])
    if not is_csv and not _LONE_HEADER.match(text):
        return _line_records(path, text, report)
    if not headers:
        raise UserError(
            f"{path}, line 1: no header found. Name the columns in a first line, with one of "
            f"{', '.join(COLUMNS['prompt'])}. A file with a prompt a line needs none if its name ends in .txt."
        )
    return _csv_records(path, text, headers[0])


def _key(name: str) -> str:
    """The same for `File Name`, `file-name` and `fileName`."""
    return _PUNCTUATION.sub("", name).casefold()


def _meaning(name: str) -> str | None:
    return _MEANINGS.get(_key(name))


def _filled(cells: Cells) -> Cells:
    """pandas writes NaN for an empty cell, and NaN is not equal to itself."""
    return {name: cell for name, cell in cells.items() if cell not in (None, "", []) and cell == cell}


def _count_prompts(cells: Cells) -> int:
    for name, cell in cells.items():
        if isinstance(cell, list) and _meaning(name) == "prompt":
            return len(cell)
    return 1


def _line_records(path: Path, text: str, report: Report) -> Iterator[Record]:
    comments = []
    for number, written in enumerate(io.StringIO(text), 1):
        line = written.replace("\ufeff", "").strip()  # files that were joined repeat their byte order mark
        if line.startswith("#"):
            comments.append(line)
        elif _TEMPLATE.match(line):
            warnings.warn(
                f"skipped {path}, line {number}, which defines another tool's template. Names in braces are not "
                "filled in here.",
                stacklevel=2,
            )
        elif line:
            yield f"{path}, line {number}", {"prompt": line}
    if count := len(comments):
        report(f"skipped {count} comment{'s' * (count > 1)} in {path}, such as {comments[0][:40]!r}")


def _json_records(path: Path, text: str) -> Iterator[Record]:
    for line, value in json_values(path, text):
        items, shared = _unwrapped(value) if isinstance(value, dict) else (value, {})
        is_table = isinstance(items, list | Iterator)
        for number, item in enumerate(items if is_table else [items], 1):
            place = f"{path}, record {number}" if is_table else f"{path}, line {line}"
            if not isinstance(item, dict | str):
                raise UserError(
                    f'{place}: expected a text in quotes, or an object such as {{"prompt": "a cat"}}.'
                )
            yield place, shared | _filled(_as_cells(item))


def _unwrapped(value: Cells) -> tuple[Iterable[Any], Cells]:
    """The records of an object that holds a whole table, or else the object. Also the cells that they all share."""
    prompt = next((name for name in value if _meaning(name) == "prompt"), None)
    listed, cells = value.get(prompt or "data"), value.values()
    if isinstance(listed, list) and (not prompt or any(isinstance(item, dict) for item in listed)):
        return listed, {name: cell for name, cell in value.items() if cell is not listed}
    if any(map(names_a_video, value)):  # {file: captions} or {file: record}
        return (_as_cells(item) | {"file_name": name} for name, item in value.items()), {}
    if all(isinstance(cell, dict) for cell in cells):
        if not prompt:  # {any name: record}, as VBench 2 has it
            return list(cells), {}
        rows = dict.fromkeys(row for column in cells for row in column)  # pandas' {column: {row: cell}}
        return ({name: column.get(row) for name, column in value.items()} for row in rows), {}
    if prompt and all(isinstance(cell, list) and len(cell) == len(value[prompt]) for cell in cells):
        return (dict(zip(value, row, strict=True)) for row in zip(*cells, strict=True)), {}  # {column: cells}
    return value, {}


def _as_cells(item: Any) -> Cells:
    return item if isinstance(item, dict) else {"prompt": item}


@dataclass(frozen=True)
class _Header:
    """A line that names a column of prompts. It may also be a title, or a prompt with the word "text" in it."""

    number: int
    separator: str
    names: list[str]
    spaced: bool  # after its separators, as prose is

    @property
    def is_certain(self) -> bool:
        if len(self.names) == 1 or self.names[0].startswith("# "):
            return False
        return self.separator == "\t" or _usual(self.names) >= (len(self.names) if self.spaced else 2)


def _usual(names: list[str]) -> int:
    """How many different columns that tables often have are among `names`."""
    return len(_USUAL_IN_HEADERS & {_meaning(name) or _key(name) for name in names})


def _possible_headers(text: str) -> Iterator[_Header]:
    for number, line in enumerate(islice(io.StringIO(text), _HEADER_WITHIN), 1):
        for separator in [each for each in _SEPARATORS if each in line] or [_NO_SEPARATOR]:
            names = [cell.strip().strip('"') for cell in line.rstrip(f"{separator} \n").split(separator)]
            if "prompt" in map(_meaning, names):
                yield _Header(number, separator, names, spaced=f"{separator} " in line)


def _check_header(place: str, header: _Header) -> None:
    keys = list(map(_key, header.names))
    for key, name in zip(keys, header.names, strict=True):
        if key in _MEANINGS and keys.count(key) > 1:
            raise UserError(f"{place}: two columns are called {name}. Rename one.")
    reads_as_prose = header.spaced or any(len(name.split()) > 2 for name in header.names)
    if reads_as_prose and len(keys) > 1 and _usual(header.names) == 1 and not header.is_certain:
        raise UserError(
            f"{place}: is {', '.join(header.names)!r} a prompt, or the names of the columns? If a prompt, put a "
            "line `prompt` above it. If names, write them without spaces."
        )


def _csv_records(path: Path, text: str, header: _Header) -> Iterator[Record]:
    _check_header(f"{path}, line {header.number}", header)
    lines, separator, names = io.StringIO(text).readlines(), header.separator, header.names
    if titles := sum(bool(line.strip(f"{_SEPARATORS} \n")) for line in lines[: header.number - 1]):
        say(f"skipped {titles} line{'s' * (titles > 1)} above the header of {path}, line {header.number}")
    for place, cells, written in _csv_rows(path, lines, header):
        if _is_another_header(cells, names):
            names = cells
        elif any(cells[len(names) :]):
            raise UserError(
                f"{place}: more values than the header's {len(names)} columns. "
                f"Put a text that holds {separator!r} in double quotes."
            )
        elif len(written) > 1 and all(_is_a_row(line, separator, len(names)) for line in written):
            raise UserError(
                f"{place}: a quote is not closed, so its value runs on through {len(written) - 1} more lines. "
                'Inside quotes, write a quote as "".'
            )
        elif any(cells):
            if not header.spaced and (name := _cut_column(written, separator, names)):
                raise UserError(
                    f"{place}: the {name} seems to go on in the next column. Put it in double quotes, or if it "
                    f"does end there, remove the space after the {separator!r}."
                )
            yield place, dict(zip(names, cells, strict=False))


def _csv_rows(path: Path, lines: list[str], header: _Header) -> Iterator[tuple[str, list[str], list[str]]]:
    """The place, cells and lines of each row below the header."""
    reader = csv.reader(
        lines[header.number :], delimiter=header.separator, skipinitialspace=True, strict=True
    )
    start = header.number
    try:
        for cells in reader:
            end = header.number + reader.line_num
            yield f"{path}, line {start + 1}", [cell.strip() for cell in cells], lines[start:end]
            start = end
    except csv.Error as error:
        cause = 'a quote is not closed, or text follows it. Inside quotes, write a quote as ""'
        if "field limit" in str(error):
            cause = f"a value is over the limit of {csv.field_size_limit():,} characters, or its quote is not closed"
        raise UserError(f"{path}, line {start + 1}: {cause}.") from error


def _is_another_header(cells: list[str], names: list[str]) -> bool:
    """Tables that were joined each bring their own."""
    if not any(len(cell) < _LONGEST_NAME and _meaning(cell) == "prompt" for cell in cells):
        return False
    return _usual(cells) > 1 or _key("".join(cells)) == _key("".join(names))


def _is_a_row(line: str, separator: str, columns: int) -> bool:
    """As against a line of a long prompt, which names no video and has a space or its end after a comma."""
    if any(names_a_video(cell.strip('" \n')) for cell in line.split(separator)):
        return True
    return line.count(separator) == columns - 1 > 0 and f"{separator} " not in line.replace("\n", " ")


def _cut_column(lines: list[str], separator: str, names: list[str]) -> str | None:
    """That of an unquoted text whose next cell starts with a space, as prose does after a comma and a table does not.

    A number or a file's name in a column that takes one is no prose.
    """
    if separator not in ",;" or f"{separator} " not in (row := "".join(lines)):
        return None
    columns = zip(names, next(csv.reader(lines, delimiter=separator)), strict=False)
    for (name, text), (next_name, following) in pairwise(columns):
        is_cut = text[:1].strip() and following.strip() and f"{text}{separator} " in row
        fits = _meaning(next_name) not in (None, *_TEXTS) and _NUMBER_OR_FILE.fullmatch(following.strip())
        if is_cut and following.startswith(" ") and _meaning(name) in _TEXTS and not fits:
            return name
    return None
