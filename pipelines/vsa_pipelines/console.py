"""Messages and errors for the person at the terminal."""

import io
import os
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

OUT_OF_HOST_MEMORY = (
    "this machine ran out of RAM. Close other programs, or use a smaller model, size or number of frames."
)


class UserError(ValueError):
    """Its message names the cause and the fix. The `vsa` command prints it without a traceback."""


@contextmanager
def as_user_error() -> Iterator[None]:
    """The library refuses a setting with a ValueError that names the fix."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        raise UserError(str(error)) from error


def is_out_of_host_memory(error: BaseException) -> bool:
    """PyTorch raises a plain RuntimeError, from its allocator, from mapping a file, or from C++."""
    signs = "DefaultCPUAllocator", "Cannot allocate memory", "bad_alloc"
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a prompt or file name cannot drive the terminal."""
    return "".join(
        repr(char)[1:-1] if char != "\n" and unicodedata.category(char) in ("Cc", "Cs") else char
        for char in text
    )


class _Lenient:
    """A standard stream that drops what it cannot write, and escapes what its encoding cannot spell."""

    def __init__(self, stream: Any) -> None:
        self._stream: Any = stream or io.StringIO()  # None, if the process was started with it closed
        with suppress(AttributeError, OSError, ValueError):
            stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def lenient_streams() -> Iterator[None]:
    """Within this, a dead terminal or pipe stops no work: not through `print`, nor any library's progress bar."""
    try:
        with redirect_stdout(_Lenient(sys.stdout)), redirect_stderr(_Lenient(sys.stderr)):
            yield
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError, ValueError):
                _flush_or_discard(stream)


def _flush_or_discard(stream: Any) -> None:
    """Python flushes the standard streams as it exits, and changes the status to 120 if that fails."""
    try:
        stream.flush()
    except OSError:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def report(message: str) -> None:
    """Write a result to standard output."""
    _write_line(message, sys.stdout)


def say(message: str) -> None:
    """Write a line to standard error. Standard output is left to results."""
    _write_line(message, sys.stderr)


def _write_line(message: str, stream: Any) -> None:
    """Above any progress bar. Call it from the main thread alone: a signal can leave that holding tqdm's lock."""
    with tqdm.external_write_mode(stream):
        print(printable(message), file=_Lenient(stream), flush=True)
