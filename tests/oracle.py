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


def segmented_coarse_term(q, k, v, cubes, segments, text_first):
    runs = [
        torch.ones(1, min(64, length - at)).to(cubes) for length in segments for at in range(0, length, 64)
    ]
    member = torch.block_diag(*([*runs, cubes] if text_first else [cubes, *runs])).to(q.dtype)
    q, k, v = (member / member.sum(1, keepdim=True) @ x.transpose(1, 2) for x in (q, k, v))
    return (member.T @ (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v).transpose(1, 2)


def grouped_scores(q, k, order):
    """[batch, heads, tiles, tiles] for video tokens: the log-sum-exp of each mean query's logits on each tile."""
    member = F.one_hot(order.argsort() // 64).mT.to(q.dtype)  # [batch, heads, tiles, tokens]
    q_mean = member @ q.transpose(1, 2) / member.sum(-1, keepdim=True)
    logits = q_mean @ k.permute(0, 2, 3, 1) / math.sqrt(q.shape[-1])
    return (logits[:, :, :, None] + member.log()[:, :, None]).logsumexp(-1)


def grouped_attention(q, k, v, order, kept, *, text_first=False, text_mask=None, dtype=torch.float64):
    """Tiles are runs of 64 in `order` [batch, heads, video tokens]. The other tokens are text."""
    q, k, v = (x.to(dtype) for x in (q, k, v))
    tokens, length, scale = q.shape[1], order.shape[-1], q.shape[-1] ** -0.5
    video, text = (
        (slice(tokens - length, None), slice(tokens - length))
        if text_first
        else (slice(length), slice(length, None))
    )
    scores = grouped_scores(q[:, video], k[:, video], order)
    member = F.one_hot(order.argsort() // 64).to(dtype)  # [batch, heads, tokens, tiles]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    q_mean, k_mean, v_mean = (member.mT @ x[:, :, video] / member.sum(2)[..., None] for x in (q, k, v))
    is_kept = member @ (top_tiles(scores, kept) if isinstance(kept, int) else kept).to(dtype)  # by each token

    hidden = q.new_zeros(*q.shape[:3], tokens, dtype=torch.bool)
    hidden[:, :, video, video] = is_kept @ member.mT == 0
    if text_mask is not None:
        hidden[..., text] = ~text_mask[:, None, None]
    pooled = q.new_full((*q.shape[:3], member.shape[-1]), -math.inf)
    estimate = member @ scores + scale * (q[:, :, video] - member @ q_mean) @ k_mean.mT
    pooled[:, :, video] = estimate.masked_fill(is_kept > 0, -math.inf)
    weights = torch.cat([(scale * q @ k.mT).masked_fill(hidden, -math.inf), pooled], -1).softmax(-1)

    covariance = (k[:, :, video] - member @ k_mean).mT @ (v[:, :, video] - member @ v_mean) / length
    first_order = weights[..., tokens:].sum(-1, keepdim=True) * scale * q @ covariance
    return (weights @ torch.cat([v, v_mean], 2) + first_order).transpose(1, 2)
