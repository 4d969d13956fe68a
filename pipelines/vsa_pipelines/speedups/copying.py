"""Copying weights to the GPU while it computes.

Only pinned memory can be copied at the bus's full speed, and pinning a whole model is slow and takes its size again.
So a thread passes the weights through a small pinned ring, and they may stay mapped from their file.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from diffusers.quantizers.gguf.utils import GGUFParameter
from torch import Tensor, nn

_SLOTS, _SLOT_BYTES = 4, 2**25
_ALIGNMENT = 512  # that of PyTorch's allocator, so that libraries choose the same kernels


@dataclass(frozen=True)
class Copy:
    """Weights on their way to the device, side by side in one buffer."""

    weights: list[Tensor]
    buffer: Tensor
    arrival: Future[Any]  # of an event, once the last part is queued

    def ready(self) -> list[Tensor]:
        """The weights, for any work that the current stream is given from now on."""
        event = self.arrival.result()
        if self.buffer.is_cuda:
            stream = torch.cuda.current_stream(self.buffer.device)
            stream.wait_event(event)
            self.buffer.record_stream(stream)  # once freed, it is not reused until that work is done
        return self.weights

    def abandon(self) -> None:
        """Afterwards the thread does not read the weights on the host."""
        if not self.arrival.cancel():
            wait([self.arrival])


class Copier:
    """Has a stream and a thread of its own. A CPU takes the same steps, with streams and events that do nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device, is_cuda = device, device.type == "cuda"
        self._backend: Any = torch.cuda if is_cuda else torch.cpu
        # PyTorch deals out the same few streams of each priority, and a graph may be recorded on an ordinary one.
        self._stream: Any = torch.cuda.Stream(device, priority=-1) if is_cuda else torch.cpu.Stream()
        with self._backend.stream(self._stream):
            slots = torch.empty(_SLOTS, _SLOT_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
        self._ring = deque((slot, self._backend.Event()) for slot in slots)
        use_stream = partial(self._backend.set_stream, self._stream) if is_cuda else None  # and its device
        self._thread = ThreadPoolExecutor(1, initializer=use_stream)

    def __reduce__(self) -> tuple[Any, ...]:
        return Copier, (self.device,)

    def start(self, weights: Sequence[Tensor]) -> Copy:
        """The copy begins when the device has done the work that it has now, so copies cannot pile up ahead of it."""
        sources = [_bytes_of(weight) if self._can_pack(weight) else None for weight in weights]
        sizes = (0 if source is None else source.nbytes + -source.nbytes % _ALIGNMENT for source in sources)
        *offsets, total = accumulate(sizes, initial=0)
        # Each stream has its own pool, so buffers do not split the memory that the activations will reuse.
        with self._backend.stream(self._stream):
            buffer = torch.empty(total, dtype=torch.uint8, device=self.device)
        copies, pieces = [], []
        for weight, source, offset in zip(weights, sources, offsets, strict=True):
            if source is None:
                copies.append(weight.to(self.device))
            else:
                copies.append(_like(weight, buffer[offset : offset + source.nbytes]))
                pieces.append((offset, source))
        begin = self._backend.Event()
        begin.record(self._backend.current_stream(self.device))
        return Copy(copies, buffer, self._thread.submit(self._send, pieces, buffer, begin))

    def _can_pack(self, weight: Tensor) -> bool:
        """Any other weight moves by its own `to`, while the device waits."""
        return (
            self.device.type in ("cuda", "cpu")
            and type(weight) in (Tensor, nn.Parameter, GGUFParameter)
            and weight.is_cpu
            and weight.is_contiguous()
            and not (weight.requires_grad and torch.is_grad_enabled())
        )

    @torch.inference_mode()  # the caller may have made the buffer in that mode
    def _send(self, pieces: list[tuple[int, Tensor]], buffer: Tensor, begin: Any) -> Any:
        begin.wait(self._stream)
        for start in range(0, buffer.nbytes, _SLOT_BYTES):
            end = min(start + _SLOT_BYTES, buffer.nbytes)
            self._ring.rotate()
            slot, sent = self._ring[0]
            sent.synchronize()
            for offset, source in pieces:
                first, last = max(start, offset), min(end, offset + source.nbytes)
                if first < last:
                    slot[first - start : last - start].copy_(source[first - offset : last - offset])
            buffer[start:end].copy_(slot[: end - start], non_blocking=True)
            sent.record(self._stream)
        arrived = self._backend.Event()
        arrived.record(self._stream)
        return arrived


def _bytes_of(weight: Tensor) -> Tensor:
    plain = weight.as_tensor() if isinstance(weight, GGUFParameter) else weight
    return plain.detach().as_strided((plain.numel(),), (1,)).view(torch.uint8)


def _like(weight: Tensor, memory: Tensor) -> Tensor:
    values = memory.view(weight.dtype).view(weight.shape)
    if isinstance(weight, GGUFParameter):
        return GGUFParameter(values, quant_type=weight.quant_type)
    return nn.Parameter(values, weight.requires_grad) if isinstance(weight, nn.Parameter) else values
