"""The formulas of docs/design.md as float64 masked attention. Shares no code with the library."""

import math

import torch
import torch.nn.functional as F


def relative_error(got, want):
    got, want = got.detach().double().cpu(), want.detach().double().cpu()
    return ((got - want).norm() / want.norm().clamp_min(1e-30)).item()


def membership(grid, device="cpu"):
    """[tiles, tokens], 1 where the token lies in the tile."""
    corners = torch.cartesian_prod(*(torch.arange(size) // 4 for size in grid))
    tile = corners.unique(dim=0, return_inverse=True)[1]
    return F.one_hot(tile).T.double().to(device)


def tile_means(x, grid):
    member = membership(grid, x.device)
    return torch.einsum("tn,bnhd->bthd", member / member.sum(1, keepdim=True), x.double())


def tile_scores(q, k, grid, mode="vsa"):
    scores = torch.einsum("bihd,bjhd->bhij", tile_means(q, grid), tile_means(k, grid)) / math.sqrt(
        q.shape[-1]
    )
    return scores + membership(grid, q.device).sum(1).log() if mode == "pooled" else scores


def top_tiles(scores, kept):
    """Mask of each row's `kept` best scores, ties to the lower index."""
    return scores.argsort(descending=True, stable=True).argsort() < kept


def attention(
    q, k, v, grid, kept, *, gate=None, mode="vsa", text_first=False, text_mask=None, coarse_segments=None,
    dtype=torch.float64,
):  # fmt: skip
    """`kept` is a [batch, heads, tiles, tiles] mask or a number of tiles. Tokens beyond the grid are text.

    A lower `dtype` gives PyTorch's own rounding error, the yardstick for the kernels'.
    """
    text = q.shape[1] - math.prod(grid)
    video = slice(text, None) if text_first else slice(0, math.prod(grid))
    if isinstance(kept, int):
        kept = top_tiles(tile_scores(q[:, video], k[:, video], grid, mode), kept)
    q, k, v = (x.to(dtype) for x in (q, k, v))
    member = membership(grid, q.device)
    tile, scale = member.argmax(0), q.shape[-1] ** -0.5
    q_mean, k_mean, v_mean = (tile_means(x[:, video], grid).to(dtype) for x in (q, k, v))

    bias = q.new_zeros(q.shape[0], q.shape[2], q.shape[1], q.shape[1])
    bias[:, :, video, video] = torch.where(kept[:, :, tile][..., tile], 0, -math.inf)
    if text_mask is not None:
        start = 0 if text_first else math.prod(grid)
        bias[..., start : start + text] = torch.where(text_mask, 0, -math.inf)[:, None, None]
    if mode == "pooled":
        pooled = bias.new_full((*bias.shape[:3], len(member)), -math.inf)
        pooled[:, :, video] = torch.where(kept[:, :, tile], -math.inf, member.sum(1).log())
        bias, k, v = torch.cat([bias, pooled], -1), torch.cat([k, k_mean], 1), torch.cat([v, v_mean], 1)

    empty = bias.isinf().all(-1, keepdim=True)
    weights = (torch.einsum("bihd,bjhd->bhij", q, k) * scale + bias.masked_fill(empty, 0)).softmax(
        -1
    ) * ~empty
    out = torch.einsum("bhij,bjhd->bihd", weights, v)
    if coarse_segments is not None:
        return out + gate.to(dtype) * segmented_coarse_term(q, k, v, member, coarse_segments, text_first)
    if gate is not None:
        coarse_weights = (torch.einsum("bihd,bjhd->bhij", q_mean, k_mean) * scale).softmax(-1)
        coarse = torch.zeros_like(out)
        coarse[:, video] = torch.einsum("bhij,bjhd->bihd", coarse_weights, v_mean)[:, tile]
        out = out + gate.to(dtype) * coarse
    return out


def masked_attention(q, k, v, mask, scale=None):
    """The output and the log-sum-exp, under a mask of tokens. k and v may have fewer heads."""
    shared = torch.arange(q.shape[2]) * k.shape[2] // q.shape[2]
    q, k, v = q.double(), k.double()[:, :, shared], v.double()[:, :, shared]
    powers = (torch.einsum("bihd,bjhd->bhij", q, k) * (scale or q.shape[3] ** -0.5)).exp() * mask
    sums = powers.sum(-1).clamp(min=1e-100)
    lse = sums.log().masked_fill(~mask.any(-1), -math.inf)
    return torch.einsum("bhij,bjhd->bihd", powers / sums[..., None], v), lse


def segmented_coarse_term(q, k, v, cubes, segments, text_first):
    runs = [
        torch.ones(1, min(64, length - at)).to(cubes) for length in segments for at in range(0, length, 64)
    ]
    member = torch.block_diag(*([*runs, cubes] if text_first else [cubes, *runs])).to(q.dtype)
    q, k, v = (member / member.sum(1, keepdim=True) @ x.transpose(1, 2) for x in (q, k, v))
    return (member.T @ (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v).transpose(1, 2)


def _runs(order, dtype):
    """[batch, heads, tokens, tiles], 1 where the token lies in the tile."""
    return F.one_hot(order.argsort() // 64).to(dtype)


def _means(x, member):
    return member.mT @ x / member.sum(2)[..., None]


def _spreads(x, member):
    """[batch, heads, tiles]: the RMS distance of a tile's rows from their mean."""
    return _means((x - member @ _means(x, member)).square().sum(-1, keepdim=True), member)[..., 0].sqrt()


def _scores(q, k, queries, keys):
    """[batch, heads, tiles, tiles]: the log-sum-exp of each mean query's logits on each tile."""
    logits = _means(q, queries) @ k.mT / math.sqrt(q.shape[-1])
    return (logits[:, :, :, None] + keys.mT.log()[:, :, None]).logsumexp(-1)


def grouped_ranks(q, k, v, order):
    """The log of each pair's rank, for video tokens."""
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    member, scale = _runs(order, q.dtype), q.shape[-1] ** -0.5
    probes = [int((stratum + stratum * 40503 % 65536 / 65536) * q.shape[2] / 32) for stratum in range(32)]
    centred = k[:, :, probes] - k[:, :, probes].mean(2, keepdim=True)
    a, b = (
        _spreads(scale * x @ y.mT, member) / math.sqrt(32) for x, y in ((q, centred), (k, q[:, :, probes]))
    )
    weights = _spreads(v, member) * (b / (1 + b)) ** 2
    weights = weights / weights.mean(-1, keepdim=True) + 2**-10
    tempered = _scores(q, k, member, member) / (1 + a[..., None] ** 2 / 4).sqrt()
    return tempered.log_softmax(-1) + weights.log()[:, :, None] + 2 * (a / (1 + a)).log()[..., None]


def grouped_attention(
    q, k, v, order, kept, *, key_order=None, text_first=False, text_mask=None, dtype=torch.float64
):
    """Tiles are runs of 64 in `order` [batch, heads, video tokens]. The other tokens are text.

    `kept` is a [batch, heads, query tiles, key tiles] mask.
    """
    q, k, v = (x.to(dtype).transpose(1, 2) for x in (q, k, v))
    tokens, length, scale = k.shape[2], q.shape[2] - order.shape[-1], q.shape[-1] ** -0.5
    video, text = (
        (slice(length, None), slice(length)) if text_first else (slice(-length or None), slice(-length, None))
    )
    queries, keys = _runs(order, dtype), _runs(order if key_order is None else key_order, dtype)
    own_q, own_k, own_v = (x[:, :, video] for x in (q, k, v))
    q_mean, k_mean, v_mean = _means(own_q, queries), _means(own_k, keys), _means(own_v, keys)
    is_kept = queries @ kept.to(dtype)  # by each token

    hidden = q.new_zeros(*q.shape[:3], tokens, dtype=torch.bool)
    hidden[:, :, video, video] = is_kept @ keys.mT == 0
    if text_mask is not None:
        hidden[..., text] = ~text_mask[:, None, None]
    pooled = q.new_full((*q.shape[:3], keys.shape[-1]), -math.inf)
    estimate = queries @ _scores(own_q, own_k, queries, keys) + scale * (own_q - queries @ q_mean) @ k_mean.mT
    pooled[:, :, video] = estimate.masked_fill(is_kept > 0, -math.inf)
    weights = torch.cat([(scale * q @ k.mT).masked_fill(hidden, -math.inf), pooled], -1).softmax(-1)

    term = scale * q @ ((own_k - keys @ k_mean).mT @ (own_v - keys @ v_mean) / keys.shape[2])
    with torch.no_grad():
        limit = _spreads(own_v, keys).square().mean(-1).sqrt()[..., None, None]
        factor = (limit / term.norm(dim=-1, keepdim=True)).nan_to_num(1).clamp(max=1)
    first_order = weights[..., tokens:].sum(-1, keepdim=True) * factor * term
    return (weights @ torch.cat([v, v_mean], 2) + first_order).transpose(1, 2)
