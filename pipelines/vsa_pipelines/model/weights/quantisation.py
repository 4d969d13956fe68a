"""How files and folders state that their weights are quantised, and which of those forms are read."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from diffusers.quantizers.quantization_config import QuantizationMethod as DiffusersMethod
from transformers.utils.quantization_config import QuantizationMethod as TransformersMethod

from vsa_pipelines.console import UserError
from vsa_pipelines.model.weights.comfy import COMFY_QUANTISED, FORMATS, take_weight
from vsa_pipelines.model.weights.headers import FLOATS, FP8, GGUF_QUANTISED, Entry, Header
from vsa_pipelines.model.weights.names import without_prefix

SCALE = re.compile(r"\.(scale_weight|weight_scale)$")  # the weight is the stored one times this
# ComfyUI's notes on the format, and the scales of a layer's input, which only NVFP4 uses.
NOTE = re.compile(r"(^|\.)(scaled_fp8|comfy_quant|scale_input|input_scale)$")

_NVFP4 = re.compile(r"nvfp4|\.weight_scale_2$|\.weight_global_scale$")
_FP8_FORMATS = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_ADVICE = (
    "Use a release in bf16, fp16, FP8 with a scale for each tensor or row, GGUF, or ComfyUI's INT8 or NVFP4."
)


def library_reads(config: Mapping[str, Any], library: str, name: str) -> bool:
    """Whether a part's config names a quantiser of diffusers or transformers, such as bitsandbytes."""
    stated = config.get("quantization_config")
    if not stated:
        return False
    method = "NVFP4" if _NVFP4.search(str(stated).lower()) else stated.get("quant_method", "bitsandbytes")
    methods = TransformersMethod if library == "transformers" else DiffusersMethod
    is_known = method in [known.value for known in methods]
    if not is_known and method != "fp8":
        raise _unread(name, method, "quantization_config in its config.json")
    return is_known


def checked_entries(header: Header, name: str) -> list[Entry]:
    """Raises on forms that are not read. A weight in INT8 or NVFP4 becomes one entry together with its scales."""
    notes, entries = _comfyui_notes(header, name), {entry.key: entry for entry in header.entries}
    for entry in header.entries:
        layer, _, kind = without_prefix(entry.key).rpartition(".")
        if kind != "weight" or layer not in notes:
            continue
        note = notes[layer]
        if (form := note["format"]) in FORMATS:
            entries[entry.key] = take_weight(entries, entry.key, note, name)
        elif form not in _FP8_FORMATS or note.get("convrot"):
            raise _unread(name, form.upper() + (" with ConvRot" if note.get("convrot") else ""), layer)
        else:
            entry = _as_fp8(entry, form) if entry.dtype == "U8" else entry
            entries[entry.key] = replace(entry, full_precision=bool(note.get("full_precision_matrix_mult")))
    if packed := next(filter(_NVFP4.search, entries), None):
        raise _unread(name, "NVFP4", packed)
    return list(entries.values())


def check_weight(weight: Entry, scale: Entry | None, file_is_scaled: bool, name: str) -> None:
    if weight.dtype not in {*FLOATS, *FP8, *GGUF_QUANTISED, *COMFY_QUANTISED}:
        raise _unread(name, re.sub(r"^I(?=\d)", "INT", weight.dtype), weight.key)
    if scale is None:
        if (
            file_is_scaled
            and weight.dtype in FP8
            and len(weight.shape) == 2
            and weight.key.endswith(".weight")
        ):
            raise UserError(f"{name} has FP8 weights with scales, and lacks the scale of {weight.key}.")
        return
    rows = weight.shape[0]
    if scale.dtype not in FLOATS or (math.prod(scale.shape) != 1 and scale.shape not in [(rows,), (rows, 1)]):
        raise _unread(name, "blocks with a scale for each", f"{scale.key}, {scale.dtype} {list(scale.shape)}")
    if weight.dtype not in FP8 and not scale.read().eq(1).all():
        raise UserError(
            f"{name} has {scale.key} beside a weight in {weight.dtype}, not FP8, and nothing says whether that "
            "weight is scaled already. Use the file that it was converted from."
        )


def refuse_scales(header: Header, name: str) -> None:
    """For a part that its library loads, which would leave the scales unread."""
    for entry in header.entries:
        if SCALE.search(entry.key):
            raise UserError(
                f"{name} has scaled weights ({entry.key}), and only a transformer's are read. "
                "Take this part from the model's bf16 release."
            )
    checked_entries(header, name)


def _comfyui_notes(header: Header, name: str) -> dict[str, dict[str, Any]]:
    """Each layer's format and options. They are JSON in the metadata, or beside each weight."""
    place = "_quantization_metadata"
    try:
        layers = json.loads(header.metadata[place])["layers"] if place in header.metadata else {}
        for entry in header.entries:
            if entry.key.endswith(".comfy_quant"):
                place = entry.key
                layers[place.removesuffix(".comfy_quant")] = json.loads(bytes(entry.read().tolist()))
        return {without_prefix(layer): _note(stated) for layer, stated in layers.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{name} is damaged: {place} does not state a format ({error!r}).") from error


def _note(stated: Any) -> dict[str, Any]:
    """Options may lie beside the format, or under `params`."""
    note = {"format": stated} if isinstance(stated, str) else stated.get("params", {}) | stated
    return note | {"format": note["format"].lower()}


def _as_fp8(entry: Entry, form: str) -> Entry:
    """ComfyUI may store an FP8 weight as bytes."""
    dtype = _FP8_FORMATS[form]
    return replace(entry, dtype=dtype, read=lambda keep=False: entry.read(keep).view(FP8[dtype]))


def _unread(name: str, form: str, evidence: str) -> UserError:
    return UserError(f"{name} is quantised in {form} ({evidence}), which is not read. {_ADVICE}")
