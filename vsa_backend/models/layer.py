"""The call of attention that every video layer makes, and the record from which it learns what to do."""

import math
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from vsa_backend.adapting import is_short
from vsa_backend.attention import DENSE_WINS_BELOW, Selector, attend
from vsa_backend.config import Step
from vsa_backend.error import error_and_share
from vsa_backend.fallback import dense_warning, gated_warning, given_up_without_kernels, slow_reason_for
from vsa_backend.models import compat
from vsa_backend.models.families.family import Family
from vsa_backend.models.report import Call, Tally
from vsa_backend.models.selector import Rule, selector_from
from vsa_backend.models.ulysses import Ulysses
from vsa_backend.models.watching import LayerView, Watcher
from vsa_backend.models.weights.gates import GATES
from vsa_backend.models.weights.indexer import selector_of
from vsa_backend.notices import Notices
from vsa_backend.ops.stages import Inputs
from vsa_backend.selection import DENSE, Budget
from vsa_backend.tiles import Shape, Tiling

_SHORT = (
    "This video has fewer than {:,} tokens, and at that size dense attention is faster "
    "than VSA. Sparsity pays on longer or larger videos."
)
ALL_LAYERS = 10**6  # as `Forward.dense_layers`


class Forward(NamedTuple):
    """What the layers are told in one forward. A checkpointed block is recomputed with its own forward's.

    It is a named tuple because FSDP, the offload hooks and torch.compile all pass those on intact.
    """

    grid: Shape  # empty where only a layer sees the video's length
    tokens: int  # the grid's product
    budgets: tuple[Budget, ...]  # by layer, as if none were dense. Empty in a dense step
    dense_layers: int  # so many first layers have no budget
    mode: str
    backend: str
    precision: str
    baseline: bool = False  # run the stock processor
    # From `Family.segments`. The first is the prompt's, and is left out: compiled blocks would depend on its length.
    segment_tokens: int = 0
    later_segments: tuple[int, ...] | None = None
    measure: bool = False  # for `measure_error`
    adapting: tuple[str, ...] = ()  # the settings that a short video gives up, until the grid is known
    rule: Rule | None = None  # the user's selector
    step: int | None = None  # for that alone
    symbolic: Any = None  # the same, for compiled blocks: see `with_symbols`

    def with_symbols(self) -> "Forward":
        """torch.compile specialises on an integer until it has seen it change, and each such change costs a graph.

        So compiled blocks get whatever differs between layers, steps or sizes as a symbol from the first call on.
        Eager ones keep the plain integers, which are faster to compute with.
        """
        budgets = {budget: _symbolic(budget) for budget in set(self.budgets)}
        symbolic = self._replace(
            grid=tuple(map(DynamicInt, self.grid)),
            tokens=DynamicInt(self.tokens),
            budgets=tuple(map(budgets.__getitem__, self.budgets)),
            dense_layers=DynamicInt(self.dense_layers),
            later_segments=self.later_segments and tuple(map(DynamicInt, self.later_segments)),
            step=None if self.step is None else DynamicInt(self.step),
        )
        return self._replace(symbolic=symbolic)

    def in_layer(self) -> "Forward":
        """The one of the two that this layer should read."""
        return self.symbolic if torch.compiler.is_compiling() and self.symbolic is not None else self

    def giving_up(self, names: tuple[str, ...]) -> "Forward":
        """As `adapting.giving_up` changes the settings."""
        forward = self._replace(budgets=(), dense_layers=ALL_LAYERS) if "sparsity" in names else self
        return forward._replace(precision="native") if "precision" in names else forward

    def adapted(self, device: torch.device) -> "Forward":
        if not self.adapting or not self.grid:
            return self
        names = self.adapting if is_short(self.tokens, device) else ()
        return self.giving_up(names)._replace(adapting=())


def _symbolic(budget: Budget) -> Budget:
    if budget.tolerance:
        return budget._replace(tolerance=DynamicInt(budget.tolerance))
    return Budget(DynamicInt(budget.numerator), DynamicInt(budget.denominator))


@dataclass
class Running:
    """What one thread is doing with one transformer. Two pipelines may share it, in two threads."""

    step: Step | None = None  # None outside a pipeline's loop, as is `budgets`
    budgets: tuple[Budget, ...] | None = None
    baseline: bool = False
    measuring: bool = False
    forward: Forward | None = None  # for `InterceptingProcessor`, during a forward
    call: Call | None = None  # None outside a pipeline's loop, as is `passes`
    latest_call: Call | None = None
    passes: Tally | None = None  # in this step
    video: tuple[Shape, torch.device] | None = None  # the grid and the device of the latest forward


class PerThread(threading.local):
    """The values are on a plain object, since torch.compile loses what is written to a `threading.local` itself."""

    def __init__(self) -> None:
        self.running = Running()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PerThread, ()


class ShortSequenceWarning(UserWarning):
    """The video has too few tokens for sparse attention to pay."""


class Processor(compat.DiffusersProcessor):
    """What both of our processors do once they have q, k and v."""

    _layer = 0  # its number, as a symbol
    _slot = 0  # which entry of `Forward.budgets` it reads
    _watcher: Watcher | None = None  # `watch_layers` writes this

    def __init__(self, family: Any, notices: Notices) -> None:
        self._family, self._notices = family, notices  # one that was set by hand has no family
        self._measured: tuple[Tensor, ...] = ()  # `measure_error` takes these away after each forward

    def _on_this_device(self, forward: Forward, attn: Any, x: Tensor, head_dim: int) -> Forward:
        """What the layer does instead on a GPU without kernels, as fallback.py describes. `x` is its input, or q."""
        reason = None if forward.baseline else slow_reason_for(forward.backend, forward.mode, x, head_dim)
        if reason is None:
            return forward
        is_gated = forward.mode == "vsa" and hasattr(attn, GATES.attribute)
        budget = self._budget(forward)
        if budget.numerator < budget.denominator or (forward.precision == "int8" and not is_gated):
            self._notices.warn_even_if_compiled(gated_warning(reason) if is_gated else dense_warning(reason))
        forward = forward.giving_up(given_up_without_kernels(is_gated))._replace(backend="torch")
        if is_gated:
            return forward
        is_watched = (
            forward.measure or self._watcher is not None
        )  # the stock processor would show them nothing
        return forward._replace(baseline=not is_watched)

    def _budget(self, forward: Forward) -> Budget:
        # One comparison of two symbols, so that a dense first layer and a dense step share a compiled graph.
        return DENSE if self._layer < forward.dense_layers else forward.budgets[self._slot]

    def _selector(self, attn: Any, forward: Forward, first_head: int) -> Selector | None:
        if forward.rule is None:
            return selector_of(attn, first_head)
        layer = self._layer if torch.compiler.is_compiling() else int(self._layer)
        return selector_from(forward.rule, layer, forward.step, first_head)

    def _ulysses(self, forward: Forward) -> Ulysses | None:
        if (parallel := compat.context_parallel_config(self)) is None:
            return None
        return Ulysses(parallel, forward.tokens + forward.segment_tokens)

    def _attention(
        self,
        family: Family,
        attn: Any,
        forward: Forward,
        ulysses: Ulysses | None,
        text_mask: Tensor | None,
        tensors: list[Tensor],
    ) -> Tensor:
        """`tensors` are q, k, v and any gate. They and the result hold this rank's tokens, with all heads."""
        q, k, v, *gate = tensors if ulysses is None else [ulysses.gather_tokens(x) for x in tensors]
        first_head = 0 if ulysses is None else ulysses.rank * q.shape[2]
        selector = self._selector(attn, forward, first_head)
        mode = forward.mode
        grid = (forward.tokens,) if mode == "grouped" else forward.grid
        tiling = Tiling(grid, q.shape[1] - math.prod(grid), family.text == "first")
        budget = self._budget(forward)
        # In `grouped` mode, cached keys of earlier chunks may make the keys more than the queries.
        has_more_keys = mode == "grouped" and k.shape[1] != q.shape[1]
        keys = Tiling((k.shape[1] - tiling.text_tokens,)) if has_more_keys else tiling
        top_k = budget.top_k(keys.video_tiles)
        may_warn = not torch.compiler.is_compiling()  # where the comparison would cost a graph
        if may_warn and tiling.video_tokens < DENSE_WINS_BELOW[mode] and top_k < keys.video_tiles:
            self._notices.warn(_SHORT.format(DENSE_WINS_BELOW[mode]), ShortSequenceWarning)
        inputs = Inputs(
            q=q, k=k, v=v, gate=gate[0] if gate else None, text_mask=text_mask,
            grid=() if tiling.is_flat else tiling.grid, text_tokens=tiling.text_tokens, text_first=tiling.text_first,
            mode=mode, top_k=top_k, tolerance=budget.tolerance, int8=forward.precision == "int8",
            backend=forward.backend,
        )  # fmt: skip
        later = forward.later_segments if gate else None
        lengths = () if later is None else (tiling.text_tokens - sum(later), *later)
        segments = [length for length in lengths if length > 0]
        if self._watcher is not None:  # under autocast, q and k may still be wider than v
            self._watcher(
                LayerView(attn, inputs._replace(q=q.to(v.dtype), k=k.to(v.dtype)), selector, segments)
            )
        result = attend(inputs, selector=selector, segments=segments, dense=self._dense)
        if forward.measure:
            figures = error_and_share(inputs, result)
            self._measured = (*self._measured, figures if ulysses is None else ulysses.share_heads(figures))
        return result.out if ulysses is None else ulysses.gather_heads(result.out)

    def _dense(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return dispatch_attention_fn(q, k, v, attn_mask=mask, backend=compat.attention_backend(self))


def text_mask_of(
    family: Family, mask: Tensor | None, batch: int, video_tokens: int, text_tokens: int
) -> Tensor | None:
    """The layer's mask as [batch, text_tokens]. Hiding text keys is all that a mask may do."""
    if mask is None:
        return None
    if family.text is not None and text_tokens > 0 and mask.dtype == torch.bool:
        if mask.shape == (batch, text_tokens):
            return mask
        if mask.shape == (batch, 1, 1, video_tokens + text_tokens):
            video, text = split_text(family, mask[:, 0, 0], video_tokens)
            torch._assert_async(video.all(), "VSA cannot honour an attention mask that hides video tokens")
            return text
    raise ValueError(
        f"VSA cannot honour this attention mask ({mask.dtype}, shape {tuple(mask.shape)}) in {family.name}'s "
        "video attention: only a boolean mask over the text keys of joint attention is supported, "
        "not a causal or block mask. Call remove_vsa(pipe) for such a call"
    )


def split_text(family: Family, joined: Tensor, video_tokens: int) -> tuple[Tensor, Tensor]:
    """(video, text)"""
    if family.text == "first":
        return joined[:, -video_tokens:], joined[:, :-video_tokens]
    return joined[:, :video_tokens], joined[:, video_tokens:]
