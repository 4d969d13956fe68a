"""Defining an attention op and its backward, with inputs and outputs that are read by name."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from vsa_backend.ops.backend import without_autocast

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[int]: "SymInt[]",
    int: "SymInt",
    bool: "bool",
    str: "str",
}


def define_op(
    name: str, inputs: Any, outputs: Any, forward: Callable, backward: Callable, fake: Callable
) -> Callable[..., tuple[Tensor, ...]]:
    """Register `vsa::name` and `vsa::name_backward`, and return the former. Both run with autocast off.

    Args:
        inputs, outputs: NamedTuple classes, whose fields are the schema, tensors first. The first two outputs are the
            result and its log-sum-exp. The others have no gradient.
        forward, fake: from `inputs` to `outputs`. `fake` gives only their shapes.
        backward: from the result's gradient, the log-sum-exp's or None, `outputs` and `inputs` to a record with a
            gradient under the name of each float tensor among the inputs.
    """
    count = len(outputs._fields)
    tensors = sum(kind in (Tensor, Tensor | None) for kind in inputs.__annotations__.values())

    def run_forward(*arguments: Any) -> tuple[Tensor, ...]:
        with without_autocast(arguments[0].device):
            return tuple(forward(inputs(*arguments)))

    def run_backward(grad: Tensor, grad_lse: Tensor | None, *arguments: Any) -> list[Tensor]:
        given = inputs(*arguments[count:])
        with without_autocast(grad.device):
            grads = backward(grad, grad_lse, outputs(*arguments[:count]), given)
        return [getattr(grads, name) for name, x in given._asdict().items() if _is_float(x)]

    def save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*output, *inputs[:tensors])
        ctx.constants = inputs[tensors:]
        ctx.mark_non_differentiable(*output[2:])
        ctx.set_materialize_grads(False)

    def differentiate(
        ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if grad is None and grad_lse is not None:
            grad = torch.zeros_like(saved[0])
        grads = iter([] if grad is None else backward_op(grad, grad_lse, *saved, *ctx.constants))
        by_tensor = [next(grads, None) if _is_float(x) else None for x in saved[count:]]
        return *by_tensor, *[None] * len(ctx.constants)

    takes, gives = _schema(inputs), _schema(outputs)
    op = torch.library.custom_op(
        f"vsa::{name}", run_forward, mutates_args=(), schema=f"({takes}) -> ({gives})"
    )
    backward_op = torch.library.custom_op(
        f"vsa::{name}_backward",
        run_backward,
        mutates_args=(),
        schema=f"(Tensor grad, Tensor? grad_lse, {gives}, {takes}) -> Tensor[]",
    )
    op.register_fake(lambda *arguments: tuple(fake(inputs(*arguments))))
    backward_op.register_fake(lambda grad, grad_lse, *arguments: empty_gradients(*arguments[count:]))
    op.register_autograd(differentiate, setup_context=save)
    return op


def _is_float(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.is_floating_point()


def empty_gradients(*arguments: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments if _is_float(x)]


def _schema(fields: Any) -> str:
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields.__annotations__.items())
