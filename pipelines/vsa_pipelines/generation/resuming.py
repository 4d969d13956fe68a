"""Which of a plan's videos are in the output folder already."""

import itertools
import json
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vsa_backend._internal import Settings
from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.clips import on_one_line
from vsa_pipelines.files import IN_USE, PARTIAL_PREFIX, remove_abandoned
from vsa_pipelines.generation.inputs import Fingerprints
from vsa_pipelines.generation.outputs import OutputFolder
from vsa_pipelines.generation.planning import Plan, Task
from vsa_pipelines.generation.records import Record, differences, identity, read_record, record_of
from vsa_pipelines.generation.running import attention_of

Records = dict[Path, Record]


@dataclass
class Survey:
    """A task that is not `missing`, `finished` or `doubtful` has another video in its place, and is `refused`."""

    plan: Plan
    inputs: Fingerprints
    missing: list[int] = field(default_factory=list)  # positions in the plan
    finished: Records = field(default_factory=dict)
    # By load: tasks with the videos that differ from them at most in how the attention was asked for. An option
    # may only repeat a default, and the defaults are known once the model has loaded.
    doubtful: dict[str, list[tuple[Task, Records]]] = field(default_factory=lambda: defaultdict(list))
    refused: int = 0

    def announce(self) -> None:
        making = f"will make {len(self.missing):,}"
        if waiting := sum(map(len, self.doubtful.values())):
            say(
                f"Must load the model to check the attention of {waiting:,} of the videos there, and {making}."
            )
        else:
            say(f"Found {len(self.finished):,} of {len(self.plan.tasks):,} videos, and {making}.")

    def settle(self, load: str, pipe: Any) -> None:
        """Judge the doubtful videos of a model that is now loaded."""
        if load not in self.doubtful:
            return
        for task, candidates in self.doubtful.pop(load):
            attention = attention_of(self.plan.job(task), pipe)
            changes = {
                path: differences(record, self.wanted(task, "inputs" in record, [attention]), loaded=True)
                for path, record in candidates.items()
            }
            record = candidates.pop(path := min(changes, key=lambda path: len(changes[path])))
            if changes[path]:
                self.refuse(path, f"was made with {changes[path]}")
            else:
                self.finished[path] = record
        if not self.doubtful:
            say(f"Found {len(self.finished):,} of {len(self.plan.tasks):,} videos.")

    def wanted(self, task: Task, fingerprinted: bool, attention: Sequence[Settings] = ()) -> Record:
        job = self.plan.job(task)
        inputs = self.inputs.described(job) if fingerprinted else None
        return record_of(job, attention, task.take.row.prompt, inputs)

    def judge(self, task: Task, path: Path, record: Record, alike: Records | None = None) -> None:
        """`alike` has this video and the others that only the loaded model can tell from it."""
        wanted = self.wanted(task, "inputs" in record)
        if changes := differences(record, wanted, loaded=False):
            self.refuse(path, f"was made with {changes}")
        elif record.get("attention_given") == wanted["attention_given"]:
            self.finished[path] = record
        else:
            self.doubtful[task.pipeline].append((task, alike or {path: record}))

    def refuse(self, path: Path, reason: object) -> None:
        self.refused += 1
        say(f"error: {path} {reason}. It is left as it is: move or delete it, or choose another output.")


def survey(plan: Plan, inputs: Fingerprints, folder: OutputFolder) -> Survey:
    """Also clears up what a killed run was writing."""
    names = (task.take.name or "" for task in plan.tasks)
    for subfolder in {""} | {name.rpartition("/")[0] for name in names}:
        remove_abandoned(folder.path / subfolder)
    found, unnamed = Survey(plan, inputs), []
    for position, task in enumerate(plan.tasks):
        if task.take.name is None:
            unnamed.append(position)
        elif not (path := folder.path / task.take.name).exists() or _freed(path):
            found.missing.append(position)
        else:
            try:
                found.judge(task, path, read_record(path))
            except UserError as error:
                found.refuse(path, error)
    if unnamed:
        found.missing = sorted(found.missing + _without_a_file(found, unnamed, _numbered_records(folder)))
    return found


def _freed(path: Path) -> bool:
    """Removes the empty file by which a killed run had claimed this name, unless some run is writing here."""
    is_claim = path.is_file() and not path.is_symlink() and path.stat().st_size == 0
    if not is_claim or any(path.parent.glob(f"{PARTIAL_PREFIX}*.mp4{IN_USE}")):
        return False
    path.unlink()
    return True


def _numbered_records(folder: OutputFolder) -> Records:
    records = {}
    for path in folder.numbered_files():
        if _freed(path):
            continue
        try:
            records[path] = read_record(path)
        except UserError as error:
            say(f"warning: {path} {error}, so it counts for no prompt.")
    return records


def _without_a_file(found: Survey, positions: list[int], records: Records) -> list[int]:
    """A video-NNN.mp4 took whichever number was free, so only its record tells whose it is.

    Each goes to a task with all its settings, or else with all but the attention's, or else to one with its prompt
    and seed, which refuses it.
    """
    asked = [(on_one_line(task.take.row.prompt), str(task.take.seed)) for task in found.plan.tasks]
    recorded = {_prompt_and_seed(record) for record in records.values()}
    keys = _identity_and_attention, identity, _prompt_and_seed
    for key, fingerprinted in itertools.product(keys, (True, False)):
        groups: dict[Hashable, Records] = defaultdict(dict)
        for path, record in records.items():
            if ("inputs" in record) == fingerprinted:
                groups[key(record)][path] = record
        untaken, left = {name: list(group) for name, group in groups.items()}, []
        for position in positions:
            task = found.plan.tasks[position]
            may_match = groups and asked[position] in recorded
            if may_match and (paths := untaken.get(name := key(found.wanted(task, fingerprinted)))):
                path = paths.pop()  # the newest
                found.judge(task, path, records.pop(path), groups[name] if key is identity else None)
            else:
                left.append(position)
        positions = left
    unasked = recorded.difference(asked)
    if others := [path for path, record in records.items() if _prompt_and_seed(record) in unasked]:
        say(f"No row has the prompt and seed of {len(others):,} of the videos there, such as {others[0]}")
    return positions


def _identity_and_attention(record: Record) -> Hashable:
    return identity(record), json.dumps(record.get("attention_given"), sort_keys=True)


def _prompt_and_seed(record: Record) -> Hashable:
    return on_one_line(record["prompt"]), str(record["options"].get("seed"))
