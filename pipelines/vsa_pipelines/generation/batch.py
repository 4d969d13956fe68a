"""Making a plan's videos: this group's share of those that are missing."""

import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from diffusers import AutoencoderKLWan

from vsa_backend.models._internal import configure_progress_bar, describe_call
from vsa_pipelines.console import UserError, say
from vsa_pipelines.files import check_not_inputs
from vsa_pipelines.generation import running
from vsa_pipelines.generation.inputs import Fingerprints, files_read
from vsa_pipelines.generation.outputs import OutputFolder
from vsa_pipelines.generation.planning import Plan, Task
from vsa_pipelines.generation.progress import Progress
from vsa_pipelines.generation.ranks import Ranks, World
from vsa_pipelines.generation.records import Index, read_record, record_of
from vsa_pipelines.generation.resuming import Survey, survey
from vsa_pipelines.generation.summary import describe_peak_memory, measured_error
from vsa_pipelines.generation.writer import Made, Target, Writer
from vsa_pipelines.machine import release_memory
from vsa_pipelines.speedups.host_frames import streaming
from vsa_pipelines.video import ArrivingFrames

_NAMES_SHOWN = 10


def make_videos(
    plan: Plan, folder: OutputFolder, ranks: Ranks, prompt_file: Path | None, resume: bool
) -> None:
    """Raises at the end, on the first rank, if any video is not there."""
    index = _index_for(folder, is_batch=bool(prompt_file or resume or len(plan.tasks) > 1))
    _check_outputs(plan, folder, index, prompt_file)
    device = next(iter(plan.loads.values())).device
    found, targets = Survey(plan, Fingerprints(), list(range(len(plan.tasks)))), []
    with _exiting_on_signals(), ranks.connected(device) as world:
        if ranks.rank == 0:  # one rank looks at the folder, before any writes there
            found = survey(plan, found.inputs, folder) if resume else found
            targets = _targets(found, folder, index, resume)
        targets = [Target(*target) for target in world.from_first_rank(targets)]
        with closing(Writer(folder, index)) as writer:
            _Batch(found, folder, world, writer, targets).run()
        failed, started, stuck = world.add("failed"), world.add("videos"), world.add("stuck")
        world.leave()
    if ranks.rank > 0:
        return
    if index is not None and not stuck:  # a video that was replaced has two lines
        index.mend(found.finished)
    if failed or found.refused or stuck:
        counts = {
            "failed": failed,
            "had another file in their place": found.refused,
            "were not started": len(targets) - started,
            "were made": started - failed,
        }
        told = ", ".join(f"{count:,} {fate}" for fate, count in counts.items() if count)
        raise UserError(f"of {len(plan.tasks):,} videos, {told}. See above. --resume makes what is missing.")


def _index_for(folder: OutputFolder, is_batch: bool) -> Index | None:
    """A single video starts no index, and keeps up one that is there."""
    index = Index(folder.path)
    return index if is_batch or index.is_ours() else None


def _check_outputs(plan: Plan, folder: OutputFolder, index: Index | None, prompt_file: Path | None) -> None:
    outputs = [folder.path / task.take.name for task in plan.tasks if task.take.name]
    inputs = {file for job in plan.loads.values() for file in files_read(job)}
    inputs.update(filter(None, [prompt_file, *(task.take.row.request.inputs.image for task in plan.tasks)]))
    check_not_inputs(outputs if index is None else [*outputs, index.path], inputs)


def _targets(found: Survey, folder: OutputFolder, index: Index | None, resume: bool) -> list[Target]:
    """A file for each video that is missing."""
    names = folder.names(found.plan.tasks[position].take for position in found.missing)
    targets = [
        Target(position, name, replaces=not resume and (folder.path / name).exists())
        for position, name in zip(found.missing, names, strict=True)
    ]
    for target in targets:
        if target.replaces and found.plan.tasks[target.position].take.is_derived:
            _check_is_ours(folder.path / target.name)
    if index is not None:
        index.mend(found.finished)
    if resume:
        found.announce()
    if taken := [str(folder.path / target.name) for target in targets if target.replaces]:
        more = f" and {len(taken) - _NAMES_SHOWN:,} more" if len(taken) > _NAMES_SHOWN else ""
        say(f"Will replace {', '.join(taken[:_NAMES_SHOWN])}{more}")
    return targets


def _check_is_ours(path: Path) -> None:
    try:
        read_record(path)
    except UserError as error:
        raise UserError(
            f"{path} {error}, and would be replaced. Move it, or choose another output."
        ) from error


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """By an exception, so that the video that is being written is finished."""

    def stop(number: int, _: object) -> NoReturn:
        raise SystemExit(128 + number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other can be signalled
            for number in signal.SIGTERM, getattr(signal, "SIGHUP", None):  # Windows has no SIGHUP
                if number is not None and signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores it
                    stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


class _Batch:
    def __init__(
        self,
        found: Survey,
        folder: OutputFolder,
        world: World,
        writer: Writer,
        missing: Sequence[Target],
    ) -> None:
        self._found, self._plan, self._folder = found, found.plan, folder
        self._world, self._ranks, self._writer, self._missing = world, world.ranks, writer, missing
        work = sum(self._plan.tasks[target.position].work for target in missing)
        self._progress = Progress(world, len(missing), work)

    def run(self) -> None:
        shares: dict[str, list[Target]] = {load: [] for load in self._plan.loads}
        for target in self._missing[self._ranks.group :: self._ranks.groups]:
            shares[self._plan.tasks[target.position].pipeline].append(target)
        with closing(self._progress):
            for load, share in shares.items():
                if share or load in self._found.doubtful:
                    if not self._load_and_make(load, share):
                        break
                    if len(shares) > 1:
                        release_memory()
            self._writer.close()
            self._world.add("stuck", int(self._writer.is_stuck))
            self._world.wait_for_all(self._progress.show)
            self._progress.show()

    def _load_and_make(self, load: str, share: Sequence[Target]) -> bool:
        """Returns whether this group can go on."""
        job = self._plan.loads[load].fused_if_faster()
        if self._ranks.per_video == 1:  # Ulysses breaks the blocks' graphs
            job = job.compiled_if_faster(len(share))
        self._plan.loads[load] = job
        tasks = [self._plan.tasks[target.position] for target in share]
        first = self._plan.job(tasks[0]) if tasks else job
        if self._ranks.rank == 0:
            running.announce(first)
        if self._ranks.writes:  # now, since a training run may replace a LoRA while the videos are made
            self._found.inputs.described(job)
        pipe = running.load_aloud(first, dense_if_faster=True)
        self._found.settle(load, pipe)
        if not share:
            return True
        if len(self._missing) > 1:
            configure_progress_bar(pipe, disable=True)
        self._world.split(pipe, uneven=any(task.tokens % self._ranks.per_video for task in tasks))
        for target, task in zip(share, tasks, strict=True):
            if task.take.row.place and self._ranks.writes:
                say(f"Prompt {target.position + 1} of {len(self._plan.tasks)}: {task.take.row.prompt}")
            with self._progress.making(pipe, task.work, self._plan.job(task).passes, self._writer.collect):
                succeeded = self._attempt(pipe, task, target)
            if not succeeded:
                getattr(pipe, "maybe_free_model_hooks", lambda: None)()  # a modular pipeline has none
                release_memory()
            self._writer.collect(unfinished=0 if target is share[-1] else 1)
            if self._world.end_video(failed=not succeeded, stop=self._writer.is_stuck):
                return False
        return True

    def _attempt(self, pipe: Any, task: Task, target: Target) -> bool:
        try:
            if self._ranks.writes:
                self._make(pipe, task, target)
            else:
                with measured_error(pipe):
                    running.run(self._plan.job(task), pipe, task.take.row.prompt, "latent")
        except Exception as error:
            self._failed(task, target.name, error)
            return False
        return True

    def _make(self, pipe: Any, task: Task, target: Target) -> None:
        has_appeared = task.take.name and not target.replaces and (self._folder.path / target.name).exists()
        if has_appeared and self._ranks.per_video == 1:  # the other ranks of a group would wait for this one
            raise UserError(f"{self._folder.path / target.name} appeared meanwhile, and is left as it is.")
        job, prompt = self._plan.job(task), task.take.row.prompt
        record = record_of(job, [running.attention_of(job, pipe)], prompt, self._found.inputs.described(job))
        made = Made(ArrivingFrames(), job.video.rate, record)

        @contextmanager
        def writing() -> Iterator[None]:
            self._writer.submit(task.take, target, made, partial(self._failed, task, target.name))
            yield
            made.seconds = time.perf_counter() - made.started
            made.attention, made.memory = describe_call(pipe), describe_peak_memory(job.device)
            made.frames.finish()

        try:
            with closing(made.frames), measured_error(pipe) as made.notes:
                if isinstance(pipe.vae, AutoencoderKLWan):
                    with streaming(pipe.vae, made.frames.put, around=writing):
                        running.run(job, pipe, prompt, "pt")
                else:
                    frames, made.sounds = running.make_video(job, pipe, prompt)
                    with writing():
                        made.frames.put(frames)
        except Exception as error:
            if not made.frames.is_whole:
                raise
            warnings.warn(
                f"{target.name} is whole, but the pipeline failed after decoding it: {error}", stacklevel=1
            )

    def _failed(self, task: Task, name: str, error: Exception) -> None:
        if len(self._plan.tasks) == 1:
            raise error
        if os.environ.get("VSA_TRACEBACK"):
            traceback.print_exception(error)
        cause = error if isinstance(error, UserError | OSError) else f"{type(error).__name__}: {error}"
        say(f"error: {task.take.row.place or f'seed {task.take.seed}'}: {name} was not made: {cause}")
        self._world.add("failed", int(self._ranks.writes))
