"""Writing files so that a crash leaves the old content or the new, and reading text as people save it."""

import argparse
import codecs
import hashlib
import json
import os
import shutil
import sys
import tempfile
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit
from filelock import FileLock

from vsa_pipelines.console import UserError

PARTIAL_PREFIX = ".partial-"
LARGEST_TEXT_FILE = 2**30  # bytes

_IN_USE = ".in-use"  # ends the name of a partial file's lock
_EXCERPT = 30  # characters on each side


@contextmanager
def atomic_path(path: Path, locked: bool = False) -> Iterator[Path]:
    """Yield an unused name beside `path`, with its suffix, and rename what is written there to `path`.

    The caller creates a file or a folder. A file replaces an old one; a folder replaces only an empty one.
    A symbolic link is written through. If the process is killed, `remove_abandoned` can clear up a `locked` write.
    """
    suffix, path = path.suffix, path.resolve() if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}{suffix}")
    with _in_use(partial) if locked else nullcontext():
        try:
            yield partial
            partial.replace(path)
        finally:
            remove_path(partial)


@contextmanager
def _in_use(partial: Path) -> Iterator[None]:
    """The system releases the lock of a process that is killed, and its file stays."""
    lock = partial.with_name(partial.name + _IN_USE)
    try:
        with FileLock(lock):
            yield
    finally:
        lock.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """Remove what `atomic_path(..., locked=True)` was writing in `folder` when its process was killed."""
    for lock in folder.glob(f"{PARTIAL_PREFIX}*{_IN_USE}"):
        with suppress(OSError):  # still being written, or another user's
            with FileLock(lock, blocking=False):
                remove_path(lock.with_suffix(""))
            lock.unlink()


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_writable(folder: Path) -> None:
    """Raise unless files can be made in `folder`, which need not exist yet. Leaves nothing behind."""
    existing = next(parent for parent in (folder, *folder.absolute().parents) if os.path.lexists(parent))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise UserError(f"cannot write to {folder} ({error.strerror}). Choose another output.") from error


def check_free_space(folder: Path, needed: int, purpose: str, fix: str) -> None:
    existing = next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
    free = shutil.disk_usage(existing).free
    if free < needed:
        raise UserError(
            f"{folder} has {free / 1e6:,.0f} MB free, and {purpose} {needed / 1e6:,.0f} MB. {fix}"
        )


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
