"""What each tensor of a LoRA file does to a model, whichever trainer wrote it. No tensor is passed over.

diffusers' converters are not used: they drop whole differences and some alphas, and expect every layer to be there.
"""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from vsa_backend.models._internal import GATES, adapters
from vsa_pipelines.model.weights.finding import PEFT_CONFIG, PEFT_WEIGHTS
from vsa_pipelines.model.weights.names import WRAPPERS, Names, Stored, without_prefix
from vsa_pipelines.text import read_json_object

LORA_LAYERS = (nn.Linear, nn.Conv2d, nn.Conv3d)

_INFIX = r"(\.\w+)?"  # peft's name for the adapter, as in lora_A.default.weight
# How a tensor's name ends: its role, and what to append to the rest of the name to get the tensor that it changes.
_ENDINGS = {
    rf"(lora_A|lora[._]down)({_INFIX}\.weight)?": ("down", ".weight"),
    rf"(lora_B|lora[._]up)({_INFIX}\.weight)?": ("up", ".weight"),
    rf"lora_B{_INFIX}\.bias": ("up's bias", ".weight"),
    rf"lora_magnitude_vector({_INFIX}\.weight)?": ("magnitude", ".weight"),  # DoRA, as peft writes it
    r"(lora_)?alpha": ("alpha", ".weight"),
    r"lora_rank": ("rank", ".weight"),  # from FastVideo, and says what the shapes say
    r"diff|w_norm": ("diff", ".weight"),
    r"diff_b|b_norm": ("diff", ".bias"),
    r"diff_m": ("diff", ".modulation"),
    r"diff_param": ("diff", ""),
    r"set_weight": ("set", ".weight"),
    r"set_param": ("set", ""),
    **{f"lokr_w{n}{half}": (f"lokr_w{n}{half}", ".weight") for n in "12" for half in ("", "_a", "_b")},
}
# kohya's names have _ for every dot. They begin with the trainer's mark, and then any wrappers of the model.
_FLATTENED = re.compile(
    rf"^(lora_unet|lora_transformer|lycoris|\w+?_lora)_+((?!transformer_blocks)({WRAPPERS})_+)*"
)
_WAN_IMAGE_BRANCH = re.compile(r"[._]([kv]_img|add_[kv]_proj|norm_added_k)\b|img_emb|image_embedder")
_BLOCK = re.compile(r"(\w*?blocks_(?:block)?)(\d+)")
_OTHER_METHODS = {
    r"\.hada_": "a LoHa, which is not supported",
    r"\.(dora_scale|magnitude)$": "a DoRA in kohya's or ai-toolkit's form, and only peft's form is supported",
    r"\.(oft|boft)_": "an OFT adapter, which is not supported",
    r"^(lora_te|text_encoder)": "a LoRA for a text encoder too, and only the transformer's can be loaded",
}


@dataclass
class Changes:
    """At a scale of 1, by diffusers' names. All but `lokr` are for tensors: "blocks.0.attn1.to_q.weight"."""

    factors: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # (down, up): adds up @ down
    magnitudes: dict[str, Tensor] = field(default_factory=dict)
    differences: dict[str, Tensor] = field(default_factory=dict)
    replacements: dict[str, Tensor] = field(default_factory=dict)
    lokr: dict[str, Tensor] = field(default_factory=dict)  # as peft names them
    unused: list[str] = field(default_factory=list)  # for the image input of Wan 2.1, which this model lacks


@dataclass
class _Group:
    """The tensors of a file that change one tensor of the model, by their roles."""

    stored: Stored
    stem: str
    keys: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def checked(self, role: str, *shapes: tuple[int, ...]) -> Tensor:
        if role not in self.tensors:
            raise ValueError(f"{next(iter(self.keys.values()))} has no {role} tensor to go with it")
        if (shape := tuple(self.tensors[role].shape)) not in shapes:
            raise ValueError(
                f"{self.keys[role]} has shape {shape}, and this model needs {shapes[0]}. "
                "The file seems to be for a model of another size"
            )
        return self.tensors[role]


def recorded_config(
    path: Path, metadata: Mapping[str, str], keys: Collection[str], part: str, model: Any
) -> dict[str, Any]:
    """The alphas that are stored apart from the tensors, as keywords of peft's `LoraConfig`."""
    if "lora_adapter_metadata" in metadata:  # diffusers
        config = dict(json.loads(metadata["lora_adapter_metadata"]))
        prefix = "connectors." if part == "connectors" else "transformer."
        return {key.removeprefix(prefix): value for key, value in config.items()}
    if path.name == PEFT_WEIGHTS and path.with_name(PEFT_CONFIG).is_file():
        return read_json_object(path.with_name(PEFT_CONFIG))
    if path.match(adapters.WEIGHTS_PATTERN) and path.with_name(adapters.MANIFEST).is_file():
        lora = read_json_object(path.with_name(adapters.MANIFEST))["transformers"]["transformer"]["lora"]
        return {"lora_alpha": lora["alpha"], "alpha_pattern": lora["other_alphas"]} if lora else {}
    if "alpha" in metadata and type(model).__name__.startswith("MiniMaxH3"):
        return {"lora_alpha": float(metadata["alpha"])}
    if "alpha" in metadata.get("lora_config", ""):  # finetrainers
        config = dict(json.loads(metadata["lora_config"]))
        return {"lora_alpha": config["alpha"]} | config if "alpha" in config else config
    # musubi-tuner's converter multiplies alpha into lora_A and lora_B, and copies the trainer's metadata.
    if "ss_network_module" in metadata and any(".lora_A" in key for key in keys):
        return {}
    # kohya's tools write "Dynamic" where the layers differ.
    numbers = {key: float(text) for key, text in metadata.items() if re.fullmatch(r"\d+(\.\d*)?", text)}
    for alpha, rank in ("lora_alpha", "lora_rank"), ("ss_network_alpha", "ss_network_dim"):
        if alpha in numbers:
            return {"lora_alpha": numbers[alpha], "trained_rank": numbers.get(rank)}
    return {}


def read_changes(tensors: Mapping[str, Tensor], config: Mapping[str, Any], model: Any) -> Changes:
    """Raises a ValueError that names a tensor which does not fit. The model and the tensors may be on "meta"."""
    names, changes = Names(model), Changes()
    for group in _groups(tensors, names, changes.unused):
        roles, stored = group.tensors.keys(), group.stored
        if GATES.owns(stored.targets[0]) and roles != {"set"}:
            raise ValueError(f"{group.stem} is a VSA gate, which a LoRA can only give whole, as set_weight")
        for role, whole in ("diff", changes.differences), ("set", changes.replacements):
            if role in roles:
                _add(whole, stored.split(group.checked(role, stored.shape)), group)
        if "set" in roles and len(roles) > 1:
            raise ValueError(f"{group.stem} is both replaced and changed")
        if any(role.startswith("lokr") for role in roles):
            _read_lokr(group, config, changes)
        if roles & {"down", "up", "up's bias", "magnitude"} or roles <= {"alpha", "rank"}:
            _read_factors(group, config, model, changes)
    _check_complete(changes, names)
    return changes


def _groups(tensors: Mapping[str, Tensor], names: Names, unused: list[str]) -> list[_Group]:
    flattened = {name.replace(".", "_"): stored for name, stored in names.known.items()}
    groups: dict[object, _Group] = {}
    for key, tensor in tensors.items():
        stem, role, appended = _parse(key, names)
        # "modulation.diff" is for a bare tensor, whose name does not end in ".weight".
        candidates = [stem + appended, stem] if appended == ".weight" else [stem + appended]
        if _FLATTENED.match(stem):
            found = [flattened.get(_flat(name)) for name in candidates]
        else:
            found = [names.find(name) for name in candidates]
        stored = next(filter(None, found), None)
        if stored is None and _WAN_IMAGE_BRANCH.search(stem) and _is_wan_with_no_image_branch(names):
            unused.append(key)
            continue
        if stored is None:
            raise ValueError(f"the model has no place for {key}. {_misfit(stem, tensors, flattened)}")
        group = groups.setdefault(stored.rows, _Group(stored, stem))
        if role in group.keys:
            raise ValueError(f"{group.keys[role]} and {key} are the same tensor under two names")
        if role not in ("alpha", "rank") and not tensor.is_floating_point():
            raise ValueError(f"{key} is stored as {tensor.dtype}. The file seems to be a quantised LoRA")
        group.keys[role], group.tensors[role] = key, tensor.float() if tensor.itemsize == 1 else tensor
    return list(groups.values())


def _parse(key: str, names: Names) -> tuple[str, str, str]:
    for ending, (role, appended) in _ENDINGS.items():
        if match := re.fullmatch(rf"(.+)\.(?:{ending})", key):
            return match[1], role, appended
    kinds = [kind for pattern, kind in _OTHER_METHODS.items() if re.search(pattern, key)]
    if stored := names.find(key):
        is_gate = GATES.owns(stored.targets[0]) and key.startswith("transformer.")
        kinds.append(
            "an adapter's weights: give its folder to --adapter"
            if is_gate
            else "a whole transformer: give it to --transformer"
        )
    raise ValueError(
        f"{key} is no tensor of a LoRA. The file seems to be {kinds[0] if kinds else 'something else'}"
    )


def _flat(name: str) -> str:
    return _FLATTENED.sub("", without_prefix(name), count=1).replace(".", "_")


def _is_wan_with_no_image_branch(names: Names) -> bool:
    """lightx2v's LoRAs for Wan 2.2 have tensors for 2.1's image branch, and it is usual to leave them out."""
    return "head.modulation" in names.known and "img_emb.proj.0.weight" not in names.known


def _misfit(stem: str, keys: Collection[str], flattened: Collection[str]) -> str:
    """What a file seems to be, from a name that the model lacks."""
    for pattern, kind in _OTHER_METHODS.items():
        if re.search(pattern, stem):
            return f"The file seems to be {kind}"
    if block := _BLOCK.match(_flat(stem)):
        theirs, ours = (_count_blocks(block[1], names) for names in (map(_flat, keys), flattened))
        if 0 < ours < theirs:
            return f"The file is for a model with at least {theirs} layers, and this one has {ours}"
    return f"The file seems to be for {'Wan VACE' if 'vace_' in stem else 'another model'}"


def _count_blocks(kind: str, names: Iterable[str]) -> int:
    blocks = filter(None, map(_BLOCK.match, names))
    return max((int(block[2]) + 1 for block in blocks if block[1] == kind), default=0)


def _add(changes: dict[str, Any], more: Mapping[str, Any], group: _Group) -> None:
    if twice := changes.keys() & more.keys():
        raise ValueError(f"{group.stem} changes {min(twice)}, and so does another tensor")
    changes |= more


def _read_factors(group: _Group, config: Mapping[str, Any], model: Any, changes: Changes) -> None:
    stored, roles = group.stored, group.tensors.keys()
    outputs, *inputs = stored.shape
    layer = model.get_submodule(stored.targets[0].rpartition(".")[0])
    if not isinstance(layer, LORA_LAYERS):
        raise ValueError(f"{group.stem} has low-rank factors, and is no linear or convolution layer")
    rank = max((1, *group.tensors["down"].shape[:1])) if "down" in roles else 1
    down = group.checked("down", (rank, *inputs), (rank, math.prod(inputs))).flatten(1)
    up = group.checked("up", (outputs, rank), (outputs, rank) + (1,) * (len(inputs) - 1)).flatten(1)
    if stored.name.endswith("qkv_proj.weight") and ".default." in group.keys["up"]:
        # DiffSynth runs H3 as it was released, with q, k and v side by side for each head.
        up = up.unflatten(0, (model.config.num_attention_heads, 3, -1)).transpose(0, 1).flatten(0, 2)
    strength = _strength(group, rank, config)
    if strength is not None:
        up = up.float() * strength
    _add(changes.factors, {name: (down, rows) for name, rows in stored.split(up).items()}, group)
    if "up's bias" in roles:
        bias = group.checked("up's bias", (outputs,)).float() * (1 if strength is None else strength)
        biases = {name.removesuffix("weight") + "bias": rows for name, rows in stored.split(bias).items()}
        _add(changes.differences, biases, group)
    if "magnitude" in roles:
        _add(changes.magnitudes, stored.split(group.checked("magnitude", (outputs,))), group)


def _strength(group: _Group, rank: int, config: Mapping[str, Any]) -> Tensor | float | None:
    """alpha / rank. None where the file has no alpha, which all programs take to equal the rank."""
    if "alpha" in group.tensors:
        return group.checked("alpha", (), (1,)).float() / rank
    if "lora_alpha" not in config:
        return None
    rank = config.get("trained_rank") or rank  # a layer that was cut to fewer ranks keeps its strength
    alphas = config.get("alpha_pattern") or {}
    alpha = alphas.get(get_pattern_key(alphas, without_prefix(group.stem)), config["lora_alpha"])
    return float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _read_lokr(group: _Group, config: Mapping[str, Any], changes: Changes) -> None:
    """The Kronecker product of w1 and w2, each whole or in two factors. Only factors are scaled by alpha."""
    (name, *others), tensors = group.stored.rows, {k: v for k, v in group.tensors.items() if "lokr" in k}
    if others:
        raise ValueError(f"{group.stem} has a LoKr on a fused layer, which cannot be split for diffusers")
    sizes, rank = [], None
    for w in "lokr_w1", "lokr_w2":
        parts = [tensors[role] for role in sorted(tensors) if role.startswith(w)]
        is_whole = w in tensors
        if len(parts) != (1 if is_whole else 2) or any(part.ndim != 2 for part in parts):
            raise ValueError(f"{group.stem} is a LoKr with no usable {w}")
        sizes.append((len(parts[0]), parts[-1].shape[1]))
        rank = rank if is_whole else len(parts[1])
    if (shape := tuple(map(math.prod, zip(*sizes, strict=True)))) != group.stored.shape:
        raise ValueError(
            f"{group.stem} is a LoKr of shape {shape}, and this model needs {group.stored.shape}"
        )
    if rank and (strength := _strength(group, rank, config)) is not None:
        tensors[min(tensors)] = tensors[min(tensors)].float() * strength
    changes.lokr |= {name.name.removesuffix("weight") + role: tensor for role, tensor in tensors.items()}


def _check_complete(changes: Changes, names: Names) -> None:
    whole = [*changes.differences, *(name for name in changes.replacements if not GATES.owns(name))]
    if changes.lokr and (mixed := [*changes.factors, *whole]):
        raise ValueError(f"it is a LoKr that also changes {mixed[0]} in another way")
    if changes.magnitudes and (mixed := [*changes.factors.keys() - changes.magnitudes.keys(), *whole]):
        raise ValueError(f"it is a DoRA that changes {min(mixed)} with no magnitude")
    gates = {name for name in names.shapes if GATES.owns(name)}
    if gates & changes.replacements.keys() and (missing := gates - changes.replacements.keys()):
        raise ValueError(f"it has VSA gates, but lacks {min(missing)}")
