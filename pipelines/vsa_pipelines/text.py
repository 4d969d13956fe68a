"""Reading text and JSON as people save them."""

import argparse
import codecs
import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from vsa_pipelines.console import UserError

LARGEST_TEXT_FILE = 2**30  # bytes
_EXCERPT = 30  # characters on each side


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
    text = _decode(path, data, encoding).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: a NUL byte, so this is not plain text. Save it as UTF-8.")
    return text


def _decode(path: Path, data: bytes, encoding: str | None) -> str:
    """By a byte order mark, else as the first that fits. Latin-1 always does, so nothing is guessed."""
    if data in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # an empty file, which UnicodeDammit misreads
        return ""
    named = encoding or "cp1252"
    first = named if named.startswith("utf") else "utf-8"
    decoded = UnicodeDammit(data, user_encodings=[first, named, "latin-1"])
    text, used = decoded.unicode_markup or "", str(decoded.original_encoding)
    if used.startswith("utf") or used == encoding:
        return text
    if encoding is not None:
        raise UserError(f"{path} is neither Unicode nor {encoding}. Correct --encoding, or save it as UTF-8.")
    at = next(at for at, character in enumerate(text) if not character.isascii())
    warnings.warn(
        f"{path} is not Unicode, and was read as {used}: {text[max(0, at - _EXCERPT) : at + _EXCERPT]!r}. "
        "If that is wrong, save it as UTF-8 or give --encoding.",
        stacklevel=3,
    )
    return text


def encoding_name(text: str) -> str:
    """For argparse."""
    try:
        "a".encode(text)
    except (LookupError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"must be a text encoding, such as cp1250, got {text!r}") from error
    return codecs.lookup(text).name


@contextmanager
def reading_json(path: Path) -> Iterator[None]:
    try:
        yield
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
    text = read_text(path)
    with reading_json(path):
        content = json.loads(text)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object, in braces.")
    return content
