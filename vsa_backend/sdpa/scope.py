"""What `sparse_sdpa` knows of the code inside it: whether a call was sparse, and whether it will be recomputed.

A checkpoint runs its function again in the backward, where PyTorch has switched off every function mode, even if
`backward()` is called inside one. Only a context that the function itself enters is there the second time. So a
sparse call is refused if a checkpoint began after its context did.
"""

from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

_RECOMPUTED = (
    "A checkpoint began inside sparse_sdpa, so the backward would recompute this attention dense. Enter the context "
    "inside the checkpoint instead: block.forward = sparse_sdpa(...)(block.forward) for each block. For inference, "
    "switch checkpointing off or use torch.inference_mode(). Saved-tensor hooks and the forward of an "
    "autograd.Function count as checkpoints, since checkpoints are made of them"
)


@dataclass
class Scope:
    """One stay in a context, with the signs of a checkpoint that were already there at its start."""

    outer: "Scope | None" = None
    hooks: object = None
    in_function: bool = False
    attended: bool = False


# Compiled code reads this as it runs. A graph may run in many scopes, and may not write to Python objects inside a
# checkpoint.
_CURRENT: ContextVar[Scope | None] = ContextVar("sparse_sdpa", default=None)


def open_scope() -> None:
    _CURRENT.set(Scope(_CURRENT.get(), _saved_tensor_hooks(), _in_autograd_function()))


def close_scope() -> bool:
    """Whether it had a sparse call."""
    scope = _CURRENT.get() or Scope()
    _CURRENT.set(scope.outer)
    return scope.attended


def admit_sparse_call(query: Tensor) -> None:
    """Count the call, or raise if it would be recomputed outside its context."""
    if torch.compiler.is_compiling():
        # The assertion keeps the op in the graph.
        torch._assert_async(_admit_as_the_graph_runs(query.detach(), torch.is_grad_enabled()), _RECOMPUTED)
    else:
        _admit(_in_autograd_function())


def _admit(in_function: bool) -> None:
    scope = _CURRENT.get() or Scope()
    if _saved_tensor_hooks() != scope.hooks or (in_function and not scope.in_function):
        raise RuntimeError(_RECOMPUTED)
    scope.attended = True


@torch.library.custom_op("vsa::admit_sparse_call", mutates_args=())
def _admit_as_the_graph_runs(query: Tensor, with_gradients: bool) -> Tensor:
    """A graph with gradients is itself an autograd.Function. A reentrant checkpoint's first run has none."""
    _admit(_in_autograd_function() and not with_gradients)
    return query.new_ones((), dtype=torch.bool)


@_admit_as_the_graph_runs.register_fake
def _(query: Tensor, with_gradients: bool) -> Tensor:
    return query.new_empty((), dtype=torch.bool)


def _saved_tensor_hooks() -> object:
    """Each checkpoint that is not reentrant sets its own."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def _in_autograd_function() -> bool:
    """As in a reentrant checkpoint. Such a forward switches off forward-mode gradients, which `no_grad` does not."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
