"""`nn.MultiheadAttention` around another attention. PyTorch's own hides its call of SDPA from a function mode."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor


def multi_head_attention(
    sdpa: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, embed_dim: int, heads: int,
    in_proj_weight: Tensor, in_proj_bias: Tensor | None, bias_k: Tensor | None, bias_v: Tensor | None,
    add_zero_attn: bool, dropout_p: float, out_proj_weight: Tensor, out_proj_bias: Tensor | None, *,
    training: bool = True, key_padding_mask: Tensor | None = None, need_weights: bool = True,
    attn_mask: Tensor | None = None, use_separate_proj_weight: bool = False, is_causal: bool = False,
    **others: Tensor,
) -> tuple[Tensor, None]:  # fmt: skip
    """From `query` on it is `F.multi_head_attention_forward`, whose tensors are [tokens, batch, channels]."""
    if need_weights:
        raise ValueError(
            "Sparse attention makes no matrix of weights: call nn.MultiheadAttention with need_weights=False"
        )
    if (
        bias_k is not None
        or add_zero_attn
        or others.get("static_k") is not None
        or others.get("static_v") is not None
    ):
        raise ValueError(
            "sparse_sdpa cannot run nn.MultiheadAttention with add_bias_kv, add_zero_attn or static keys"
        )
    weights = (
        [others[f"{x}_proj_weight"] for x in "qkv"] if use_separate_proj_weight else in_proj_weight.chunk(3)
    )
    biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
    q, k, v = (
        F.linear(x, weight, bias).reshape(len(x), -1, heads, embed_dim // heads).permute(1, 2, 0, 3)
        for x, weight, bias in zip((query, key, value), weights, biases, strict=True)
    )
    mask = None if attn_mask is None else _additive(attn_mask, q)
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (-1, heads))
    if key_padding_mask is not None:
        padding = _additive(key_padding_mask, q).reshape(-1, 1, 1, len(key))
        mask = padding if mask is None else mask + padding
    out = sdpa(q, k, v, mask, dropout_p if training else 0.0, is_causal and mask is None)
    out = rearrange(out, "batch heads tokens dim -> tokens batch (heads dim)").reshape(query.shape)
    return F.linear(out, out_proj_weight, out_proj_bias), None


def _additive(mask: Tensor, q: Tensor) -> Tensor:
    """Here, unlike in SDPA, true hides a key."""
    return q.new_zeros(mask.shape).masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else mask
