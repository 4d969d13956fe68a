"""The files of `--transformer` and `--lora`: those that are given, or else those that an adapter was trained on."""

import shlex
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from vsa_backend.models._internal import adapters
from vsa_pipelines.console import UserError, as_user_error
from vsa_pipelines.files import fingerprint
from vsa_pipelines.model.source import ModelSource
from vsa_pipelines.model.weights.adapters import holds_whole_weights
from vsa_pipelines.model.weights.contents import Contents
from vsa_pipelines.model.weights.finding import WeightFile
from vsa_pipelines.model.weights.loras import check_gates, find_lora
from vsa_pipelines.model.weights.provenance import own_name, recorded_place
from vsa_pipelines.model.weights.reading import find_transformers, transformer_contents
from vsa_pipelines.request import Weights

Described = Mapping[str, Sequence[Mapping[str, Any]]]  # by option, as `describe` gives each file


@dataclass(frozen=True)
class UserFiles:
    transformers: Mapping[str, WeightFile]  # by part: files in place of the model's own
    loras: Sequence[WeightFile]
    contents: Mapping[str, Contents]  # of those transformers, and of any other that diffusers cannot load
    skeletons: Mapping[str, Any]  # of every part, as these files make it

    @property
    def by_option(self) -> dict[str, Sequence[WeightFile]]:
        """Without an option that has none."""
        files = {"lora": self.loras, "transformer": [file for _, file in sorted(self.transformers.items())]}
        return {option: own for option, own in files.items() if own}

    @cached_property
    def described(self) -> Described:
        return {option: list(map(describe, files)) for option, files in self.by_option.items()}


def describe(file: WeightFile, identify: Callable[[Path], str] = fingerprint) -> dict[str, Any]:
    """With no local folder, so that it can be shared."""
    described: dict[str, Any] = {"name": own_name(file.path), "fingerprint": identify(file.path)}
    if len(file.experts) == 1:
        described["expert"] = file.experts[0]
    return described if file.scale == 1 else described | {"scale": file.scale}


def as_option(described: Any) -> Any:
    """The value of the option that names this input, or each of a list."""
    if isinstance(described, list):
        return [as_option(each) for each in described]
    expert = f"{described['expert']}=" if "expert" in described else ""
    scale = f":{described['scale']}" if "scale" in described else ""
    return expert + described["name"] + scale


def as_command_line(described: Described) -> str:
    pairs = ((f"--{option}", as_option(file)) for option, files in described.items() for file in files)
    return " ".join(map(shlex.join, pairs))


def without_names(described: Described) -> dict[str, list[dict[str, Any]]]:
    return {option: list(map(_without_name, files)) for option, files in described.items()}


def _without_name(file: Mapping[str, Any]) -> dict[str, Any]:
    """What decides the video, whatever the file is called."""
    return {**file, "name": ""}


def trained_on(adapter: Path | None) -> Described:
    if adapter is None or holds_whole_weights(adapter):
        return {}
    with as_user_error():
        return adapters.trained_on(adapter)


def find_files(weights: Weights, source: ModelSource, adapter: Path | None) -> UserFiles:
    """Reads only headers, and refuses what does not fit. An option replaces all the adapter's files of its kind."""
    texts = {"transformer": weights.transformer or (), "lora": weights.lora or ()}
    recorded = trained_on(adapter)
    left_open = {option: files for option, files in recorded.items() if not texts.get(option)}
    if adapter is not None:
        texts |= {option: _where_they_lie(adapter, option, files) for option, files in left_open.items()}

    transformers = find_transformers(texts["transformer"], source)
    contents = transformer_contents(source, transformers, source.folder)
    skeletons = source.skeletons | {part: found.skeleton for part, found in contents.items()}
    loras = [find_lora(text, source, skeletons) for text in texts["lora"]]
    check_gates(loras, adapter, source, skeletons)
    found = UserFiles(transformers, loras, contents, skeletons)

    for option, files in recorded.items():
        present = list(map(_without_name, found.described.get(option, ())))
        absent = [file for file in files if _without_name(file) not in present]
        if absent and option in left_open:  # it is from the Hub, since local ones were checked above
            raise UserError(
                f"{absent[0]['name']} has changed since {adapter} was trained on it. "
                f"To use it all the same, give {as_command_line({option: files})}."
            )
        if absent:
            warnings.warn(
                f"{adapter} was trained with {as_command_line({option: absent})}, which is not among the "
                f"--{option} given, or has another content, expert or scale there.",
                stacklevel=2,
            )
    return found


def _where_they_lie(adapter: Path, option: str, files: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    """As the option's values. A file from the Hub goes by its name. Only the run's record has a local one's path."""
    texts, fix = [], f"with its folder: {as_command_line({option: files})}"
    for file in files:
        name, wanted = file["name"], file["fingerprint"]
        place = name if "/" in name else recorded_place(adapter, wanted)
        if place is None:
            raise UserError(
                f"{adapter} was trained with a local file called {name} (fingerprint {wanted}). Give it {fix}"
            )
        if place != name and not Path(place).is_file():
            raise UserError(
                f"{place} is missing, and {adapter} was trained with it. If it has moved, give it {fix}"
            )
        if place != name and fingerprint(Path(place)) != wanted:
            raise UserError(
                f"{place} has changed since {adapter} was trained with it. Give the earlier file, or this one all "
                f"the same, {fix}"
            )
        # Without a stated scale, a peft LoRA would need its adapter_config.json, which training may have gone without.
        scale = {"scale": 1} if option == "lora" else {}
        texts.append(as_option({**scale, **file, "name": place}))
    return tuple(texts)
