"""Which of a plan's videos are in the output folder already."""

import json
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vsa_backend._internal import Settings
from vsa_pipelines.console import UserError, say
from vsa_pipelines.files import PARTIAL_PREFIX, remove_abandoned
from vsa_pipelines.generation.outputs import OutputFolder
from vsa_pipelines.generation.planning import Plan, Task
from vsa_pipelines.generation.records import Record, differences, fingerprint, read_record, video_metadata


@dataclass
class Survey:
    """A task that is in neither `missing` nor `finished` has another video in its place, and is `refused`."""

    plan: Plan
    missing: list[int] = field(default_factory=list)  # positions in the plan
    finished: dict[Path, Record] = field(default_factory=dict)
    # By load: those whose attention was asked for in other words, which may or may not come to the same.
    doubtful: dict[Hashable, list[tuple[Task, Path]]] = field(default_factory=lambda: defaultdict(list))
    refused: int = 0

    def settle(self, load: Hashable, attention: Settings) -> None:
        """Judge the doubtful videos of a model that is now loaded."""
        for task, path in self.doubtful.pop(load, []):
            if changes := differences(self.finished[path], self.wanted(task, [attention]), loaded=True):
                del self.finished[path]
                self.refuse(path, f"was made with {changes}")

    def wanted(self, task: Task, attention: Sequence[Settings] = ()) -> Record:
        return json.loads(video_metadata(self.plan.job(task), attention, task.take.row.prompt)["comment"])

    def judge(self, task: Task, path: Path, record: Record) -> None:
        wanted = self.wanted(task)
        if changes := differences(record, wanted, loaded=False):
            self.refuse(path, f"was made with {changes}")
            return
        self.finished[path] = record
        if record.get("attention_given") != wanted["attention_given"]:
            self.doubtful[task.load].append((task, path))

    def refuse(self, path: Path, reason: object) -> None:
        self.refused += 1
        say(f"error: {path} {reason}. It is left as it is: move or delete it, or choose another output.")


def survey(plan: Plan, folder: OutputFolder) -> Survey:
    """Also clears up what a killed run was writing."""
    names = (task.take.name or "" for task in plan.tasks)
    for subfolder in {""} | {name.rpartition("/")[0] for name in names}:
        remove_abandoned(folder.path / subfolder)
    found, unnamed = Survey(plan), []
    for position, task in enumerate(plan.tasks):
        if task.take.name is None:
            unnamed.append(position)
        elif not (path := folder.path / task.take.name).exists():
            found.missing.append(position)
        else:
            try:
                found.judge(task, path, read_record(path))
            except UserError as error:
                found.refuse(path, error)
    if unnamed:
        found.missing = sorted(found.missing + _without_a_file(found, unnamed, _numbered_records(folder)))
    return found


def _numbered_records(folder: OutputFolder) -> dict[Path, Record]:
    records, is_quiet = {}, not any(folder.path.glob(f"{PARTIAL_PREFIX}*.mp4*"))
    for path in folder.numbered_files():
        if is_quiet and path.is_file() and path.stat().st_size == 0:  # a name that a killed run had claimed
            path.unlink()
            continue
        try:
            records[path] = read_record(path)
        except UserError as error:
            say(f"warning: {path} {error}, so it counts for no prompt.")
    return records


def _without_a_file(found: Survey, positions: list[int], records: dict[Path, Record]) -> list[int]:
    """A video-NNN.mp4 took whichever number was free, so only its record tells whose it is.

    Each goes to a task with its settings, or else to one with its prompt and seed, which refuses it.
    """
    prompts = {record["prompt"] for record in records.values()}
    for key in fingerprint, _prompt_and_seed:
        paths, left = defaultdict(list), []
        for path, record in records.items():  # the newest is taken first
            paths[key(record)].append(path)
        for position in positions:
            task = found.plan.tasks[position]
            if records and task.take.row.prompt in prompts and (same := paths.get(key(found.wanted(task)))):
                found.judge(task, path := same.pop(), records.pop(path))
            else:
                left.append(position)
        positions = left
    if records:
        say(
            f"No row has the prompt and seed of {len(records):,} of the videos there, such as {next(iter(records))}"
        )
    return positions


def _prompt_and_seed(record: Record) -> Hashable:
    return record["prompt"], str(record["options"].get("seed"))
