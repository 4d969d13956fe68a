"""Checking every row against the model before it loads, and giving each video its job."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from vsa_pipelines.console import UserError
from vsa_pipelines.generation.outputs import Take
from vsa_pipelines.generation.prompts import Faults
from vsa_pipelines.generation.ranks import Ranks
from vsa_pipelines.model.conditions import image_size
from vsa_pipelines.model.resolve import Draft, Job, find_model, for_row, on_this_machine
from vsa_pipelines.presets import Preset
from vsa_pipelines.request import Request, Video


@dataclass(frozen=True)
class Task:
    take: Take
    video: Video
    tokens: int
    pipeline: str  # its class. Tasks with the same one share a loaded pipeline

    @property
    def work(self) -> int:
        return self.tokens * (self.video.steps or 1)


@dataclass(frozen=True)
class Plan:
    tasks: Sequence[Task]
    loads: dict[str, Job]  # by pipeline class. Each is for its largest video, and has no row's options

    def job(self, task: Task) -> Job:
        job = self.loads[task.pipeline]
        image = task.take.row.request.inputs.image or job.options.inputs.image
        inputs = replace(job.options.inputs, seed=task.take.seed, image=image)
        return replace(job, options=replace(job.options, inputs=inputs), video=task.video)


def plan(options: Request, preset: Preset, takes: Sequence[Take], ranks: Ranks, faults: Faults) -> Plan:
    """Raises all the `faults`, with those found here."""
    options, inputs = options.with_values(device=ranks.device(options.machine.device)), options.inputs
    size_of = cache(image_size)
    has_image, has_video = inputs.image is not None and bool(size_of(inputs.image)), inputs.video is not None
    # By whether the video starts from an image, which may take another pipeline class.
    drafts = {has_image: find_model(options, preset, from_image=has_image, from_video=has_video)}

    @cache
    def drafted(video: Video, picture: tuple[int, int] | None) -> Draft:
        if picture is not None and has_video:
            raise UserError("give an image or --video, not both.")
        if picture is not None and True not in drafts:
            model = drafts[False].model.starting_from(image=True, video=False)
            model.check_release(from_image=True)
            drafts[True] = replace(drafts[False], model=model)
        draft = for_row(drafts[picture is not None], Request(video=video), picture)
        ranks.check(draft.model, draft.tokens, options.machine.device)
        return draft

    # If no row sets anything but its seed, a fault is the command line's.
    by_line = any(take.row.request.inputs.image or take.row.request.video.stated() for take in takes)
    tasks, largest = [], dict[str, Draft]()
    for take in takes:
        with faults.at(take.row.place if by_line else ""):
            image = take.row.request.inputs.image or inputs.image
            draft = drafted(take.row.request.video, image and size_of(image))
            tasks.append(task := Task(take, draft.video, draft.tokens, draft.model.pipeline))
            if task.tokens > largest.setdefault(task.pipeline, draft).tokens:
                largest[task.pipeline] = draft
    faults.raise_any()
    loads = {name: on_this_machine(replace(draft, options=options)) for name, draft in largest.items()}
    for job in loads.values():
        _ = job.conditions  # a bad --image or --video is refused now. A row's own image fails that row alone
    return Plan(tasks, loads)
