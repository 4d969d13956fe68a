"""Opening a video file with any release of PyAV, and reading an mp4's tags. Does not import torch."""

import struct
from pathlib import Path
from typing import Any

import av

# Before release 19, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


def open_container(path: Path, mode: Any = "r", **options: Any) -> Any:
    """As `av.open`. The path is made absolute, or FFmpeg would take what precedes a colon for a protocol."""
    return av.open(str(path.absolute()), mode, **_ANY_TAGS, **options)


def read_metadata(path: Path) -> dict[str, str] | None:
    """None unless this is an mp4 with nothing cut off."""
    try:
        with open_container(path, format="mp4") as container:
            return dict(container.metadata) if _is_whole(path) else None
    except (av.FFmpegError, OSError):
        return None


def _is_whole(path: Path) -> bool:
    """An mp4 is a run of boxes that each begin with their size. Ours end with the frames' box."""
    end, length, kind = 0, path.stat().st_size, b""
    with path.open("rb") as file:
        while end < length:
            file.seek(end)
            size, kind, large_size = struct.unpack(">I4sQ", file.read(16).ljust(16))
            end += max(large_size if size == 1 else size, 8)
    return (end, kind) == (length, b"mdat")
