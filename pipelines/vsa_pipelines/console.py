"""Messages and errors for the person at the terminal."""

import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager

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


def report(message: str) -> None:
    """Write a result to standard output, even where its encoding cannot spell a file's name."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(message).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def say(message: str) -> None:
    """Write a line to standard error, above any progress bar. Standard output is left to results."""
    tqdm.write(printable(message), file=sys.stderr)
