"""What both backends take and give for attention over the kept tiles."""

from typing import NamedTuple

from torch import Tensor

from vsa_backend.precision import LONG_ROW, SHORT_ROW
from vsa_backend.selection import NO_SELECTION, Selection
from vsa_backend.tiles import Tiling


class SparseProblem(NamedTuple):
    q: Tensor  # [batch, tokens, heads, dim], as are k, v and the gate
    k: Tensor
    v: Tensor
    queries: Tiling
    keys: Tiling
    selection: Selection = NO_SELECTION
    text_mask: Tensor | None = None
    # Forward only. Tiles of queries are runs of this order, [batch, heads, tokens], which q and the output are not in.
    order: Tensor | None = None
    int8: bool = False  # forward only
    returns_lse: bool = False  # whether the caller reads it. If not, INT8 may leave it shifted and coarse

    # gate * coarse[tile] is added to each video token.
    gate: Tensor | None = None
    coarse: Tensor | None = None  # [batch, video tiles, heads, dim], as are the means

    # Pooled keys, which stand in for the dropped tiles.
    k_mean: Tensor | None = None
    v_mean: Tensor | None = None

    # Their corrections. The bias is added to a pooled key's logit in place of the log of its tile's size. It is
    # [batch, heads, query tiles, key tiles padded to a multiple of 64], with -inf for padding and for kept tiles.
    bias: Tensor | None = None
    covariance: Tensor | None = None  # [batch, heads, dim, dim]: q @ covariance is the first-order term
    term_limit: Tensor | None = None  # [batch, heads]: a longer term is scaled down to this length

    @property
    def has_long_rows(self) -> bool:
        return self.selection.indices.shape[-1] + self.keys.text_tiles > LONG_ROW

    @property
    def tries_direct_int8(self) -> bool:
        """E5M2's weights are 4% too large on average, which cancels in the output but not in the denominator."""
        width = self.selection.indices.shape[-1] + self.keys.text_tiles
        return SHORT_ROW <= width <= LONG_ROW and not self.returns_lse


class Attended(NamedTuple):
    out: Tensor
    lse: Tensor  # [batch, heads, tokens]: the base-2 log of each query's softmax denominator; inf with no key
    # Shaped like `lse`: the weight on the pooled keys, times the first-order term's factor.
    term_weight: Tensor | None = None


class Gradients(NamedTuple):
    """Of the fields of a `SparseProblem` that have these names. That of the bias is not padded."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None = None
    coarse: Tensor | None = None
    k_mean: Tensor | None = None
    v_mean: Tensor | None = None
    bias: Tensor | None = None
    covariance: Tensor | None = None
