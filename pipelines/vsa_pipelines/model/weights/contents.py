"""Matching stored tensors to a transformer, from headers alone: each has a place, or the whole is refused."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from vsa_backend.models._internal import GATES, INDEXERS, family_of
from vsa_pipelines.console import UserError
from vsa_pipelines.model.source import ModelSource
from vsa_pipelines.model.weights.comfy import COMFY_QUANTISED
from vsa_pipelines.model.weights.headers import FLOATS, FP8, Entry, read_header, unfolded
from vsa_pipelines.model.weights.names import Names, Rows, Stored, has_no_effect, without_prefix
from vsa_pipelines.model.weights.pruned import skeleton_for, time_table
from vsa_pipelines.model.weights.quantisation import (
    NOTE,
    SCALE,
    check_weight,
    checked_entries,
    library_reads,
    refuse_scales,
)
from vsa_pipelines.text import read_json_object

# The other parts of a pipeline, in a file that holds them all, as LTX's do.
_OTHER_PART = re.compile(
    r"(audio_)?vae|vocoder|(first|cond)_stage_model|conditioner|(text|image)_encoder(s|_\d)?|clip_vision"
    r"|text_embedding_projection|(video|audio)_embeddings_connector"
)
_COMFYUI_PREFIX = "model.diffusion_model."
_LORA = re.compile(r"lora[_.]|lokr_|hada_|\.diff(_[bm])?$")
_VARIANTS = {"a VACE model": "vace_", "an image-to-video model": "img_emb|image_embedder"}


class Weight(NamedTuple):
    place: Stored
    entry: Entry
    scale: Entry | None


@dataclass(frozen=True)
class Contents:
    weights: list[Weight]
    other_parts: list[str]  # which the file holds too
    skeleton: Any  # the model's own, unless the weights are pruned

    @property
    def quantised_dtypes(self) -> list[str]:
        return sorted({weight.entry.dtype for weight in self.weights} - FLOATS.keys())

    @property
    def formats(self) -> set[str]:
        """As `Target.formats` names them."""
        return {
            "FP8" if x in FP8 else "ComfyUI" if x in COMFY_QUANTISED else "GGUF"
            for x in self.quantised_dtypes
        }

    @property
    def nbytes(self) -> int:
        return sum(weight.entry.nbytes for weight in self.weights)

    @property
    def is_stock(self) -> bool:
        """Whether `from_pretrained` reads it rightly. `apply_vsa` then reads the gates."""
        own = (weight for weight in self.weights if not GATES.owns(weight.entry.key))
        has_stock_names = all(x.place.targets == [x.entry.key] for x in own)
        return has_stock_names and not self.quantised_dtypes and time_table(self.skeleton) is None


def read_contents(files: Sequence[Path], skeleton: Any, name: str) -> Contents:
    """`name` is for messages."""
    header = read_header(*files)
    skeleton = skeleton_for(header.entries, skeleton)
    names = Names(skeleton)
    entries = [entry for entry in header.entries if not has_no_effect(entry.key)]
    other_parts = _other_parts(entries, names)
    entries = [entry for entry in entries if _part(entry.key) not in other_parts]
    entries = checked_entries(replace(header, entries=entries), name)
    indexers = _indexers(skeleton, entries)
    weights: dict[str, tuple[Stored, Entry]] = {}  # both by diffusers' names
    scales: dict[str, tuple[Stored, Entry]] = {}
    faults = []
    for entry in entries:
        key = without_prefix(entry.key)
        if place := names.find(SCALE.sub(".weight", key)) or indexers.get(key):
            if files[0].suffix.lower() == ".gguf":
                entry = unfolded(entry, place.shape)
            taken = scales if SCALE.search(key) else weights
            faults += [
                f"both {taken[x][1].key} and {entry.key} are for {x}" for x in place.targets if x in taken
            ]
            taken |= dict.fromkeys(place.targets, (place, entry))
            if taken is weights and entry.shape != place.shape:
                faults.append(f"{entry.key} is {list(entry.shape)}, and the model's is {list(place.shape)}")
        elif not NOTE.search(key):
            faults.append(f"the model has no place for {entry.key}")

    file_is_scaled = bool(scales) or any(entry.key.endswith("scaled_fp8") for entry in entries)
    found = []
    for target, (place, entry) in weights.items():
        if target == place.targets[0]:
            scale = scales[target][1] if target in scales and scales[target][0].rows == place.rows else None
            check_weight(entry, scale, file_is_scaled, name)
            found.append(Weight(place, entry, scale))
    used = {weight.scale.key for weight in found if weight.scale}
    faults += [f"{scale.key} has no weight" for _, scale in scales.values() if scale.key not in used]
    has_gates = any(map(GATES.owns, weights))
    missing = [x for x in (*names.shapes, *indexers) if x not in weights and (has_gates or not GATES.owns(x))]
    if faults or missing:
        reasons = faults[:1] + [f"it lacks {x} ({len(missing)} missing in all)" for x in missing[:1]]
        keys = [without_prefix(entry.key) for entry in entries]
        guess = next(_guesses(keys, names, skeleton), "It is incomplete, or for another size or variant")
        raise UserError(f"{name} does not fit this model's transformer: {', and '.join(reasons)}. {guess}.")
    return Contents(found, sorted(other_parts), skeleton)


def folder_contents(model: ModelSource, folder: Path, part: str) -> Contents | None:
    """Checks a part in `folder`. None unless it is a transformer whose weights are there, for us to read."""
    library, name = model.parts[part][0], f"the {part} of {model.name}"
    if library_reads(read_json_object(model.folder / part / "config.json"), library, name):
        return None
    files = _weight_files(folder / part, "model" if library == "transformers" else "diffusion_pytorch_model")
    if not files or (model.on_hub and not all(map(Path.is_file, files))):
        return None
    if not part.startswith("transformer"):
        refuse_scales(read_header(*files), name)
        return None
    packed = (folder / part).glob("nvfp4_weights.safetensors")  # FastVideo's, which no index lists
    contents = read_contents([*files, *packed], model.skeleton(part), name)
    # `apply_vsa` reads a folder's gates by itself, and knows only FP8's scales.
    for place, entry, _ in contents.weights:
        if entry.dtype in COMFY_QUANTISED and (
            GATES.owns(place.targets[0]) or INDEXERS.owns(place.targets[0])
        ):
            raise UserError(
                f"{name} has {entry.key} in {entry.dtype}. Give its file to --transformer instead."
            )
    return contents


def _weight_files(folder: Path, stem: str) -> list[Path]:
    """Those that `from_pretrained` would read."""
    if (index := folder / f"{stem}.safetensors.index.json").is_file():
        return sorted({folder / shard for shard in read_json_object(index).get("weight_map", {}).values()})
    return list(folder.glob(f"{stem}.safetensors"))


def _part(key: str) -> str:
    return without_prefix(key).partition(".")[0]


def _other_parts(entries: Sequence[Entry], names: Names) -> set[str]:
    """Those that we know by name. Where ComfyUI's prefix marks the transformer, also any other beside it."""
    parts = {_part(entry.key) for entry in entries}
    others = set(filter(_OTHER_PART.fullmatch, parts))
    if marked := {_part(entry.key) for entry in entries if entry.key.startswith(_COMFYUI_PREFIX)}:
        others |= parts - marked - set(map(_part, names.known)) - {"scaled_fp8"}
    return others


def _indexers(skeleton: Any, entries: Sequence[Entry]) -> Mapping[str, Stored]:
    shapes = INDEXERS.shapes(skeleton) if any(INDEXERS.owns(entry.key) for entry in entries) else {}
    return {key: Stored(key, shape, (Rows(key, 0, shape[0]),)) for key, shape in shapes.items()}


def _guesses(keys: Sequence[str], names: Names, skeleton: Any) -> Iterator[str]:
    """What a file that does not fit seems to be, the likeliest first."""
    if any(map(_LORA.search, keys)):
        yield "It seems to be a LoRA, which goes to --lora"
    if len(names.known.keys() & keys) < len(keys) / 10:
        yield f"It does not seem to be a {type(skeleton).__name__}. Name its own model with --model"
    for variant, pattern in _VARIANTS.items():
        in_file, in_model = (any(re.search(pattern, key) for key in side) for side in (keys, names.shapes))
        if in_file != in_model:
            yield f"{'It' if in_file else 'The model'} is {variant}, and the other is not. Change --model"
    for blocks in family_of(skeleton).blocks:
        ours, theirs = len(getattr(skeleton, blocks, ())), _layer_count(keys, names, blocks)
        if ours != theirs:
            yield f"It has {theirs} layers in {blocks}, and the model has {ours}. Change --model"


def _layer_count(keys: Sequence[str], names: Names, blocks: str) -> int:
    """A tensor is in `blocks` if the same one of layer 0 is."""
    numbered = (match.groups() for key in keys if (match := re.fullmatch(r"(\D*)(\d+)(\..+)", key)))
    firsts = ((number, names.find(f"{start}0{end}")) for start, number, end in numbered)
    return len({number for number, first in firsts if first and first.targets[0].startswith(f"{blocks}.")})
