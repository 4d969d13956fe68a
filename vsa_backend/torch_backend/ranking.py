"""Ranking pairs of tiles by the error that dropping them would cause, and keeping a head's best."""

import math

import torch
from torch import Tensor

from vsa_backend.ranking import BINS, BINS_AN_OCTAVE, LEAST_WEIGHT, TEMPER, TOP, Ranks, Spreads
from vsa_backend.selection import Selection


def _saturating(x: Tensor) -> Tensor:
    return (x / (1 + x)).square()


def rank_pairs(scores: Tensor, spreads: Spreads) -> Ranks:
    """In log2, and scaled so that a pair of even attention and of the mean weight has about 0."""
    weights = spreads.v * _saturating(spreads.k)
    weights = weights / (weights.mean(2, keepdim=True) + 1e-30) + LEAST_WEIGHT
    tempered = scores * (1 + spreads.q[..., None] ** 2 / TEMPER).rsqrt()
    pairs = tempered.log_softmax(3) / math.log(2) + weights.log2()[:, :, None]
    ranks = pairs + (_saturating(spreads.q) * scores.shape[3]).log2()[..., None]
    bins = ((TOP - ranks) * BINS_AN_OCTAVE).nan_to_num(BINS).clamp(0, BINS - 1).long()
    histogram = bins.new_zeros((*bins.shape[:3], BINS)).scatter_add_(3, bins, torch.ones_like(bins))
    return Ranks(pairs, histogram.cumsum(3).int())


def row_lengths(ranks: Ranks, top_k: Tensor) -> Tensor:
    """int32 [batch, heads, choices, query tiles], whose mean over a head's rows is `top_k` [batch, heads, choices].

    Rows take the pairs of whole bins while the total allows, and share what is left in proportion to the next bin.
    """
    lengths, (*_, query_tiles, key_tiles) = [], ranks.pairs.shape
    histogram = torch.nn.functional.pad(ranks.histogram, (1, 0)).long()
    for mean in top_k.long()[..., None, None].unbind(2):
        bounded = histogram.clamp((mean + 1) // 2, (mean + (mean + 1) // 2).clamp(max=key_tiles))
        too_few = (bounded[..., 1:].sum(2, keepdim=True) < mean * query_tiles).sum(3, keepdim=True)
        fewer, more = (bounded.take_along_dim(too_few + step, 3) for step in (0, 1))
        left, room = mean * query_tiles - fewer.sum(2, keepdim=True), (more - fewer).cumsum(2)
        shared = room * left // room[:, :, -1:].clamp(min=1)
        lengths.append((fewer + shared.diff(dim=2, prepend=torch.zeros_like(left)))[..., 0])
    return torch.stack(lengths, 2).int()


def places_in_row(pairs: Tensor) -> Tensor:
    """0 for a row's best. NaN counts as -inf, and ties go to the lower index."""
    return pairs.masked_fill(pairs.isnan(), -math.inf).argsort(descending=True, stable=True).argsort()


def keep_best(pairs: Tensor, lengths: Tensor, width: int, hide_in: Tensor) -> Selection:
    """The best `lengths` pairs of each row, none longer than `width`. They are set to -inf in the bias `hide_in`."""
    tiles, is_kept = pairs.shape[3], places_in_row(pairs) < lengths[..., None]
    hide_in[..., :tiles].masked_fill_(is_kept, -math.inf)
    indices = is_kept.byte().argsort(descending=True, stable=True)[..., :width].int()
    is_padding = torch.arange(width, device=pairs.device) >= lengths[..., None]
    return Selection(indices.masked_fill(is_padding, -1), lengths, tiles)
