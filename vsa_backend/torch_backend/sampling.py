"""The error that a few queries would have under each of several selections."""

import math

import torch
from torch import Tensor

from vsa_backend.precision import working_dtype
from vsa_backend.problem import SparseProblem
from vsa_backend.ranking import SAMPLE_CHANNELS, SAMPLE_GROUPS
from vsa_backend.tiles import TILE_TOKENS, ceil_div
from vsa_backend.torch_backend.corrections import first_order_term
from vsa_backend.torch_backend.ranking import places_in_row
from vsa_backend.torch_backend.table import tile_table


def sample_errors(problem: SparseProblem, pairs: Tensor, lengths: Tensor, places: Tensor) -> Tensor:
    """[batch, heads, choices, samples]: the squared error at `places` of the order, if rows kept their best `lengths`.

    The first choice must keep every tile, and its entry is the square of the output itself. The problem's
    selection is not read, and its bias must hide nothing yet.
    """
    assert problem.order is not None and problem.bias is not None
    assert problem.k_mean is not None and problem.v_mean is not None
    (batch, _, _, dim), tiles, device = problem.q.shape, problem.keys.video_tiles, pairs.device
    table = tile_table(problem.keys, device, problem.text_mask).expand(batch, -1, -1)
    q, k, v, k_mean, v_mean = (
        x.transpose(1, 2).to(working_dtype(x.dtype))
        for x in (problem.q, problem.k, problem.v, problem.k_mean, problem.v_mean)
    )
    tokens, is_padding = table.flatten(1).clamp(min=0)[:, None, :, None], table[:, None, None] < 0
    k, width = k.take_along_dim(tokens, 2), max(SAMPLE_CHANNELS, ceil_div(dim, SAMPLE_GROUPS))

    squares = []
    for group, own_places in enumerate(places.chunk(SAMPLE_GROUPS, 2)):
        rows = own_places[..., None] // TILE_TOKENS
        channels = (group * width + torch.arange(width, device=device)) % dim
        sampled = problem.order.gather(2, problem.queries.video.start + own_places)
        own = q.take_along_dim(sampled[..., None].long(), 2)
        logits = (own @ k.mT * dim**-0.5).unflatten(3, (-1, TILE_TOKENS)).masked_fill(is_padding, -math.inf)
        top = logits.amax((3, 4))[..., None]
        weights = (logits - top[..., None]).exp()  # [batch, heads, samples, tiles, 64]
        values = v[..., channels].take_along_dim(tokens, 2).unflatten(2, (-1, TILE_TOKENS))
        pooled_logits = problem.bias[..., :tiles].take_along_dim(rows, 2) + own @ k_mean.mT * dim**-0.5
        pooled = (pooled_logits - top).clamp(max=40).exp()

        # From here on, [batch, heads, samples, choices, ...]
        standings = places_in_row(pairs.take_along_dim(rows, 2))[:, :, :, None]
        dropped = standings >= lengths.mT.take_along_dim(rows, 2)[..., None]
        kept = torch.nn.functional.pad(~dropped, (0, problem.keys.text_tiles), value=True).to(q.dtype)
        pooled = pooled[:, :, :, None] * dropped
        term = first_order_term(own, problem)[0][:, :, :, None, channels]
        by_tile = torch.einsum("bhsjt,bhjtc->bhsjc", weights, values)
        total = kept @ by_tile + pooled @ v_mean[:, :, None, :, channels]
        dropped_weight = pooled.sum(4, keepdim=True)
        out = (total + dropped_weight * term) / (kept @ weights.sum(4, keepdim=True) + dropped_weight)
        out[:, :, :, 1:] -= out[:, :, :, :1]
        squares.append(out.square().sum(4).mT)
    return torch.cat(squares, 3)
