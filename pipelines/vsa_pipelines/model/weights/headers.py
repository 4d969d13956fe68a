"""What a safetensors or GGUF file holds, from its header. A tensor's data is read only when it is asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Any

import gguf
import torch
from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES, GGUFParameter, dequantize_gguf_tensor
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vsa_pipelines.console import UserError

# The dtypes that can be loaded, as the two formats spell them.
FLOATS = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8}  # with their bytes
FP8 = {"F8_E4M3", "F8_E5M2"}
GGUF_QUANTISED = {kind.name for kind in SUPPORTED_GGUF_QUANT_TYPES} - FLOATS.keys()


@dataclass(frozen=True)
class Entry:
    key: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    read: Callable[[], Tensor]
    full_precision: bool = False  # the file asks that this weight's products are not taken in FP8


@dataclass(frozen=True)
class Header:
    entries: list[Entry]
    metadata: dict[str, str]


def read_header(*paths: Path) -> Header:
    """Of one file, or of the shards of one model."""
    entries: list[Entry] = []
    metadata: dict[str, str] = {}
    for path in paths:
        try:
            if path.suffix.lower() == ".gguf":
                reader = gguf.GGUFReader(path)
                entries += [_gguf_entry(reader, tensor) for tensor in reader.tensors]
            else:
                file = safe_open(path, "pt")
                entries += [_safetensors_entry(file, key) for key in file.keys()]  # noqa: SIM118
                metadata |= file.metadata() or {}
        except (OSError, ValueError, IndexError, SafetensorError) as error:
            raise UserError(
                f"cannot load {path}, which must be complete and have safetensors or GGUF weights: {error}. "
                "Download it again."
            ) from error
    return Header(sorted(entries, key=lambda entry: entry.key), metadata)


def _safetensors_entry(file: Any, key: str) -> Entry:
    stored = file.get_slice(key)
    shape, dtype = tuple(stored.get_shape()), stored.get_dtype()
    return Entry(key, shape, dtype, math.prod(shape) * FLOATS.get(dtype, 1), partial(file.get_tensor, key))


def _gguf_entry(reader: gguf.GGUFReader, tensor: gguf.ReaderTensor) -> Entry:
    dtype = tensor.tensor_type.name

    def read() -> Tensor:
        data = torch.from_numpy(tensor.data.copy())
        if dtype in GGUF_QUANTISED:
            return GGUFParameter(data, quant_type=tensor.tensor_type)
        return data.view(torch.bfloat16) if dtype == "BF16" else data

    entry = Entry(tensor.name, tuple(tensor.shape.tolist()[::-1]), dtype, tensor.n_bytes, read)
    stated = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
    return entry if stated is None else _reshaped(entry, tuple(int(stated.parts[i][0]) for i in stated.data))


def unfolded(entry: Entry, shape: tuple[int, ...]) -> Entry:
    """In `shape`, if it differs from that only by joined axes. GGUF has at most four, and drops leading ones of 1."""
    theirs, ours = ({1, *accumulate(sizes, mul)} for sizes in (entry.shape, shape))
    return _reshaped(entry, shape) if theirs <= ours and math.prod(entry.shape) == math.prod(shape) else entry


def _reshaped(entry: Entry, shape: tuple[int, ...]) -> Entry:
    if math.prod(shape) != math.prod(entry.shape):
        raise ValueError(f"{entry.key} is {list(entry.shape)}, and is said to have been {list(shape)}")

    def read() -> Tensor:
        tensor = entry.read()
        if isinstance(tensor, GGUFParameter) and shape[-1] % gguf.GGML_QUANT_SIZES[tensor.quant_type][0] == 0:
            return tensor.reshape(*shape[:-1], -1)  # each row is still whole blocks of bytes
        return dequantize_gguf_tensor(tensor).reshape(shape)

    return replace(entry, shape=shape, read=read)
