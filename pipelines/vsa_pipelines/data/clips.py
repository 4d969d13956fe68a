"""A clip with its captions, and how the files that name one are found."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache
from pathlib import Path

VIDEO_SUFFIXES = (".mp4", ".mov", ".webm", ".mkv", ".gif", ".avi", ".m4v")

# Colour codes, control characters other than spacing, lone surrogates and stray byte order marks.
_NOT_TEXT = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\ud800-\udfff\ufeff]")
_NO_BREAK_SPACE = re.compile(r"[\xa0\u2007\u202f]")


@dataclass(frozen=True)
class Clip:
    video: Path | None  # None for a bare prompt, whose video the model makes itself
    captions: tuple[str, ...]  # several are alternatives: training draws one each time


@dataclass(frozen=True)
class Row:
    """One entry of a data set, as written."""

    place: str  # the file and line, for messages
    video: str
    captions: tuple[str, ...]


def clean_captions(*texts: str) -> tuple[str, ...]:
    """The texts that are not blank, without what pasting and saving add unseen.

    Line breaks and spacing inside a text stay, since some text encoders read them.
    """
    visible = (_NO_BREAK_SPACE.sub(" ", _NOT_TEXT.sub("", text)).strip() for text in texts)
    return tuple(unicodedata.normalize("NFC", text) for text in visible if text)


def on_one_line(text: str) -> str:
    """A cleaned text as earlier releases stored it, in a checkpoint's recipe and in a video's record."""
    return " ".join(text.split())


def names_a_video(value: object) -> bool:
    return isinstance(value, str) and value.lower().endswith(VIDEO_SUFFIXES)


def folded(name: str) -> str:
    """What stays the same of a file name when it moves between Windows, macOS and Linux."""
    return unicodedata.normalize("NFC", name).casefold()


class FileFinder:
    """Finds files as Windows and macOS would, listing each folder once."""

    def __init__(self) -> None:
        self._listing = cache(_list_folder)

    def find(self, folder: Path, name: str) -> Path | None:
        """The file `name` under `folder`, with either kind of slash and in any letter case."""
        path = folder
        for part in Path(name.replace("\\", "/")).parts:
            matches = self._listing(path).get(folded(part), [])
            path = matches[0] if len(matches) == 1 else path / part
        try:
            return path if path.is_file() else None
        except OSError:  # too long to be a name
            return None


def _list_folder(folder: Path) -> dict[str, list[Path]]:
    listing: dict[str, list[Path]] = {}
    try:
        for path in folder.iterdir():
            listing.setdefault(folded(path.name), []).append(path)
    except (OSError, ValueError):
        return {}
    return listing
