"""The stages of Video Sparse Attention, each a PyTorch custom op with a Triton and a plain PyTorch backend."""

from vsa_backend.ops.attention import block_sparse_attention, flash_attention
from vsa_backend.ops.grouping import group_tokens
from vsa_backend.ops.indexer import indexer_topk
from vsa_backend.ops.mean import block_mean
from vsa_backend.ops.norm_rope import rms_norm, rope
from vsa_backend.ops.reverse import reverse_index
from vsa_backend.ops.tokens import token_table
from vsa_backend.ops.topk import topk_mask, topk_select
from vsa_backend.selection import Selection

__all__ = [
    "Selection",
    "block_mean",
    "block_sparse_attention",
    "flash_attention",
    "group_tokens",
    "indexer_topk",
    "reverse_index",
    "rms_norm",
    "rope",
    "token_table",
    "topk_mask",
    "topk_select",
]
