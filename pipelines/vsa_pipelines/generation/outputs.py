"""The videos that a run is to make, and the file that each one goes to."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PureWindowsPath

from vsa_pipelines.console import UserError
from vsa_pipelines.data.clips import VIDEO_SUFFIXES, folded
from vsa_pipelines.files import check_writable, claiming, ignores_case
from vsa_pipelines.generation.prompts import MOST_VIDEOS, Faults, Row
from vsa_pipelines.request import SEEDS

_LONGEST_NAME = 255  # bytes, on the usual file systems
_NUMBERED = re.compile(r"video-\d{3,}\.mp4")


@dataclass(frozen=True)
class Take:
    """One video of a row."""

    row: Row
    seed: int
    name: str | None  # under the output folder. None is the next free video-NNN.mp4
    is_derived: bool = False  # from the name that the user gave, by adding a number


class OutputFolder:
    """The folder that `--output` names, or the one that holds the file that it names."""

    def __init__(self, output: str | None) -> None:
        path = Path(output or ".").expanduser()
        is_folder = output is None or output.endswith(("/", os.sep)) or path.is_dir()
        if not is_folder and path.suffix.lower() != ".mp4":
            raise UserError(
                f"videos are written as mp4: name a file such as out.mp4, or a folder such as {path}/"
            )
        self.path = path if is_folder else path.parent
        self._file = None if is_folder else path.name
        check_writable(self.path)
        self._ignores_case = ignores_case(self.path)
        self._named: dict[str, str] = {}  # each row's place, by its file's name as the file system sees it
        self._check_subfolder = cache(self._check_subfolder_once)

    def takes(self, rows: Sequence[Row], seed: int, per_row: int, faults: Faults) -> list[Take]:
        """A row's videos have seeds that count up, and names that end in -0, -1 and so on if there are several."""
        if not 1 <= per_row <= MOST_VIDEOS // len(rows):
            raise UserError(
                f"a run makes from 1 to {MOST_VIDEOS:,} videos, and this would make {per_row * len(rows):,}. "
                "Change --num-videos, or split the prompt file."
            )
        takes = []
        for number, row in enumerate(rows, 1):
            with faults.at(row.place):
                first = seed if row.request.inputs.seed is None else row.request.inputs.seed
                if first < SEEDS < first + per_row:
                    raise UserError(f"{per_row} seeds from {first} go past 2**64 - 1.")
                is_derived = per_row > 1 or (len(rows) > 1 and not row.output)
                name = self._file if len(rows) == 1 else _with_ending(self._file, f"-{number:03}")
                name = _own_name(row.output) if row.output else name
                for index in range(per_row):
                    numbered = name if per_row == 1 else _with_ending(name, f"-{index}")
                    take = Take(row, first + index, numbered, is_derived)
                    self._reserve(take)
                    takes.append(take)
        return takes

    def _reserve(self, take: Take) -> None:
        if (name := take.name) is None:
            return
        if max(len(os.fsencode(part)) for part in name.split("/")) > _LONGEST_NAME:
            raise UserError(f"the output's name is over {_LONGEST_NAME} bytes. Shorten it.")
        if (seen := folded(name) if self._ignores_case else name) in self._named:
            raise UserError(f"{name} is also the output of {self._named[seen]}. Rename one.")
        self._named[seen] = take.row.place
        self._check_subfolder(name.rpartition("/")[0])
        if os.path.lexists(path := self.path / name):
            if take.row.output:
                self._check_inside(path)
            if path.exists() and not path.is_file():
                raise UserError(f"{path} exists and is not a file. Choose another output.")

    def _check_subfolder_once(self, name: str) -> None:
        self._check_inside(self.path / name)
        check_writable(self.path / name)

    def _check_inside(self, path: Path) -> None:
        if not Path(os.path.realpath(path)).is_relative_to(self.path.resolve()):
            raise UserError(f"{path} is a link that leads out of the output folder. Choose another output.")

    def numbered_files(self) -> list[Path]:
        """The video-NNN.mp4 that are there, other than those that a row names."""
        paths = sorted(self.path.glob("video-*.mp4"))
        return [path for path in paths if _NUMBERED.fullmatch(path.name) and path.name not in self._named]

    def names(self, takes: Iterable[Take]) -> list[str]:
        free = self._free_names()
        return [take.name or next(free) for take in takes]

    @contextmanager
    def claimed(self, planned: str) -> Iterator[Path]:
        """That name or the next free one, held by an empty file: another run may be writing here too."""
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            for name in itertools.chain([planned], self._free_names()):
                with suppress(FileExistsError):
                    stack.enter_context(claiming(path := self.path / name))
                    break
            yield path

    def _free_names(self) -> Iterator[str]:
        names = (f"video-{number:03}.mp4" for number in itertools.count(1))
        return (name for name in names if name not in self._named and not os.path.lexists(self.path / name))


def _with_ending(name: str | None, ending: str) -> str | None:
    return name and name[: -len(".mp4")] + ending + name[-len(".mp4") :]


def _own_name(written: str) -> str:
    """A row's output, with either kind of slash."""
    path = PureWindowsPath(written)
    if path.anchor or ".." in path.parts:
        raise UserError(
            f"the output {written} leads out of the output folder. Give a name such as cats/one.mp4."
        )
    if not path.parts or written.endswith(("/", "\\")) or re.search(r"[\x00-\x1f\ud800-\udfff]", written):
        raise UserError(f"the output {written!r} is not a file's name. Give one such as cats/one.mp4.")
    if (suffix := path.suffix.lower()) != ".mp4" and suffix in VIDEO_SUFFIXES:
        raise UserError(f"the output is {written}, and videos are written as mp4.")
    return path.as_posix() + ".mp4" * (suffix != ".mp4")
