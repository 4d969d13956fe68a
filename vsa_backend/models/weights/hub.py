"""Every download from the Hugging Face Hub goes through here."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")

# By name, since the Hub's client is built on requests, httpx or httpx2, depending on its version.
_NO_NETWORK = {"ConnectError", "ConnectTimeout", "ProxyError"}


def from_hub(download: Callable[..., Result], *, is_one_file: bool = False) -> Result:
    """Calls `download`, and with no network calls it again with `local_files_only=True`.

    One file is in the cache whole or not at all, so it is looked for there after any failure. A folder whose
    download broke off is there in part. Raises a FileNotFoundError that gives the cause in one line.
    """
    try:
        return download()
    except Exception as error:  # the errors of httpx and of Xet have no narrower class in common
        if is_one_file or type(error).__name__ in _NO_NETWORK:
            with suppress(Exception):
                return download(local_files_only=True)
        cause = [type(error).__name__, *str(error).strip().splitlines()[:1]]
        raise FileNotFoundError(": ".join(cause)) from error
