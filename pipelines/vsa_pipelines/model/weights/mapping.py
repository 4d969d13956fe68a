"""Large tensors as pages of their file: no copy is made, and a tensor that is dropped leaves nothing resident.

One mapping of the whole file would not do. Every page that was read would stay resident while any tensor lives, so
weights that are converted or pinned would be held twice. The system also refuses a mapping that exceeds its RAM.
"""

import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

# Each mapping holds a file descriptor, and a process may have as few as 256. So tensors that are kept share one.
WINDOW_BYTES = 512 << 20
# Smaller tensors are copied, so that a bias does not keep its whole window resident.
SMALLEST_MAPPED = 1 << 20


class Span(NamedTuple):
    start: int
    stop: int


class MappedFile:
    def __init__(self, path: Path, tensors: Iterable[Span]) -> None:
        self._path = path
        self._windows: dict[int, Span] = {}  # each covers the tensors that start in it
        for start, stop in sorted(tensors):
            first = self._windows.get(start // WINDOW_BYTES, Span(start, stop))
            self._windows[start // WINDOW_BYTES] = Span(first.start, stop)
        self._mappings: WeakValueDictionary[Span, mmap.mmap] = WeakValueDictionary()

    def read(self, span: Span, dtype: torch.dtype, keep: bool) -> Tensor:
        """Flat. `keep` says that the model will hold this very tensor. Writing to it leaves the file as it is."""
        size = span.stop - span.start
        if size == 0:
            return torch.empty(0, dtype=dtype)
        is_copied = size < SMALLEST_MAPPED or span.start % dtype.itemsize != 0
        mapped = self._windows[span.start // WINDOW_BYTES] if keep and not is_copied else span
        origin = mapped.start - mapped.start % mmap.ALLOCATIONGRANULARITY
        if (mapping := self._mappings.get(mapped)) is None:
            with self._path.open("rb") as file:
                mapping = mmap.mmap(
                    file.fileno(), mapped.stop - origin, access=mmap.ACCESS_COPY, offset=origin
                )
            self._mappings[mapped] = mapping
        data = torch.frombuffer(mapping, dtype=torch.uint8, count=size, offset=span.start - origin)
        return (data.clone() if is_copied else data).view(dtype)
