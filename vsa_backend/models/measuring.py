"""Measuring, as a model runs, how far each layer's attention is from dense."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vsa_backend.models.families import PIPELINES, transformers_of
from vsa_backend.models.patch import Patch, require_patch

_Calls = dict[tuple[int | None, int], Tensor]  # by step and layer: `error_and_share`, joined along the batch


class LayerError(NamedTuple):
    """One layer at one step, over all its samples and forwards. An error is one head's relative L2 error."""

    step: int | None  # None outside a pipeline's loop
    layer: int
    error: float  # the mean
    share_kept: float  # of the tile pairs
    worst_error: float
    worst_head: int


@contextmanager
def measure_error(pipe_or_transformer: Any) -> Iterator[list[LayerError]]:
    """Compare every video layer with dense attention, on a sample of its queries, in this thread's forwards inside.

    Nothing waits for the GPU until the context ends. Forwards with gradients, and those in `dense_baseline`, are not
    measured. With Ulysses every rank must enter it, and each gets the figures of all heads.

    Args:
        pipe_or_transformer: a model after `apply_vsa`, compiled or not.

    Returns:
        A context manager. It yields a list, which is filled when it ends with a row for each step and layer that
        ran: `step`, `layer`, the heads' mean `error` and `share_kept`, and `worst_error` with its `worst_head`.

    Raises:
        ValueError: if `apply_vsa` was not called on the model, or this thread is measuring it already.

    Example:
        >>> apply_vsa(pipe, tolerance=0.05)
        >>> with measure_error(pipe) as rows:
        ...     video = pipe("a fox", height=64, width=64, num_frames=17, num_inference_steps=2).frames
        >>> [(row.step, row.layer) for row in rows]
        [(0, 0), (0, 1), (1, 0), (1, 1)]
    """
    calls: _Calls = {}
    rows: list[LayerError] = []
    with ExitStack() as stack:
        for name, transformer in transformers_of(pipe_or_transformer).items():
            patch = require_patch(transformer)
            running = patch.thread.running
            if running.measuring:
                raise ValueError(
                    "measure_error is already measuring this model: use the outer context's rows"
                )
            running.measuring = True
            stack.callback(setattr, running, "measuring", False)
            # On torch.compile's wrapper, if there is one, so that the hook lies outside the graph.
            called = (
                getattr(pipe_or_transformer, name)
                if isinstance(pipe_or_transformer, PIPELINES)
                else pipe_or_transformer
            )
            stack.enter_context(called.register_forward_pre_hook(partial(_discard, patch)))
            stack.enter_context(called.register_forward_hook(partial(_collect, patch, calls)))
        yield rows
    rows += _read(calls)


@torch.compiler.disable
def _discard(patch: Patch, *_: object) -> None:
    """A forward that was cut short, as by Ctrl-C, has left the figures of its first layers."""
    if patch.thread.running.measuring:
        for attn in patch.layers:
            if getattr(attn.processor, "_measured", ()):
                attn.processor._measured = ()


@torch.compiler.disable
def _collect(patch: Patch, calls: _Calls, *_: object) -> None:
    """A layer leaves its figures on its processor. Were it to name its step or number, each would compile apart."""
    running = patch.thread.running
    if not running.measuring:  # another thread's forward
        return
    step = None if running.step is None else running.step.number
    for layer, attn in enumerate(patch.layers):
        if measured := getattr(attn.processor, "_measured", ()):
            earlier = [calls[step, layer]] if (step, layer) in calls else []
            calls[step, layer] = torch.cat([*earlier, *measured], 1)
            attn.processor._measured = ()


def _read(calls: _Calls) -> list[LayerError]:
    if not calls:
        return []
    places = sorted(calls, key=lambda place: (place[0] is None, place))
    figures = [_summarise(*calls[place]) for place in places]
    values = torch.stack([row.to(figures[0].device) for row in figures]).tolist()
    return [
        LayerError(*place, error, share, worst, int(head))
        for place, (error, share, worst, head) in zip(places, values, strict=True)
    ]


def _summarise(errors: Tensor, shares: Tensor) -> Tensor:
    """Both are [samples, heads]."""
    worst, head = errors.amax(0).max(0)
    return torch.stack([errors.mean(), shares.mean(), worst, head])
