"""Outputs and gradients of the library beside the oracle's."""

import torch

from tests import oracle
from vsa_backend import video_sparse_attention
from vsa_backend.attention import attend, prepared
from vsa_backend.ops import group_tokens
from vsa_backend.ops.scores import select_tiles
from vsa_backend.ops.stages import Inputs, selection_of


def with_grads(function, inputs, grad):
    """The output, then the gradient of each input."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad.to(out.dtype))]


def errors(function, reference, inputs, grad=None):
    """Relative errors of the output and of each gradient, against `reference` in float64."""
    shape = function(*inputs).shape if grad is None else grad.shape
    grad = torch.randn(shape).to(inputs[0]) if grad is None else grad
    got, want = with_grads(function, inputs, grad), with_grads(reference, [x.double() for x in inputs], grad)
    return [oracle.relative_error(*pair) for pair in zip(got, want, strict=True)]


def assert_within(errors, tolerance):
    assert all(error <= tolerance for error in errors), errors


def with_selector(q, k, v, gate=None, **fields):
    """The route that an indexer takes: the selection is made outside the op."""
    return attend(Inputs(q=q, k=k, v=v, gate=gate, **fields), selector=select_tiles).out


def kept_mask(q, k, v, grid, top_k, mode, backend, **fields):
    """The library's own selection: near-tied tiles may swap with rounding, so selection is tested apart."""
    grid = () if mode == "grouped" else grid
    inputs = Inputs(q=q, k=k, v=v, grid=grid, mode=mode, top_k=top_k, backend=backend, **fields)
    return selection_of(prepared(inputs)).to_mask()


def direct_and_online(function, inputs, monkeypatch):
    """The result where the kernel may take the direct softmax, and where it may not. They round differently."""
    from vsa_backend.kernels.attention.softmax import DIRECT_LIMIT

    monkeypatch.setitem(DIRECT_LIMIT, torch.float16, 14)  # the interpreter has no bf16
    direct = function(*inputs)
    with monkeypatch.context() as patch:
        patch.setitem(DIRECT_LIMIT, inputs[0].dtype, 0)
        return direct, function(*inputs)


def attention_pair(inputs, grid, top_k, mode, backend, text_tokens=0, **text):
    """`video_sparse_attention` and its oracle as functions of q, k, v and, if there is one, the gate."""
    first = text_tokens if text.get("text_first") else 0
    video = slice(first, first + inputs[0].shape[1] - text_tokens)
    q, k, v = (x[:, video] for x in inputs[:3])
    order = group_tokens(q, k, backend=backend) if mode == "grouped" else None
    kept = kept_mask(q, k, v, grid, top_k, mode, backend, order=order)

    def ours(q, k, v, gate=None):
        return video_sparse_attention(
            q, k, v, grid, top_k=top_k, gate=gate, mode=mode, backend=backend, text_tokens=text_tokens, **text
        )

    def reference(q, k, v, gate=None):
        if mode == "grouped":
            return oracle.grouped_attention(q, k, v, order, kept, dtype=q.dtype, **text)
        return oracle.attention(q, k, v, grid, kept, gate=gate, mode=mode, dtype=q.dtype, **text)

    return ours, reference


def attention_errors(inputs, grid, top_k, mode, backend, **text):
    grad = torch.randn(inputs[0].shape).to(inputs[0])
    return errors(*attention_pair(inputs, grid, top_k, mode, backend, **text), inputs, grad)
