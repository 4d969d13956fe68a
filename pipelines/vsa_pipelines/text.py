"""Reading text and JSON as people save them."""

import json
import math
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from charset_normalizer import CharsetMatch, from_bytes

from vsa_pipelines.console import UserError

LARGEST_TEXT_FILE = 2**30  # bytes

_UNICODE = ("utf_8", "utf_16", "utf_32")
_WESTERN = "cp1252"
_RIVALS = ("cp1251", "gb2312", "shift_jis")  # a file that reads better as one of these is refused
_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # files that were joined repeat their byte order mark


def read_text(path: Path, encoding: str | None = None) -> str:
    """With every line ending as a line feed. `encoding` is for a file that is not Unicode."""
    try:
        if (size := path.stat().st_size) > LARGEST_TEXT_FILE:
            raise UserError(
                f"{path} is {size / 2**30:.1f} GiB, and a text file may be 1 GiB at most. Split it."
            )
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    text = _as_text(path, data, encoding).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: a NUL byte, so this is not plain text. Save it as UTF-8.")
    return text


def _as_text(path: Path, data: bytes, encoding: str | None) -> str:
    """As Unicode if it is valid as that. Otherwise as `encoding`, or as Western text if no rival fits better."""
    tried = [*_UNICODE, encoding] if encoding else [*_UNICODE, _WESTERN, *_RIVALS]
    readings = from_bytes(data, cp_isolation=tried, threshold=math.inf, preemptive_behaviour=False)
    best = min(readings, key=_preference, default=None)
    if best is not None and (encoding or best.encoding in _UNICODE):
        return str(best)
    if best is None or _WESTERN not in best.could_be_from_charset:
        raise UserError(
            f"{path} is not plain text in Unicode or {encoding or 'Windows-1252'}. Save it as UTF-8, or give "
            "its --encoding, such as cp1251, gbk or shift_jis."
        )
    warnings.warn(
        f"{path} is not Unicode, and was read as Windows-1252. If that is wrong, give its --encoding.",
        stacklevel=3,
    )
    return str(best)


def _preference(reading: CharsetMatch) -> tuple[bool, float, bool]:
    """Unicode comes first, then the reading that is least garbled, and on a tie the Western one."""
    return (
        not reading.encoding.startswith("utf"),
        reading.chaos,
        _WESTERN not in reading.could_be_from_charset,
    )


def unfenced(text: str) -> str:
    """Without the Markdown fence that comes along with pasted text. Lines keep their numbers."""
    return _FENCE.sub("", text) if "```" in text else text


def json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each value at the top level, with its line: one for JSON, and many for JSON Lines."""
    decoder = json.JSONDecoder(strict=False)
    end, line, counted = 0, 1, 0
    try:
        while found := _NOT_BLANK.search(text, end):
            line, counted = line + text.count("\n", counted, found.start()), found.start()
            value, end = decoder.raw_decode(text, found.start())
            yield line, value
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}: not valid JSON at {error.doc[error.pos : error.pos + 20]!r} "
            f"({error.msg}). JSON allows no comments, and no comma after the last item."
        ) from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply: the limit is some hundreds of levels.") from error
    except ValueError as error:
        limit = sys.get_int_max_str_digits()
        raise UserError(f"{path} has a number of more than {limit:,} digits. Put it in quotes.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    values = [value for _, value in json_values(path, unfenced(read_text(path)))]
    if len(values) != 1 or not isinstance(values[0], dict):
        raise UserError(f"{path} must hold one JSON object, in braces.")
    return values[0]
