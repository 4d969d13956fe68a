"""Writing files so that a crash leaves the old content or the new, and reading text as people save it."""

import codecs
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vsa_pipelines.console import UserError

PARTIAL_PREFIX = ".partial-"
LARGEST_TEXT_FILE = 2**30  # bytes

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Almost any bytes decode as Windows-1252. These are GBK, Shift-JIS or Cyrillic words, or UTF-8 mixed in.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield an unused name beside `path`, with its suffix, and rename what is written there to `path`.

    The caller creates a file or a folder. A file replaces an old one; a folder replaces only an empty one.
    A symbolic link is written through.
    """
    suffix, path = path.suffix, path.resolve() if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}{suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        remove_path(partial)


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def check_writable(folder: Path) -> None:
    """Raise unless files can be made in `folder`, which need not exist yet. Leaves nothing behind."""
    existing = next(parent for parent in (folder, *folder.absolute().parents) if os.path.lexists(parent))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise UserError(f"cannot write to {folder} ({error.strerror}). Choose another output.") from error


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, with every line ending as a line feed."""
    try:
        if (size := path.stat().st_size) > LARGEST_TEXT_FILE:
            raise UserError(
                f"{path} is {size / 2**30:.1f} GiB, and a text file may be 1 GiB at most. Split it."
            )
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    text = _decode(path, data).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: a NUL byte, so this is not plain text. Save it as UTF-8.")
    return text


def _decode(path: Path, data: bytes) -> str:
    marked = [encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if data.startswith(mark)]
    try:
        return data.decode(marked[0] if marked else "utf-8")
    except UnicodeDecodeError as error:
        if not marked and not _NOT_WESTERN.search(data):
            with suppress(UnicodeDecodeError):
                return data.decode("cp1252")
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: not UTF-8, and its encoding cannot be told. Save it as UTF-8."
        ) from error


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object, in braces.")
    return content
