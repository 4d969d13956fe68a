"""The record in an mp4 of how it was made, and the index that lists a folder's records."""

import json
import os
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vsa_backend import __version__
from vsa_backend._internal import Settings, merged_settings, stored_settings
from vsa_pipelines.console import UserError
from vsa_pipelines.containers import read_metadata
from vsa_pipelines.files import atomic_path
from vsa_pipelines.generation.inputs import Inputs
from vsa_pipelines.generation.job import Job
from vsa_pipelines.generation.options import SETTINGS

Record = dict[str, Any]  # as `video_metadata` writes it

RECORD_VERSION = 1
INDEX_FILE = "vsa_index.jsonl"
INDEX_VERSION = 1

_ONLY_ROUNDING = frozenset({"backend", "compile"})
_KNOWN_AFTER_LOADING = frozenset(field.name for field in fields(Settings))


def described_inputs(job: Job) -> dict[str, Any]:
    """By option: the `name` and `fingerprint` of what the job reads, with no local folder. JSON can hold it.

    `lora` and `transformer` are lists, whose items also have an `expert` and a `scale` where those were given.
    """
    return Inputs().described(job)


def video_metadata(job: Job, attention: Sequence[Settings], prompt: str) -> dict[str, str]:
    """The prompt, and as JSON the options of `vsa generate` that make this video again.

    A comparison has several settings of the attention: the options have the first, and `compared` has all.
    Before the model loads there is none. `defaults` and `attention_given` are for `--resume` to compare.
    """
    settings = job.model.settings.stated()
    chosen = {name: settings[name] for name in SETTINGS if name in settings}
    if "guidance_2" in settings:  # --guidance would set both
        del chosen["guidance"]
    machine = {"backend": job.backend, "dtype": str(job.placement.dtype).removeprefix("torch.")}
    machine["compile"] = "on" if job.compiles else "off"
    stored = [stored_settings(vars(each)) for each in attention]
    options = job.options | chosen | {"seed": job.seed} | next(iter(stored), {})
    options |= job.speedups.approximations | machine
    options = {name: value for name, value in options.items() if value not in (None, [])}
    record = {
        "format_version": RECORD_VERSION,
        "vsa_backend": __version__,
        "prompt": prompt,
        "options": options,
    }
    record["defaults"] = {
        name: value for name, value in settings.items() if name not in (*chosen, "sparsity")
    }
    preset = job.preset
    given = (
        {"sparsity": job.model.settings.sparsity},
        preset.without_gates,
        preset.attention,
        job.attention | {"backend": None},
    )
    record["attention_given"] = stored_settings(merged_settings(*given))
    if preset.name is not None:  # the options hold all that it chose
        record["preset"] = preset.name
    if len(attention) > 1:
        record["compared"] = stored
    return {"description": prompt, "comment": json.dumps(record, default=os.fspath)}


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


def fingerprint(record: Record) -> Hashable:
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
    ignored = _ONLY_ROUNDING if loaded else _ONLY_ROUNDING | _KNOWN_AFTER_LOADING
    options = {name: value for name, value in record["options"].items() if name not in ignored}
    return {"prompt": record["prompt"]} | options


class Index:
    """A line of JSON for each video in a folder. The videos are the truth: `mend` makes the index agree."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / INDEX_FILE

    def add(self, path: Path, record: Record, seconds: float, writing_seconds: float) -> None:
        line = self._line(path, record, round(seconds, 3), round(writing_seconds, 3))
        with self._path.open("ab") as file:
            with suppress(AttributeError, OSError):  # NFS appends safely only under a lock. Windows has none
                os.lockf(file.fileno(), os.F_LOCK, 0)
            file.write(f"{line}\n".encode())

    def mend(self, finished: Mapping[Path, Record]) -> None:
        """Leave one line for each file that is still there, and add those of `finished` that a kill kept out."""
        written = self._path.read_text("utf-8", "replace") if self._path.exists() else ""
        by_file = {self._file_of(line): line for line in written.split("\n")}
        lines = {
            file: line for file, line in by_file.items() if file and (self._path.parent / file).is_file()
        }
        for path, record in finished.items():
            if self._name(path) not in lines:
                lines[self._name(path)] = self._line(path, record, None, None)
        if (mended := "".join(f"{line}\n" for line in lines.values())) != written:
            with atomic_path(self._path, locked=True) as partial:
                partial.write_bytes(mended.encode())

    def _file_of(self, line: str) -> str | None:
        try:
            entry = json.loads(line)
            if (version := entry["format_version"]) == INDEX_VERSION:
                return str(entry["file"])
        except (KeyError, TypeError, ValueError):  # cut short by a kill
            return None
        raise UserError(
            f"{self._path} has format version {version!r}, and this release reads {INDEX_VERSION}. Upgrade vsa-backend."
        )

    def _name(self, path: Path) -> str:
        return path.relative_to(self._path.parent).as_posix()

    def _line(self, path: Path, record: Record, seconds: float | None, writing_seconds: float | None) -> str:
        finished = datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="milliseconds")
        entry = {"format_version": INDEX_VERSION, "file": self._name(path)}
        entry |= {"prompt": record["prompt"], "options": record["options"]}
        return json.dumps(
            entry | {"finished": finished, "seconds": seconds, "writing_seconds": writing_seconds}
        )
