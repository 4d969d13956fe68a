"""Writing files so that a crash leaves the old content or the new, and telling whether a file has changed."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from vsa_pipelines.console import UserError

PARTIAL_PREFIX = ".partial-"

_IN_USE = ".in-use"  # ends the name of a partial file's lock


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
