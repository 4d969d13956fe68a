"""Writing files so that a crash leaves the old content or the new, and telling whether a file has changed."""

import hashlib
import itertools
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from vsa_pipelines.console import UserError

PARTIAL_PREFIX = ".partial-"
IN_USE = ".in-use"  # ends the name of a partial file's lock

_READ_WHOLE = 2**26  # bytes, up to which a fingerprint is of the whole file
_SAMPLE = 4096
_LARGEST_HEADER = 10**8  # safetensors' own limit
_DIGITS = 32


class NameTaken(UserError):
    """Another file took the name while ours was written, so ours is `kept` under a free one."""

    def __init__(self, message: str, kept: Path) -> None:
        super().__init__(message)
        self.kept = kept


@contextmanager
def atomic_path(path: Path, locked: bool = False, replace: bool = True) -> Iterator[Path]:
    """Yield an unused name beside `path`, with its suffix, and rename what is written there to `path`.

    The caller creates a file or a folder. A file replaces an old one, if it may `replace`; a folder replaces only an
    empty one. What cannot take its name is kept under a free one, which the error gives.
    A symbolic link is written through. If the process is killed, `remove_abandoned` can clear up a `locked` write.
    """
    suffix, path = path.suffix, path.resolve() if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}{suffix}")
    with _in_use(partial) if locked else nullcontext():
        try:
            with naming(path):
                yield partial
        except BaseException:
            remove_path(partial)
            raise
        try:
            with nullcontext() if replace else claiming(path):
                partial.replace(path)
        except OSError as error:
            if not partial.exists():  # the caller wrote nothing
                raise
            cause = "it appeared meanwhile" if isinstance(error, FileExistsError) else error.strerror or error
            kept = _keep_beside(path, partial)
            message = f"{path} is left as it is ({cause}). The new one is kept as {kept}."
            raise (
                NameTaken(message, kept) if isinstance(error, FileExistsError) else UserError(message)
            ) from error


def _keep_beside(path: Path, partial: Path) -> Path:
    names = (
        path.with_name(f"{path.stem[:50]}.new-{number}{partial.suffix}") for number in itertools.count(1)
    )
    try:
        return partial.rename(next(name for name in names if not os.path.lexists(name)))
    except OSError:
        return partial


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """An error of writing names no file, or a temporary one. Make it name `path`."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename and PARTIAL_PREFIX not in str(error.filename)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def claiming(path: Path) -> Iterator[None]:
    """Hold a name by an empty file, for the caller to replace. Raises FileExistsError if it is taken."""
    path.touch(exist_ok=False)
    try:
        yield
    except BaseException:
        if path.stat().st_size == 0:
            path.unlink()
        raise


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """One process at a time may change `path`."""
    lock = path.with_name(f".{path.name}.lock")
    with FileLock(lock):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes no file that is open
                lock.unlink()


@contextmanager
def _in_use(partial: Path) -> Iterator[None]:
    """The system releases the lock of a process that is killed, and its file stays."""
    lock = partial.with_name(partial.name + IN_USE)
    try:
        with FileLock(lock):
            yield
    finally:
        lock.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """Remove what `atomic_path(..., locked=True)` was writing in `folder` when its process was killed."""
    for lock in folder.glob(f"{PARTIAL_PREFIX}*{IN_USE}"):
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


def fingerprint(path: Path) -> str:
    """Of the content of a file, or of the files under a folder. A copy or a move keeps it.

    A large file of weights gives its header and samples of each tensor, which takes milliseconds. Training,
    merging and quantising change a tensor throughout, so the samples show them.
    """
    digest = hashlib.sha256()
    if path.is_dir():
        for entry in sorted(path.glob("[!.]*")):
            digest.update(os.fsencode(entry.name) + fingerprint(entry).encode())
    elif path.stat().st_size > _READ_WHOLE and path.suffix.lower() in (".safetensors", ".gguf"):
        with path.open("rb", buffering=0) as file:
            for start, length in _samples(path):
                file.seek(start)
                digest.update(file.read(length))
    else:
        return checksum(path)[:_DIGITS]
    return digest.hexdigest()[:_DIGITS]


def _samples(path: Path) -> Iterator[tuple[int, int]]:
    """The start and length of the header, and of a sample at each tensor's beginning, middle and end."""
    try:
        tensors = sorted(_gguf_spans(path) if path.suffix.lower() == ".gguf" else _safetensors_spans(path))
        yield 0, tensors[0][0]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} has a damaged header ({error}). Download it again.") from error
    for start, end in tensors:
        length = min(_SAMPLE, end - start)
        yield from ((at, length) for at in (start, (start + end - length) // 2, end - length))


def _safetensors_spans(path: Path) -> list[tuple[int, int]]:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(size, _LARGEST_HEADER)))
    spans = (entry["data_offsets"] for name, entry in header.items() if name != "__metadata__")
    return [(8 + size + start, 8 + size + end) for start, end in spans]


def _gguf_spans(path: Path) -> list[tuple[int, int]]:
    from gguf import GGUFReader  # imports NumPy, for which `vsa --help` must not wait

    return [(tensor.data_offset, tensor.data_offset + tensor.n_bytes) for tensor in GGUFReader(path).tensors]


def check_not_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise if an output would replace an input, under whichever name or link."""
    read = {_identity(path): path for path in inputs if path.is_file()}
    for output in outputs:
        if output.is_file() and (same := read.get(_identity(output))):
            raise UserError(f"writing {output} would replace the input {same}. Choose another output.")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def check_writable(folder: Path) -> None:
    """Raise unless files can be made in `folder`, which need not exist yet. Leaves nothing behind."""
    try:
        tempfile.TemporaryFile(dir=_nearest_existing(folder)).close()
    except OSError as error:
        raise UserError(f"cannot write to {folder} ({error.strerror}). Choose another output.") from error


def ignores_case(folder: Path) -> bool:
    """Whether A.mp4 and a.mp4 are one file there, as they usually are on Windows and macOS."""
    with tempfile.NamedTemporaryFile(dir=_nearest_existing(folder), prefix=PARTIAL_PREFIX) as file:
        return Path(file.name).with_name(Path(file.name).name.upper()).exists()


def _nearest_existing(folder: Path) -> Path:
    return next(parent for parent in (folder, *folder.absolute().parents) if os.path.lexists(parent))


def check_free_space(folder: Path, needed: int, purpose: str, fix: str) -> None:
    free = shutil.disk_usage(_nearest_existing(folder)).free
    if free < needed:
        raise UserError(
            f"{folder} has {free / 1e6:,.0f} MB free, and {purpose} {needed / 1e6:,.0f} MB. {fix}"
        )
