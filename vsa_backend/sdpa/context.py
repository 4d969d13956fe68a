"""`sparse_sdpa`: sparse attention for any PyTorch model."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.nn.functional import multi_head_attention_forward, scaled_dot_product_attention

from vsa_backend.attention import DENSE_WINS_BELOW, video_sparse_attention
from vsa_backend.fallback import dense_warning, slow_reason_for
from vsa_backend.notices import Notices
from vsa_backend.ops.backend import check_backend
from vsa_backend.precision import read_precision
from vsa_backend.sdpa.mode import ReplacedSdpa, obstacle
from vsa_backend.sdpa.multihead import multi_head_attention
from vsa_backend.sdpa.scope import admit_sparse_call, close_scope, open_scope
from vsa_backend.selection import budget_of, in_millionths

# An additive mask hides a key with -inf, the dtype's least value, or -10,000 as bf16 rounds it.
_HIDDEN = -9000
_KEEP_DENSE = "To keep it dense, leave it outside the context, or put it inside sparse_sdpa(sparsity=0)"
_BAD_MASK = (
    "sparse_sdpa cannot honour this attention mask. A mask may only hide keys among the `text_tokens`, the same "
    f"ones for every query and head. {_KEEP_DENSE}"
)


def sparse_sdpa(
    *,
    sparsity: float | None = None,
    tolerance: float | None = None,
    precision: str = "native",
    backend: str = "auto",
    min_tokens: int = DENSE_WINS_BELOW["grouped"],
    text_tokens: int = 0,
    text_first: bool = False,
) -> "SparseSdpa":
    """Inside this, long calls of `scaled_dot_product_attention` and `nn.MultiheadAttention` run in `grouped` mode.

    It holds for the thread that enters it. With checkpointing, enter it inside the checkpointed function, which is
    what `block.forward = sparse_sdpa(...)(block.forward)` does.

    Args:
        sparsity: the share of tiles dropped, 0.875 by default.
        tolerance: in place of `sparsity`, the relative L2 error that each head may have.
        precision: "int8" attends in INT8 and FP8, for inference.
        backend: "triton", "torch", or "auto" for Triton on a GPU. Where its kernels cannot run there, "auto"
            leaves the call dense, and warns.
        min_tokens: a call with fewer queries or fewer keys than this is left as it is.
        text_tokens: how many of a long call's queries and keys are text. They see, and are seen by, every token.
        text_first: whether the text comes before the other tokens.

    Returns:
        A context manager that is also a decorator. It warns if it is left with no sparse call made.

    Raises:
        ValueError: if a setting is out of range. Later, if a long call is causal, or has dropout or a mask that
            hides more than text.
        RuntimeError: at a long call, if a checkpoint began inside the context.

    Example:
        >>> layer = torch.nn.TransformerEncoderLayer(32, 2, dropout=0.0, batch_first=True)
        >>> with sparse_sdpa(sparsity=0.75, min_tokens=512):
        ...     layer(torch.randn(1, 512, 32)).shape
        torch.Size([1, 512, 32])
    """
    if sparsity is not None and tolerance is not None:
        raise ValueError("a tolerance chooses each head's sparsity: give one of the two")
    if sparsity is not None:
        budget_of(sparsity)
    if tolerance is not None:
        in_millionths(tolerance)
    check_backend(backend)
    for name, count in ("min_tokens", min_tokens), ("text_tokens", text_tokens):
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise ValueError(f"{name} is a number of tokens, 0 or more, got {count!r}")
    options = _Options(
        sparsity, tolerance, read_precision(precision), backend, min_tokens, text_tokens, text_first
    )
    return SparseSdpa(options, Notices())


class _Options(NamedTuple):
    sparsity: float | None
    tolerance: float | None
    precision: str
    backend: str
    min_tokens: int
    text_tokens: int
    text_first: bool

    @property
    def is_stock(self) -> bool:
        return self.sparsity == 0 and self.precision == "native"


class SparseSdpa(ReplacedSdpa):
    """Made by `sparse_sdpa`."""

    def __init__(self, options: _Options, notices: Notices) -> None:
        super().__init__()
        self.options, self.notices = options, notices
        self.has_scope = False  # it has none if compiled code entered it
        # True from such an entry until the graph breaks. Whatever recomputes that graph enters the context again.
        self.in_one_graph = False

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        options, notices = self.options, self.notices

        def inside(*args: Any, **kwargs: Any) -> Any:
            with SparseSdpa(options, notices):
                return function(*args, **kwargs)

        return functools.wraps(function)(_traceable_in_a_checkpoint(inside))

    def __enter__(self) -> "SparseSdpa":
        self.in_one_graph = torch.compiler.is_compiling()
        self.has_scope = not self.in_one_graph
        if self.has_scope:
            open_scope()
        return super().__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if self.has_scope and not close_scope() and kind is None and not self.options.is_stock:
            warnings.warn(
                "Nothing inside sparse_sdpa was sparse: this thread made no call of scaled_dot_product_attention "
                f"with at least min_tokens={self.options.min_tokens} queries and keys. A model that calls "
                "FlashAttention or another library has to be set to use PyTorch's SDPA. Compiled "
                "nn.MultiheadAttention needs torch.backends.mha.set_fastpath_enabled(False) for inference.",
                stacklevel=2,
            )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            self.in_one_graph = False
        elif function is tag_activation_checkpoint:
            args = self._in_this_mode(args[0]), *args[1:]
        if function is not multi_head_attention_forward:
            return super().__torch_function__(function, types, args, kwargs)
        if self._takes(len(args[0]), len(args[1])):
            return multi_head_attention(self.sdpa, *args, **kwargs or {})
        with torch._C.DisableTorchFunction():  # or an outer sparse_sdpa would take it
            return function(*args, **kwargs or {})

    def sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        options, given = self.options, (query, key, value, attn_mask, dropout_p, is_causal)
        if query.is_nested:
            return scaled_dot_product_attention(*given, scale=scale, enable_gqa=enable_gqa)
        stock = torch.ops.aten.scaled_dot_product_attention  # a name that an outer sparse_sdpa does not take
        if not self._takes(query.shape[-2], key.shape[-2]):
            return stock(*given, scale=scale, enable_gqa=enable_gqa)
        if reason := obstacle(query, dropout_p, is_causal):
            raise ValueError(f"sparse_sdpa cannot make this layer sparse: {reason}. {_KEEP_DENSE}")
        if not self.in_one_graph:
            admit_sparse_call(query)
        if (slow := slow_reason_for(options.backend, "grouped", query, query.shape[-1])) is not None:
            self.notices.warn_even_if_compiled(dense_warning(slow))
            return stock(*given, scale=scale, enable_gqa=enable_gqa)
        return video_sparse_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mode="grouped", scale=scale,
            sparsity=options.sparsity, tolerance=options.tolerance, precision=options.precision,
            backend=options.backend, text_tokens=options.text_tokens, text_first=options.text_first,
            text_mask=None if attn_mask is None else self._text_mask(attn_mask, key),
        ).transpose(1, 2)  # fmt: skip

    def _in_this_mode(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """torch.compile traces a checkpointed function with every mode off. It recomputes what it has traced."""

        def inside(*args: Any, **kwargs: Any) -> Any:
            ReplacedSdpa.__enter__(self)
            result = function(*args, **kwargs)
            ReplacedSdpa.__exit__(self, None, None, None)
            return result

        return _traceable_in_a_checkpoint(inside)

    def _takes(self, queries: int, keys: int) -> bool:
        """A call that the innermost context does not take is stock, whatever contexts lie around it."""
        options = self.options
        return not options.is_stock and queries >= options.min_tokens and keys >= options.min_tokens

    def _text_mask(self, mask: Tensor, key: Tensor) -> Tensor | None:
        """SDPA's boolean or additive mask as [batch, text_tokens]."""
        if mask.requires_grad:
            raise ValueError(_BAD_MASK)
        batch, _, keys, _ = key.shape
        text = self.options.text_tokens
        start = 0 if self.options.text_first else keys - text
        mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, keys)
        seen, hidden = (mask, ~mask) if mask.dtype == torch.bool else (mask == 0, mask < _HIDDEN)
        text_mask = seen[:, 0, 0, start : start + text]
        allowed = torch.nn.functional.pad(text_mask, (start, keys - start - text), value=True)
        is_honoured = torch.where(allowed[:, None, None], seen, hidden).all()
        if torch.compiler.is_compiling():
            torch._assert_async(is_honoured, _BAD_MASK)
        elif not is_honoured:
            raise ValueError(_BAD_MASK)
        return text_mask.expand(batch, text) if text > 0 else None


def _traceable_in_a_checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile allows no side effect in a checkpoint, and counts a mode that is entered and left as one."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
            function, *args, **kwargs
        )

    return call
