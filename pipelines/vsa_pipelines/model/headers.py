"""What a safetensors or GGUF file holds, from its header. A tensor's data is read only when it is asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES, GGUFParameter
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
                entries += map(_gguf_entry, gguf.GGUFReader(path).tensors)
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


def _gguf_entry(tensor: gguf.ReaderTensor) -> Entry:
    dtype = tensor.tensor_type.name

    def read() -> Tensor:
        data = torch.from_numpy(tensor.data.copy())
        if dtype in GGUF_QUANTISED:
            return GGUFParameter(data, quant_type=tensor.tensor_type)
        return data.view(torch.bfloat16) if dtype == "BF16" else data

    return Entry(tensor.name, tuple(tensor.shape.tolist()[::-1]), dtype, tensor.n_bytes, read)
