"""Encoding and writing a video while it is decoded, and while the next is denoised."""

import errno
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vsa_pipelines.console import report, say
from vsa_pipelines.generation.outputs import OutputFolder, Take
from vsa_pipelines.generation.records import Index, Record, as_metadata
from vsa_pipelines.video import ArrivingFrames, FramesStopped, Sound, write_video

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class Target(NamedTuple):
    position: int  # in the plan
    name: str  # under the output folder
    replaces: bool  # whether a file had that name when the run began


@dataclass
class Made:
    """A video in the making. Its maker fills in the rest before it ends the frames."""

    frames: ArrivingFrames
    fps: float
    record: Record
    sounds: Sequence[Sound] = ()  # known before the writing starts
    started: float = field(default_factory=time.perf_counter)
    seconds: float = 0  # from the prompt to the frames
    attention: str = ""  # in words
    memory: str = ""
    notes: Sequence[str] = ()  # lines to follow the one that names the file


class Writer:
    """A thread is enough, since PyAV releases the GIL while it converts and encodes a frame.

    That thread prints nothing. A signal can leave the main thread holding tqdm's lock, and each would then wait
    for the other.
    """

    def __init__(self, folder: OutputFolder, index: Index | None) -> None:
        self._folder, self._index = folder, index
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._pending: tuple[Future[tuple[str, OSError | None]], Callable[[Exception], None]] | None = None
        self.is_stuck = False  # the disk is full, or the index cannot be written

    def submit(self, take: Take, target: Target, made: Made, failed: Callable[[Exception], None]) -> None:
        """Waits for the video before, so that frames do not pile up behind a slow disk."""
        self.collect(wait=True)
        self._pending = self._thread.submit(self._write, take, target, made), failed

    def collect(self, wait: bool = False) -> None:
        """Tell how the latest video's writing ended, if it has."""
        if self._pending is None or not (wait or self._pending[0].done()):
            return
        written, failed = self._pending
        error = written.exception()
        self._pending = None
        if isinstance(error, FramesStopped):
            return
        if isinstance(error, Exception):
            self.is_stuck |= isinstance(error, OSError) and error.errno in _NO_ROOM
            failed(error)
            return
        message, index_error = written.result()
        report(message)
        if index_error is not None:
            self.is_stuck = True
            say(f"error: that video is missing from the index: {index_error}")

    def close(self) -> None:
        """Finishes the video that is being written."""
        self._thread.shutdown()
        self.collect()

    def _write(self, take: Take, target: Target, made: Made) -> tuple[str, OSError | None]:
        name = target.name
        with nullcontext(self._folder.path / name) if take.name else self._folder.claimed(name) as path:
            replace = target.replaces or take.name is None  # our own claim
            write_video(made.frames, path, made.fps, made.sounds, as_metadata(made.record), replace)
        seconds = time.perf_counter() - made.started - made.seconds  # after the last frame
        wrote = f"Wrote {path}: {made.attention}, {made.seconds + seconds:.1f} s, {made.memory}"
        return "\n".join([wrote, *made.notes]), self._add_to_index(path, made, seconds)

    def _add_to_index(self, path: Path, made: Made, seconds: float) -> OSError | None:
        try:
            if self._index is not None:
                self._index.add(path, made.record, made.seconds, seconds)
        except OSError as error:
            return error
        return None
