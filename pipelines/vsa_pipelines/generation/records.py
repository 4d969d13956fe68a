"""The record in an mp4 of how it was made, and the index that lists a folder's records."""

import json
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vsa_backend import __version__
from vsa_backend._internal import Settings, stored_settings
from vsa_pipelines.console import UserError
from vsa_pipelines.containers import read_metadata
from vsa_pipelines.data.clips import on_one_line
from vsa_pipelines.files import atomic_path, exclusive, naming
from vsa_pipelines.generation.inputs import MEDIA
from vsa_pipelines.model.resolve import Job
from vsa_pipelines.model.weights.provenance import own_name
from vsa_pipelines.model.weights.user_files import as_option

Record = dict[str, Any]  # as `record_of` makes it

RECORD_VERSION = 1
INDEX_FILE = "vsa_index.jsonl"
INDEX_VERSION = 1

_LINE_START = '{"format_version": '
_FROM_THE_RECORD = ("prompt", "options", "inputs")
_NAMING_INPUTS = ("model", "adapter", "lora", "transformer", *MEDIA)
_WITHOUT_AN_OPTION = ("text_length", "guidance_2")
_ONLY_ROUNDING = frozenset({"backend", "compile", "fuse"})
_KNOWN_AFTER_LOADING = frozenset(field.name for field in fields(Settings))


def as_metadata(record: Record) -> dict[str, str]:
    return {"description": record["prompt"], "comment": json.dumps(record)}


def record_of(job: Job, attention: Sequence[Settings], prompt: str, inputs: dict[str, Any] | None) -> Record:
    """The prompt, and the options of `vsa generate` that make this video again.

    A comparison has several settings of the attention: the options have the first, and `compared` has all.
    Before the model loads there is none. `defaults` and `attention_given` are for `--resume` to compare.
    With no `inputs`, it is as releases without fingerprints wrote it, with local folders and with prompts on one
    line: never store that.
    """
    settings = job.video.stated()
    if inputs is None:
        prompt = on_one_line(prompt)
        if "negative_prompt" in settings:
            settings["negative_prompt"] = on_one_line(settings["negative_prompt"])
    chosen = {name: value for name, value in settings.items() if name not in _WITHOUT_AN_OPTION}
    if "guidance_2" in settings:  # --guidance would set both
        del chosen["guidance"]
    machine = {"backend": job.backend, "dtype": str(job.dtype).removeprefix("torch.")}
    machine |= {name: "on" if name in job.speedups.chosen else "off" for name in ("compile", "fuse")}
    stored = [stored_settings(vars(each)) for each in attention]
    named = vars(job.options.weights) | vars(job.options.inputs)
    named = named if inputs is None else _without_folders(named, inputs)
    options = named | chosen | {"seed": job.seed} | next(iter(stored), {})
    options |= job.approximations | machine
    options = {name: value for name, value in options.items() if value not in (None, ())}
    record = {
        "format_version": RECORD_VERSION,
        "vsa_backend": __version__,
        "prompt": prompt,
        "options": options,
    }
    if inputs is not None:
        record["inputs"] = inputs
    record["defaults"] = {name: value for name, value in settings.items() if name not in chosen}
    given = job.attention.stated()
    given.pop("backend", None)
    record["attention_given"] = stored_settings(given)
    if job.preset.name is not None:  # the options hold all that it chose
        record["preset"] = own_name(job.preset.name)
    if len(attention) > 1:
        record["compared"] = stored
    return json.loads(json.dumps(record, default=os.fspath))  # as it is read back


def _without_folders(options: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    if options["adapter"] and "adapter" not in inputs:  # it was a whole pipeline
        options = options | {"model": options["adapter"], "adapter": None}
    return options | {name: as_option(inputs[name]) for name in _NAMING_INPUTS if options[name]}


def read_record(path: Path) -> Record:
    """Raises a UserError that completes a sentence about the file."""
    if (metadata := read_metadata(path)) is None:
        raise UserError("is not a whole mp4")
    try:
        record = json.loads(metadata["comment"])
        if (version := record["format_version"]) == RECORD_VERSION:
            return record | {"prompt": str(record["prompt"]), "options": dict(record["options"])}
    except (KeyError, TypeError, ValueError) as error:
        raise UserError("has no record of how it was made") from error
    raise UserError(f"has a record of version {version!r}, and this release reads {RECORD_VERSION}")


def identity(record: Record) -> Hashable:
    """Of what is known about a video before its model loads. Equal numbers count as equal: 16 and 16.0."""
    options = _compared(record, loaded=False)
    return frozenset(
        (name, str(value) if isinstance(value, list | dict) else value) for name, value in options.items()
    )


def differences(found: Record, wanted: Record, loaded: bool) -> str:
    """In words, or "" for the same video. The attention's settings are filled in when the model is `loaded`."""
    old, new = _compared(found, loaded), _compared(wanted, loaded)
    if "defaults" in found:  # the first releases did not write it
        old, new = found["defaults"] | old, wanted["defaults"] | new
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    return "; ".join(f"{name} {_shown(old.get(name))}, not {_shown(new.get(name))}" for name in changed)


def _shown(value: Any) -> str:
    return "unset" if value is None else repr(value)


def _compared(record: Record, loaded: bool) -> dict[str, Any]:
    """Inputs go by their content, or by their full path in a record that has no fingerprints."""
    ignored = _ONLY_ROUNDING if loaded else _ONLY_ROUNDING | _KNOWN_AFTER_LOADING
    options = {name: value for name, value in record["options"].items() if name not in ignored}
    if options.get("sparsity") == 0:  # then every step and layer is dense
        options |= {"dense_fraction": 0, "dense_layers": 0}
    for name in _NAMING_INPUTS:
        if "inputs" not in record:
            options[name] = _in_full(options.get(name))
        else:
            options[name] = _by_content(record["inputs"].get(name))
            options["revision"] = None  # the model's fingerprint is its commit
    return {"prompt": record["prompt"]} | options


def _in_full(given: Any) -> Any:
    if isinstance(given, list):
        return [_in_full(each) for each in given]
    if not isinstance(given, str):
        return given
    name = re.sub("^(high|low)=", "", given)
    return given.removesuffix(name) + os.path.realpath(Path(name).expanduser())


def _by_content(described: Any) -> Any:
    if isinstance(described, list):
        return [_by_content(each) for each in described]
    return described and as_option(described | {"name": f"content {described['fingerprint']}"})


class Index:
    """A line of JSON for each video in a folder. The videos are the truth: `mend` makes the index agree."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / INDEX_FILE

    def is_ours(self) -> bool:
        """Whether it is there, and this release may rewrite it."""
        try:
            return bool(self._entries())
        except UserError:
            return False

    def add(self, path: Path, record: Record, seconds: float, writing_seconds: float) -> None:
        entry = self._entry(path, record, round(seconds, 3), round(writing_seconds, 3))
        with naming(self.path), exclusive(self.path), self.path.open("ab") as file:
            file.write(_line(entry))

    def mend(self, finished: Mapping[Path, Record]) -> None:
        """Leave one true line for each file that is still there, and add those of `finished` that have none."""
        if not finished and not self.path.exists():
            return
        with exclusive(self.path):
            listed = {entry["file"]: entry for entry in self._entries()}
            entries = {file: true for file, entry in listed.items() if (true := self._as_it_is_now(entry))}
            for path, record in finished.items():
                if self._name(path) not in entries and path.is_file():
                    entries[self._name(path)] = self._entry(path, record)
            mended = b"".join(map(_line, entries.values()))
            if not self.path.exists() or mended != self.path.read_bytes():
                with atomic_path(self.path, locked=True) as partial:
                    partial.write_bytes(mended)

    def _as_it_is_now(self, entry: dict[str, Any]) -> dict[str, Any] | None:
        """A file with another date may be a copy, or another video that has taken the name."""
        path = self.path.parent / entry["file"]
        try:
            if _date(path) == entry.get("finished"):
                return entry
            now = self._entry(path, read_record(path))
        except (OSError, UserError):
            return None
        return entry if all(entry.get(key) == now.get(key) for key in _FROM_THE_RECORD) else now

    def _entries(self) -> list[dict[str, Any]]:
        """Raises if the file is not an index, since mending would destroy it."""
        entries = []
        for line in self.path.read_text("utf-8-sig", "replace").split("\n") if self.path.exists() else ():
            try:
                entry = json.loads(line)
                if (version := entry["format_version"]) == INDEX_VERSION:
                    entries.append(entry | {"file": str(entry["file"])})
                    continue
            except (KeyError, TypeError, ValueError) as error:
                if _LINE_START.startswith(line.strip("\0 ")[: len(_LINE_START)]):  # cut short by a kill
                    continue
                raise UserError(
                    f"{self.path} is not an index that vsa wrote. Move it, or choose another output."
                ) from error
            raise UserError(
                f"{self.path} has format version {version!r}, and this release reads {INDEX_VERSION}. "
                "Upgrade vsa-backend."
            )
        return entries

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path.parent).as_posix()

    def _entry(
        self, path: Path, record: Record, seconds: float | None = None, writing_seconds: float | None = None
    ) -> dict[str, Any]:
        entry = {"format_version": INDEX_VERSION, "file": self._name(path)}
        entry |= {key: record[key] for key in _FROM_THE_RECORD if key in record}
        return entry | {"finished": _date(path), "seconds": seconds, "writing_seconds": writing_seconds}


def _line(entry: dict[str, Any]) -> bytes:
    return f"{json.dumps(entry)}\n".encode()


def _date(path: Path) -> str:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="milliseconds")
