"""Finding the files of weights that the user adds to a model."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError

from vsa_backend.models._internal import from_hub
from vsa_pipelines.console import UserError
from vsa_pipelines.model.source import EXPERTS, ModelSource

PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"

_PARTS_OF_TEXT = re.compile(
    r"(?:(?P<expert>high|low)=)?(?P<name>.+?)(?::(?P<scale>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?))?",
    re.DOTALL,
)
_ON_HUB = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(?:/(?P<file>.+))?")
# As in x_low_noise, WanHighNoise, A14B-HIGH_fp8 and x_low.safetensors, and not in low_poly or slow_noise.
_EXPERT_IN_NAME = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[HL]))"
    r"(?:(?i:high|low)(?=[-_ ]?(?i:noise)|\.\w+$|$)|(?:HIGH|LOW)(?![A-Za-z]))"
)
# What diffusers and peft raise on weights that do not fit.
DOES_NOT_FIT = (OSError, ValueError, KeyError, IndexError, RuntimeError, SafetensorError)


@dataclass(frozen=True)
class WeightFile:
    text: str  # as the user gave it
    path: Path
    parts: tuple[str, ...]  # the transformers that it is for
    scale: float
    name: str  # the path or Hub ID in `text`
    experts: tuple[str, ...]  # "high", "low" or both; empty if the model has one transformer

    @property
    def states_scale(self) -> bool:
        return not self.text.endswith(self.name)

    @property
    def absolute_text(self) -> str:
        """`text`, as it holds from any working directory."""
        expert = f"{self.experts[0]}=" if len(self.experts) == 1 else ""
        name = Path(self.name).expanduser()
        scale = f":{self.scale}" if self.states_scale else ""
        return f"{expert}{name.absolute() if name.exists() else self.name}{scale}"

    def __str__(self) -> str:
        experts = " and ".join(f"{expert}-noise" for expert in self.experts)
        where = f" in the {experts} expert{'s' if len(self.experts) > 1 else ''}" if experts else ""
        scale = f" at scale {self.scale:g}" if self.states_scale else ""
        return f"{self.name}{where}{scale}"


def find_file(text: str, source: ModelSource, suffixes: tuple[str, ...]) -> WeightFile:
    match = None if Path(text).expanduser().is_file() else _PARTS_OF_TEXT.fullmatch(text)
    expert, name, scale = match.groups() if match else (None, text, None)
    parts = source.transformer_parts
    if expert is not None:
        if len(parts) == 1:
            raise UserError(
                f"{expert}= names one of Wan 2.2's two experts, and {source.name} has one transformer."
            )
        parts = (EXPERTS[expert],)
    experts = tuple(x for x, part in EXPERTS.items() if part in parts and len(source.transformer_parts) > 1)
    file = WeightFile(text, _locate(name, suffixes), parts, float(scale or 1), name, experts)
    if experts and (named := _expert_named(file.path)) and experts != (named,):
        warnings.warn(
            f"using {file}, although its name says that it is for the {named}-noise expert. "
            f"If it is, give it as {named}={name}.",
            stacklevel=2,
        )
    return file


def _expert_named(path: Path) -> str | None:
    words = _EXPERT_IN_NAME.findall(path.name) or _EXPERT_IN_NAME.findall(path.parent.name)
    named = {word.lower() for word in words}
    return named.pop() if len(named) == 1 else None


def _locate(name: str, suffixes: tuple[str, ...]) -> Path:
    """A file, a folder or Hub repository with one such file, or OWNER/NAME/FILE on the Hub."""
    path = Path(name).expanduser()
    if name and path.exists():
        files = [file.name for file in path.iterdir()] if path.is_dir() else [path.name]
        return (path if path.is_dir() else path.parent) / _only_file(name, files, suffixes)
    on_hub = _ON_HUB.fullmatch(name)
    if on_hub is None or (on_hub["file"] is None and name.lower().endswith(suffixes)):
        raise UserError(f"there is no file {name}. One on the Hugging Face Hub is named OWNER/NAME/FILE.")
    repository, file = on_hub.groups()
    try:
        files = [file] if file else from_hub(partial(_files_of, repository, suffixes), is_one_file=True)
        file = _only_file(name, files, suffixes)
        path = _download(repository, file)
    except FileNotFoundError as error:
        raise UserError(
            f"there is no file {name}, and the Hugging Face Hub did not supply it: {error}"
        ) from error
    if path.name == PEFT_WEIGHTS:
        with suppress(FileNotFoundError):  # other trainers use that name too, and need no config
            _download(repository, file.removesuffix(PEFT_WEIGHTS) + PEFT_CONFIG)
    return path


def _download(repository: str, file: str) -> Path:
    return Path(from_hub(partial(huggingface_hub.hf_hub_download, repository, file), is_one_file=True))


def _files_of(repository: str, suffixes: tuple[str, ...], local_files_only: bool = False) -> list[str]:
    if not local_files_only:
        return huggingface_hub.list_repo_files(repository)
    patterns = [f"*{suffix}" for suffix in suffixes]
    folder = Path(
        huggingface_hub.snapshot_download(repository, allow_patterns=patterns, local_files_only=True)
    )
    files = [file.relative_to(folder).as_posix() for pattern in patterns for file in folder.rglob(pattern)]
    if not files:
        raise FileNotFoundError("none is in the cache")
    return files


def _only_file(name: str, files: Sequence[str], suffixes: tuple[str, ...]) -> str:
    fitting = sorted(file for file in files if file.lower().endswith(suffixes))
    if not fitting:
        raise UserError(
            f"{name} has no {' or '.join(suffixes)} weights. Other formats can run code, and are not read."
        )
    if len(fitting) > 1:
        raise UserError(f"{name} has {len(fitting)} files of weights. Name one, such as {name}/{fitting[0]}.")
    return fitting[0]
