"""Checking every row against the model before it loads, and giving each video its job."""

import argparse
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from vsa_pipelines.console import UserError
from vsa_pipelines.generation.conditions import image_size
from vsa_pipelines.generation.job import Job, fit_model, loading_key, open_model, plan_job
from vsa_pipelines.generation.options import wanted_settings
from vsa_pipelines.generation.outputs import Take
from vsa_pipelines.generation.prompts import Faults
from vsa_pipelines.generation.ranks import Ranks
from vsa_pipelines.model.choosing import Model, with_settings
from vsa_pipelines.model.defaults import Defaults


@dataclass(frozen=True)
class Task:
    take: Take
    model: Model  # with the row's settings
    image: Path | None
    load: Hashable  # tasks with the same one share a loaded pipeline
    tokens: int

    @property
    def work(self) -> int:
        return self.tokens * self.model.steps


@dataclass(frozen=True)
class Plan:
    tasks: Sequence[Task]
    loads: dict[Hashable, Job]  # of the largest video of each load, for which the weights are placed

    def job(self, task: Task) -> Job:
        """Its conditions are still those of the load's job: `Job.following` reads its own."""
        job = self.loads[task.load]
        model = replace(job.model, settings=task.model.settings)
        return replace(job, model=model, seed=task.take.seed, options=job.options | {"image": task.image})


def plan(args: argparse.Namespace, takes: Sequence[Take], ranks: Ranks, faults: Faults) -> Plan:
    """Raises all the `faults`, with those found here."""
    wanted, device = wanted_settings(args), ranks.device(args.device)
    size_of = cache(image_size)
    from_image = args.image is not None and bool(size_of(args.image))
    models: dict[bool, Model | UserError] = {from_image: open_model(args, from_image)}

    def model_for(from_image: bool) -> Model:
        if from_image not in models:
            try:
                models[from_image] = open_model(args, from_image)
            except UserError as error:
                models[from_image] = error
        if isinstance(model := models[from_image], UserError):
            raise UserError(*model.args)
        return model

    @cache
    def fitted(settings: Defaults, size: tuple[int, int] | None) -> tuple[Model, Hashable, int]:
        if size is not None and args.video:
            raise UserError("give an image or --video, not both.")
        own = wanted.overridden_by(settings)
        model = fit_model(args, with_settings(model_for(size is not None), own), own, size)
        ranks.check(model, device)
        return model, loading_key(args, model), math.prod(model.grid)

    # If no row sets anything, a fault is the command line's.
    by_line = any(take.row.image or take.row.settings.stated() for take in takes)
    tasks = []
    for take in takes:
        with faults.at(take.row.place if by_line else ""):
            image = take.row.image or args.image
            model, load, tokens = fitted(take.row.settings, image and size_of(image))
            tasks.append(Task(take, model, image, load, tokens))
    faults.raise_any()
    return Plan(tasks, _loads(args, tasks, device))


def _loads(args: argparse.Namespace, tasks: Sequence[Task], device: str | None) -> dict[Hashable, Job]:
    """A row's own image is not read until its turn, so that a damaged one fails that row alone."""
    largest: dict[Hashable, Task] = {}
    for task in tasks:
        if task.tokens > largest.setdefault(task.load, task).tokens:
            largest[task.load] = task
    return {
        load: plan_job(args, task.model, args.image, args.sparsity, args.tolerance, device)
        for load, task in largest.items()
    }
