"""Encoding and writing a video while it is decoded, and while the next is denoised."""

import errno
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vsa_pipelines.console import report, say
from vsa_pipelines.files import NameTaken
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
    """A video in the making. Its maker fills in the rest before it finishes the frames."""

    frames: ArrivingFrames
    fps: float
    record: Record
    sounds: Sequence[Sound] = ()  # known before the writing starts
    started: float = field(default_factory=time.perf_counter)
    seconds: float = 0  # from the prompt to the frames
    attention: str = ""  # in words
    memory: str = ""
    notes: Sequence[str] = ()  # lines to follow the one that names the file


class _Written(NamedTuple):
    path: Path
    seconds: float  # from the last frame to the file
    index_error: OSError | None


class Writer:
    """A thread is enough, since PyAV releases the GIL while it converts and encodes a frame.

    That thread prints nothing. A signal can leave the main thread holding tqdm's lock, and each would then wait
    for the other.
    """

    def __init__(self, folder: OutputFolder, index: Index | None) -> None:
        self._folder, self._index = folder, index
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._pending: deque[tuple[Future[_Written], Made, Callable[[Exception], None]]] = deque()
        self.is_stuck = False  # the disk is full, or the index cannot be written

    def submit(self, take: Take, target: Target, made: Made, failed: Callable[[Exception], None]) -> None:
        """It is begun once the video before is written. A failure of its maker is not passed to `failed`."""
        self._pending.append((self._thread.submit(self._write, take, target, made), made, failed))

    def collect(self, unfinished: int = 1) -> None:
        """Tell how each writing ended. Waits for all but the `unfinished`, so that frames do not pile up."""
        while self._pending and (len(self._pending) > unfinished or self._pending[0][0].done()):
            error = self._pending[0][0].exception()
            written, made, failed = self._pending.popleft()
            if error is None:
                self._report(made, written.result())
            elif isinstance(error, Exception) and not isinstance(error, FramesStopped):
                self.is_stuck |= isinstance(error, OSError) and error.errno in _NO_ROOM
                failed(error)

    def _report(self, made: Made, written: _Written) -> None:
        wrote = (
            f"Wrote {written.path}: {made.attention}, {made.seconds + written.seconds:.1f} s, {made.memory}"
        )
        report("\n".join([wrote, *made.notes]))
        if written.index_error is not None:
            self.is_stuck = True
            say(f"error: that video is missing from the index: {written.index_error}")

    def close(self) -> None:
        """Finishes the videos that have all their frames."""
        for _, made, _ in self._pending:
            made.frames.close()
        self._thread.shutdown()
        self.collect()

    def _write(self, take: Take, target: Target, made: Made) -> _Written:
        path = self._folder.path / target.name
        try:
            write_video(made.frames, path, made.fps, made.sounds, as_metadata(made.record), target.replaces)
        except NameTaken as taken:
            if take.name:
                raise
            with self._folder.claimed(target.name) as path:
                taken.kept.replace(path)
        finally:
            deque(
                made.frames, maxlen=0
            )  # if their maker fails too, this raises, and the video fails only once
        seconds = time.perf_counter() - made.started - made.seconds
        return _Written(path, seconds, self._add_to_index(path, made, seconds))

    def _add_to_index(self, path: Path, made: Made, seconds: float) -> OSError | None:
        try:
            if self._index is not None:
                self._index.add(path, made.record, made.seconds, seconds)
        except OSError as error:
            return error
        return None
