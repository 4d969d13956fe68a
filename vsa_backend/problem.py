"""The inputs of block-sparse attention, as both backends receive them."""

from typing import NamedTuple

from torch import Tensor

from vsa_backend.selection import Selection
from vsa_backend.tiles import Tiling


class Corrections(NamedTuple):
    """What `grouped` mode adds to the pooled keys."""

    bias: Tensor  # [batch, heads, video tiles, video tiles]: added to a pooled key's logit, in place of its log size
    slope: Tensor  # [batch, heads, dim, dim]: q @ slope is added to every pooled value
    dropped_weight: Tensor  # [batch, heads, tokens]: each query's weight on pooled keys, from the forward


class SparseProblem(NamedTuple):
    """A backward returns the gradients of q and of the fields after it that are not None, in this order."""

    tiling: Tiling
    selection: Selection
    text_mask: Tensor | None
    q: Tensor  # [batch, tokens, heads, dim], as are k, v and the gate
    k: Tensor
    v: Tensor
    gate: Tensor | None
    coarse: Tensor | None  # [batch, video tiles, heads, dim], as are the means
    k_mean: Tensor | None
    v_mean: Tensor | None
    corrections: Corrections | None = None
    eight_bit: bool = False  # forward only
