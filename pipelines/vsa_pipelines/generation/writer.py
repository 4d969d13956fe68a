"""Encoding and writing one video while the next is denoised."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

from tqdm import tqdm

from vsa_pipelines.console import report
from vsa_pipelines.generation.outputs import OutputFolder, Take
from vsa_pipelines.generation.records import Index
from vsa_pipelines.video import Frames, Sound, write_video


@dataclass(frozen=True)
class Made:
    frames: Frames
    sounds: Sequence[Sound]
    fps: float
    metadata: dict[str, str]
    seconds: float  # from the prompt to the frames
    attention: str  # in words
    memory: str
    notes: Sequence[str]  # lines to follow the one that names the file


class Writer:
    """A thread is enough, since PyAV releases the GIL while it converts and encodes a frame."""

    def __init__(self, folder: OutputFolder, index: Index | None) -> None:
        self._folder, self._index = folder, index
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._latest: Future[None] | None = None

    def submit(self, take: Take, name: str, made: Made) -> Future[None]:
        """Waits for the video before, so that frames do not pile up behind a slow disk."""
        if self._latest is not None:
            self._latest.exception()
        self._latest = self._thread.submit(self._write, take, name, made)
        return self._latest

    def close(self) -> None:
        """Finishes the video that is being written."""
        self._thread.shutdown()

    def _write(self, take: Take, name: str, made: Made) -> None:
        start = time.perf_counter()
        with nullcontext(self._folder.path / name) if take.name else self._folder.claimed(name) as path:
            write_video(made.frames, path, made.fps, made.sounds, made.metadata)
        seconds = time.perf_counter() - start
        if self._index is not None:
            self._index.add(path, json.loads(made.metadata["comment"]), made.seconds, seconds)
        with tqdm.external_write_mode():
            wrote = f"Wrote {path}: {made.attention}, {made.seconds + seconds:.1f} s, {made.memory}"
            report("\n".join([wrote, *made.notes]))
