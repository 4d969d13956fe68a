"""`--offload group`: blocks whose weights stay on the host, and reach the GPU while the block before them runs.

A block holds copies only while its forward runs. At any other time it has its own weights, so whatever loads, changes
or saves them needs to know nothing of this, and nothing is ever copied back.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from diffusers.hooks import HookRegistry
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from vsa_backend.models._internal import COMPONENTS, Placement, patch_of, placement_of
from vsa_pipelines.speedups import memory
from vsa_pipelines.speedups.copying import Copier, Copy
from vsa_pipelines.speedups.fused_linears import has_own_forward

BUFFERS = 3  # for the block that runs, the next one, and the last one, which the GPU may not have finished
WEIGHTS_MOVE = (
    "_vsa_weights_move"  # a block's attribute: whether addresses in its model change from pass to pass
)
_TABLE_ELEMENTS = 2**28  # only a layer over a whole vocabulary has so many


def stream(parts: Mapping[str, Any], device: torch.device, beside: Any = None) -> None:
    """Stream a pipeline's transformers and encoders, and move the rest of it to `device`.

    They take turns with each other, and with the model `beside`, which is streamed already.
    """
    room = _Room(Copier(device)) if beside is None else placement_of(beside).room
    for name, part in parts.items():
        if isinstance(part, nn.Module):
            Streamer(part, room, is_streamed(name)).attach()


def is_streamed(part: str) -> bool:
    return part in COMPONENTS or "encoder" in part or part == "connectors"


def streamed_modules(model: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """The blocks, which are the members of its outermost lists, and the vocabulary's tables."""
    blocks: list[nn.Module] = []
    tables: list[nn.Module] = []
    for child in model.children():
        if isinstance(model, nn.ModuleList) and type(child).forward is not nn.Module.forward:
            blocks.append(child)
        elif isinstance(child, nn.Embedding | nn.Linear) and child.weight.numel() >= _TABLE_ELEMENTS:
            tables.append(child)
        else:
            inner_blocks, inner_tables = streamed_modules(child)
            blocks += inner_blocks
            tables += inner_tables
    return list(dict.fromkeys(blocks)), list(dict.fromkeys(tables))


def blocks_to_keep(blocks: int, fitting: int) -> set[int]:
    """They are spread evenly, so that the others arrive while these run."""
    kept = blocks if fitting >= blocks else fitting - BUFFERS
    return {number * blocks // kept for number in range(kept)}


def next_to_copy(running: int, blocks: int, at_hand: Collection[int], repeats: bool) -> int | None:
    """If the pass `repeats`, its first blocks follow its last."""
    later = (number % blocks for number in range(running + 1, running + blocks if repeats else blocks))
    return next((number for number in later if number not in at_hand), None)


class _Room:
    """The GPU's memory, which the models of a pipeline have in turn."""

    def __init__(self, copier: Copier) -> None:
        self.copier = copier
        self.owner: Streamer | None = None

    def give_to(self, streamer: "Streamer") -> None:
        if self.owner not in (None, streamer):
            self.owner.drop_copies()
            torch.cuda.empty_cache()  # the next model's tensors have other sizes
        self.owner = streamer


class _Weights(NamedTuple):
    """A block's parameters and buffers, as they are now."""

    places: list[tuple[dict[str, Any], str]]
    tensors: list[Tensor]
    state: list[Any]  # differs once they have changed

    @classmethod
    def of(cls, block: nn.Module) -> "_Weights":
        found = cls([], [], [torch.is_grad_enabled()])
        for module in block.modules():
            if isinstance(module, BaseTunerLayer):
                if module.merged and module.disable_adapters:
                    module.unmerge()  # peft would do that in the call, to the copy alone
                found.state.append(tuple(module.merged_adapters))
            for owner in module._parameters, module._buffers:
                for name, tensor in owner.items():
                    if tensor is not None:
                        found.places.append((owner, name))
                        found.tensors.append(tensor)
                        found.state.append((id(tensor), tensor.is_inference() or tensor._version))
        return found

    def put(self, tensors: list[Tensor]) -> None:
        for (owner, name), tensor in zip(self.places, tensors, strict=True):
            owner[name] = tensor


class Streamer(Placement):
    """Of one model. Blocks that fit keep their copies for the length of a pipeline's call."""

    def __init__(self, model: nn.Module, room: _Room, is_streamed: bool = True) -> None:
        super().__init__(model, room.copier.device)
        self.room, self._is_streamed = room, is_streamed
        self._forwards: list[_StreamedForward] = []  # the blocks', and then the tables'
        self._block_count = 0
        self._copies: dict[int, tuple[_Weights, Copy]] = {}
        self._kept: set[int] = set()
        self._call: Any = None
        self._latest, self._is_going_back = -1, False  # the block that ran last, and whether in a backward
        self._planned_for = 0  # elements of the hidden states
        self._too_large = math.inf  # the same, when memory ran out

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copies": {}, "_call": None}

    def set_up(self) -> None:
        blocks, tables = streamed_modules(self.model) if self._is_streamed else ([], [])
        streamed, self._block_count = blocks + tables, len(blocks)
        for module, is_on_host in _pieces(self.model, set(streamed)):
            device = torch.device("cpu") if is_on_host else self.execution_device
            module._apply(lambda tensor, device=device: tensor.to(device), recurse=is_on_host)
        self._forwards = [_StreamedForward(self, number, module) for number, module in enumerate(streamed)]

    def take_down(self) -> None:
        self.drop_copies()
        for forward in self._forwards:
            forward.remove()
        self._forwards = []

    def make_room(self) -> None:
        self.room.give_to(self)

    def drop_copies(self) -> None:
        self._kept, self._planned_for = set(), 0
        self._drop_all_but()

    @torch.compiler.disable
    def fetch(self, number: int, inputs: tuple[Any, ...]) -> tuple[_Weights, list[Tensor]]:
        """A block's weights and their copies. The copy of the next block starts too."""
        self.make_room()
        patch = patch_of(self.model)
        call = None if patch is None else patch.thread.running.call
        # Between calls weights can change without a trace. Outside a pipeline's steps, each pass is a call.
        if call is not self._call or (call is None and number == 0):
            self.drop_copies()
            self._call = call
        elements = next((each.numel() for each in inputs if isinstance(each, Tensor)), 0)
        module = self._forwards[number].module
        if call is not None and elements > self._planned_for:
            self._plan(elements, is_fused=getattr(module, "replayer", None) is not None)
        vars(module)[WEIGHTS_MOVE] = len(self._kept) < self._block_count

        at_hand, ahead = self._kept & self._copies.keys(), None
        # Gradient checkpointing runs the blocks again, from the last to the first.
        self._is_going_back, self._latest = torch.is_grad_enabled() and 0 < number <= self._latest, number
        if self._is_going_back:
            ahead = number - 1
        elif number < self._block_count:
            ahead = next_to_copy(number, self._block_count, at_hand, repeats=call is not None)
        self._drop_all_but(number, ahead)
        weights, copy = self._copy_of(number)
        if ahead is not None and ahead not in self._copies:
            self._copy_of(ahead)
        if number not in self._kept:
            del self._copies[number]
        return weights, copy.ready()

    def after_failure(self, error: BaseException) -> None:
        if isinstance(error, torch.OutOfMemoryError) and self._kept:
            self._too_large = self._planned_for
        if not self._is_going_back:  # checkpointing ends each of those runs by an exception
            self.drop_copies()

    def _plan(self, elements: int, is_fused: bool) -> None:
        blocks = (_Weights.of(forward.module) for forward in self._forwards[: self._block_count])
        largest = max(sum(tensor.nbytes for tensor in block.tensors) for block in blocks)
        held = sum(copy.buffer.nbytes for _, copy in self._copies.values())
        room = memory.free_bytes(self.execution_device) + held
        room -= memory.pass_bytes(self.model, elements, is_fused)
        fitting = room // largest if elements < self._too_large else 0
        self._kept, self._planned_for = blocks_to_keep(self._block_count, fitting), elements

    def _copy_of(self, number: int) -> tuple[_Weights, Copy]:
        weights = _Weights.of(self._forwards[number].module)
        if number in self._copies and self._copies[number][0].state != weights.state:
            self._copies.pop(number)[1].abandon()
        if number not in self._copies:
            self._copies[number] = weights, self.room.copier.start(weights.tensors)
        return weights, self._copies[number][1]

    def _drop_all_but(self, *numbers: int | None) -> None:
        for number in self._copies.keys() - self._kept - set(numbers):
            self._copies.pop(number)[1].abandon()


def _pieces(module: nn.Module, streamed: set[nn.Module]) -> Iterator[tuple[nn.Module, bool]]:
    """Each streamed module as a whole, and each module outside them, with whether it is streamed."""
    yield module, module in streamed
    if module not in streamed:
        for child in module.children():
            yield from _pieces(child, streamed)


class _StreamedForward:
    """Lies outside a compiled forward, and inside diffusers' hooks, so a block that a cache skips is not copied."""

    def __init__(self, streamer: Streamer, number: int, module: nn.Module) -> None:
        self.streamer: Streamer | None = streamer
        self.number, self.module = number, module
        owner, name = _innermost_forward(module)
        self.__wrapped__: Callable[..., Any] = getattr(owner, name)
        setattr(owner, name, self)

    def remove(self) -> None:
        self.streamer = None  # in case other code has wrapped it since, and goes on calling it
        vars(self.module).pop(WEIGHTS_MOVE, None)
        owner, name = _innermost_forward(self.module)
        if getattr(owner, name) is self:
            setattr(owner, name, self.__wrapped__)

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.streamer is None:
            return self.__wrapped__(*args, **kwargs)
        try:
            weights, copies = self.streamer.fetch(self.number, (*args, *kwargs.values()))
            try:
                weights.put(copies)
                return self.__wrapped__(*args, **kwargs)
            finally:
                weights.put(weights.tensors)
        except BaseException as error:
            self.streamer.after_failure(error)
            raise


def _innermost_forward(module: nn.Module) -> tuple[Any, str]:
    """The object and the attribute that hold the forward which diffusers' hooks call in the end."""
    hooks = HookRegistry.check_if_exists_or_initialize(module).hooks if has_own_forward(module) else {}
    if not hooks:
        return module, "forward"
    functions = next(iter(hooks.values())).fn_ref
    return functions, "forward" if functions.original_forward is None else "original_forward"
