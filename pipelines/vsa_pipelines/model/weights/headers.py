"""What a safetensors or GGUF file holds, from its header. A tensor's data is read only when it is asked for."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from pathlib import Path

import gguf
import torch
from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES, GGUFParameter, dequantize_gguf_tensor
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vsa_pipelines.console import UserError
from vsa_pipelines.model.weights.mapping import MappedFile, Span

# The dtypes that can be loaded, as the two formats spell them.
FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
TORCH_DTYPES = FLOATS | FP8 | {"I8": torch.int8, "U8": torch.uint8}
GGUF_QUANTISED = {kind.name for kind in SUPPORTED_GGUF_QUANT_TYPES} - FLOATS.keys()


@dataclass(frozen=True)
class Entry:
    key: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    read: Callable[..., Tensor]  # takes `keep`, as `MappedFile.read` does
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
            header = _gguf_header(path) if path.suffix.lower() == ".gguf" else _safetensors_header(path)
        except (OSError, ValueError, IndexError, SafetensorError) as error:
            raise UserError(
                f"cannot load {path}, which must be complete and have safetensors or GGUF weights: {error}. "
                "Download it again."
            ) from error
        entries += header.entries
        metadata |= header.metadata
    return Header(sorted(entries, key=lambda entry: entry.key), metadata)


def _safetensors_header(path: Path) -> Header:
    """The library checks the header, and does not tell where a tensor lies."""
    checked = safe_open(path, "pt", backend="pread")
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        stored = json.loads(stream.read(length))
    metadata = stored.pop("__metadata__", None) or {}
    spans = {key: Span(*(8 + length + offset for offset in x["data_offsets"])) for key, x in stored.items()}
    file = MappedFile(path, spans.values())

    def entry(key: str) -> Entry:
        shape, dtype, span = tuple(stored[key]["shape"]), stored[key]["dtype"], spans[key]

        def read(keep: bool = False) -> Tensor:
            if dtype not in TORCH_DTYPES:
                return checked.get_tensor(key)
            return file.read(span, TORCH_DTYPES[dtype], keep).view(shape)

        return Entry(key, shape, dtype, span.stop - span.start, read)

    return Header([entry(key) for key in stored], metadata)


def _gguf_header(path: Path) -> Header:
    reader = gguf.GGUFReader(path)
    if reader.byte_order != "I":
        raise ValueError("its byte order is not this machine's")
    spans = [Span(tensor.data_offset, tensor.data_offset + int(tensor.n_bytes)) for tensor in reader.tensors]
    file = MappedFile(path, spans)
    return Header(
        [_gguf_entry(reader, x, file, span) for x, span in zip(reader.tensors, spans, strict=True)], {}
    )


def _gguf_entry(reader: gguf.GGUFReader, tensor: gguf.ReaderTensor, file: MappedFile, span: Span) -> Entry:
    dtype = tensor.tensor_type.name

    def read(keep: bool = False) -> Tensor:
        data = file.read(span, TORCH_DTYPES.get(dtype, torch.uint8), keep).view(*tensor.data.shape[:-1], -1)
        return GGUFParameter(data, quant_type=tensor.tensor_type) if dtype in GGUF_QUANTISED else data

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

    def read(keep: bool = False) -> Tensor:
        tensor = entry.read(keep)
        if isinstance(tensor, GGUFParameter) and shape[-1] % gguf.GGML_QUANT_SIZES[tensor.quant_type][0] == 0:
            return tensor.reshape(*shape[:-1], -1)  # each row is still whole blocks of bytes
        return dequantize_gguf_tensor(tensor).reshape(shape)

    return replace(entry, shape=shape, read=read)
