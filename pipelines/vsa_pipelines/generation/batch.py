"""Making a plan's videos: this group's share of those that are missing."""

import argparse
import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

from vsa_backend.models import settings_of
from vsa_backend.models._internal import configure_progress_bar
from vsa_pipelines.console import UserError, say
from vsa_pipelines.generation import text_ahead
from vsa_pipelines.generation.job import Job
from vsa_pipelines.generation.outputs import OutputFolder
from vsa_pipelines.generation.planning import Plan, Task
from vsa_pipelines.generation.progress import Progress
from vsa_pipelines.generation.ranks import Ranks, World
from vsa_pipelines.generation.records import Index, video_metadata
from vsa_pipelines.generation.resuming import Survey, survey
from vsa_pipelines.generation.summary import describe_attention, describe_peak_memory, measured_error
from vsa_pipelines.generation.writer import Made, Writer
from vsa_pipelines.machine import release_memory

_NAMES_SHOWN = 10

Share = Sequence[tuple[int, str]]  # positions in the plan, each with the name of its file


def make_videos(args: argparse.Namespace, plan: Plan, folder: OutputFolder, ranks: Ranks) -> None:
    """Raises at the end, on the first rank, if any video is not there."""
    index = Index(folder.path) if args.prompt_file or args.resume or len(plan.tasks) > 1 else None
    device = next(iter(plan.loads.values())).placement.device
    with _exiting_on_sigterm(), ranks.connected(device) as world:
        # One rank looks at the folder, before any writes there.
        found, names = _look(plan, folder, index, args.resume) if ranks.rank == 0 else (Survey(plan), [])
        missing = world.from_first_rank(list(zip(found.missing, names, strict=True)))
        with closing(Writer(folder, index)) as writer:
            _Batch(args, plan, world, writer, missing).run(found)
        failed = world.add("failed")
        world.leave()
    if ranks.rank > 0:
        return
    if index is not None and not args.resume:  # a video that was replaced has two lines
        index.mend({})
    if failed or found.refused:
        counts = {"failed": failed, "had another file in their place": found.refused}
        told = " and ".join(f"{count:,} {fate}" for fate, count in counts.items() if count)
        raise UserError(f"of {len(plan.tasks):,} videos, {told}. See above. --resume makes what is missing.")


def _look(plan: Plan, folder: OutputFolder, index: Index | None, resume: bool) -> tuple[Survey, list[str]]:
    """What is there, and a name for each video that is missing."""
    found = survey(plan, folder) if resume else Survey(plan, list(range(len(plan.tasks))))
    names = folder.names(plan.tasks[position].take for position in found.missing)
    if index is not None:
        index.mend(found.finished)
    if resume:
        say(f"Found {len(found.finished):,} of {len(plan.tasks):,} videos, and will make {len(names):,}.")
    elif taken := [str(path) for name in names if (path := folder.path / name).exists()]:
        more = f" and {len(taken) - _NAMES_SHOWN:,} more" if len(taken) > _NAMES_SHOWN else ""
        say(f"Will replace {', '.join(taken[:_NAMES_SHOWN])}{more}")
    return found, names


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """By an exception, so that the video that is being written is finished."""

    def stop(number: int, _: object) -> NoReturn:
        raise SystemExit(128 + number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other can be signalled
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield


class _Batch:
    def __init__(
        self, args: argparse.Namespace, plan: Plan, world: World, writer: Writer, missing: Share
    ) -> None:
        self._args, self._plan, self._world, self._writer = args, plan, world, writer
        self._ranks, self._missing = world.ranks, missing
        self._progress = Progress(
            world, len(missing), sum(plan.tasks[position].work for position, _ in missing)
        )
        self._latest: Job | None = None

    def run(self, found: Survey) -> None:
        shares: dict[Hashable, list[tuple[int, str]]] = {load: [] for load in self._plan.loads}
        for position, name in self._missing[self._ranks.group :: self._ranks.groups]:
            shares[self._plan.tasks[position].load].append((position, name))
        with closing(self._progress):
            for load, share in shares.items():
                if share or load in found.doubtful:
                    if self._latest is not None:  # the pipeline before
                        release_memory()
                    self._load_and_make(load, share, found)
            self._writer.close()
            self._world.wait_for_all(self._progress.show)
            self._progress.show()

    def _load_and_make(self, load: Hashable, share: Share, found: Survey) -> None:
        job = self._plan.loads[load]
        if self._args.compile == "auto" and self._ranks.per_video == 1:  # Ulysses breaks the blocks' graphs
            job = job.compiled_if_faster(len(share))
        self._latest = self._plan.loads[load] = job
        tasks = [self._plan.tasks[position] for position, _ in share]
        if self._ranks.rank == 0:
            (self._plan.job(tasks[0]) if tasks else job).announce()
        pipe = job.load(dense_if_faster=True)
        found.settle(load, settings_of(pipe))
        if len(self._missing) > 1:
            configure_progress_bar(pipe, disable=True)
        self._world.split(pipe, uneven=any(task.tokens % self._ranks.per_video for task in tasks))
        for (position, name), task, text in zip(share, tasks, self._texts(pipe, job, tasks), strict=True):
            if self._args.prompt_file and self._ranks.writes:
                say(f"Prompt {position + 1} of {len(self._plan.tasks)}: {task.take.row.prompt}")
            with self._progress.making(pipe, task.work, self._plan.job(task).passes), text:
                succeeded = self._attempt(pipe, task, name)
            if not succeeded:
                getattr(pipe, "maybe_free_model_hooks", lambda: None)()  # a modular pipeline has none
                release_memory()
            self._world.end_video(failed=not succeeded)

    def _texts(self, pipe: Any, job: Job, tasks: Sequence[Task]) -> Iterator[AbstractContextManager[None]]:
        """For each task, a context to make its video in."""
        if job.placement.offload != "model" or len(tasks) < 2 or not hasattr(pipe, "encode_prompt"):
            yield from (nullcontext() for _ in tasks)
            return
        runs = (partial(self._denoise, pipe, task) for task in tasks)
        while batch := deque(text_ahead.encode_ahead(pipe, runs)):
            while batch:
                yield text_ahead.using(pipe, batch.popleft())

    def _job(self, pipe: Any, task: Task) -> Job:
        """With its image or video read, and `pipe` set to its size, steps and guidance."""
        assert self._latest is not None
        self._latest = self._plan.job(task).following(self._latest, pipe)
        return self._latest

    def _denoise(self, pipe: Any, task: Task) -> None:
        self._job(pipe, task).run(pipe, task.take.row.prompt, "latent")

    def _attempt(self, pipe: Any, task: Task, name: str) -> bool:
        try:
            if self._ranks.writes:
                self._make(pipe, task, name)
            else:
                with measured_error(pipe):
                    self._denoise(pipe, task)
        except Exception as error:
            if len(self._plan.tasks) == 1:
                raise
            self._failed(task, name, error)
            return False
        return True

    def _make(self, pipe: Any, task: Task, name: str) -> None:
        start, prompt = time.perf_counter(), task.take.row.prompt
        job = self._job(pipe, task)
        with measured_error(pipe) as notes:
            frames, sounds = job.video(pipe, prompt)
        made = Made(
            frames=frames,
            sounds=sounds,
            fps=job.model.fps,
            metadata=video_metadata(job, [settings_of(pipe)], prompt),
            seconds=time.perf_counter() - start,
            attention=describe_attention(job, pipe),
            memory=describe_peak_memory(job.placement.device),
            notes=notes,
        )
        written = self._writer.submit(task.take, name, made)
        if len(self._plan.tasks) == 1:
            written.result()
        written.add_done_callback(partial(self._check_written, task, name))

    def _check_written(self, task: Task, name: str, written: Future[None]) -> None:
        if (error := written.exception()) is not None:
            self._failed(task, name, error)

    def _failed(self, task: Task, name: str, error: BaseException) -> None:
        if os.environ.get("VSA_TRACEBACK"):
            traceback.print_exception(error)
        cause = error if isinstance(error, UserError | OSError) else f"{type(error).__name__}: {error}"
        say(f"error: {task.take.row.place or f'seed {task.take.seed}'}: {name} was not made: {cause}")
        self._world.add("failed", int(self._ranks.writes))
