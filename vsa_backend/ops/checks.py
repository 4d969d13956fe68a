"""Checks of arguments that several stages share."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from vsa_backend.selection import Selection, ValidSelection, distinct_rows, is_counted
from vsa_backend.tiles import TILE_TOKENS, Shape, Tiling, as_integer, as_shape

# No model has more heads. An input with more, and with fewer tokens than heads, has those two axes swapped.
_MOST_HEADS = 128


def describe(x: Tensor) -> str:
    return f"{tuple(x.shape)} {x.dtype} on {x.device}"


def check_alike(**tensors: Tensor | None) -> None:
    """All are [batch, tokens, heads, head_dim], with one shape, dtype and device."""
    (first_name, first), *others = [(name, x) for name, x in tensors.items() if x is not None]
    if first.ndim != 4 or not first.is_floating_point() or first.numel() == 0:
        raise ValueError(
            f"{first_name} must be a float tensor [batch, tokens, heads, head_dim] that is not empty, "
            f"got {describe(first)}"
        )
    for name, x in others:
        if x.shape != first.shape or x.dtype != first.dtype or x.device != first.device:
            raise ValueError(f"{name} must be like {first_name}, {describe(first)}, got {describe(x)}")


def check_operands(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, text_tokens: int, *, any_lengths: bool
) -> None:
    """With `any_lengths`, k and v may have another number of tokens than q."""
    if not any_lengths or q.ndim != 4 or k.ndim != 4 or q.shape[1] == k.shape[1]:
        check_alike(q=q, k=k, v=v, gate=gate)
        return
    check_alike(q=q, gate=gate)
    check_alike(k=k, v=v)
    check_alike(**{"a token of q": q[:, :1], "a token of k": k[:, :1]})
    if text_tokens >= k.shape[1]:
        raise ValueError(f"text_tokens={text_tokens} leaves no video among the {k.shape[1]} tokens of k")


def flat_shape(q: Tensor, text_tokens: int) -> Shape:
    """The video's, where no grid says what it must be."""
    _, tokens, heads, _ = q.shape
    if heads > max(tokens, _MOST_HEADS):
        raise ValueError(
            f"q is {tuple(q.shape)}, which would be {tokens} tokens of {heads} heads. The layout is [batch, tokens, "
            "heads, head_dim], not scaled_dot_product_attention's: pass q, k and v with .transpose(1, 2)"
        )
    if text_tokens >= tokens:
        raise ValueError(f"text_tokens={text_tokens} leaves no video among the input's {tokens} tokens")
    return (tokens - text_tokens,)


def refuse_gradients(*tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise RuntimeError(
            "precision='int8' has no gradients. Run under torch.no_grad(), or train with precision='native'"
        )


def check_shape(name: str, x: Tensor, shape: tuple[int, ...], meaning: str, device: torch.device) -> None:
    if x.shape != shape or x.device != device:
        raise ValueError(f"{name} must be {meaning}, here {shape} on {device}, got {describe(x)}")


def checked_k(k: int, tiles: int, name: str = "k") -> int:
    if isinstance(k, bool) or not isinstance(k, int | torch.SymInt | Integral) or not 1 <= k <= tiles:
        raise ValueError(f"{name} must be an integer from 1 to the number of tiles, {tiles}, got {k!r}")
    return as_integer(k)


def checked_tiling(
    x: Tensor,
    grid: Sequence[int] | int,
    text_tokens: int = 0,
    text_first: bool = False,
    text_mask: Tensor | None = None,
) -> Tiling:
    tiling = Tiling(as_shape(grid), text_tokens, text_first)
    if text_tokens < 0:
        raise ValueError(f"text_tokens cannot be negative, got {text_tokens}")
    if x.shape[1] != tiling.tokens:
        text = f" and there are {text_tokens} of text" if text_tokens else ""
        raise ValueError(
            f"grid {tiling.grid} has {tiling.video_tokens} tokens{text}, but the input {tuple(x.shape)} has "
            f"{x.shape[1]}. Tensors are [batch, tokens, heads, head_dim], and the grid counts tokens, not pixels."
        )
    if text_mask is not None:
        check_shape("text_mask", text_mask, (len(x), text_tokens), "[batch, text_tokens]", x.device)
        if text_mask.dtype != torch.bool:
            raise TypeError(f"text_mask must be bool, true for valid text, got {text_mask.dtype}")
    return tiling


def checked_selection(
    selection: Selection, q: Tensor, query_tiles: int, key_tiles: int, *, may_overhang: bool = False
) -> Selection:
    """A user's, as a view of [batch, heads, query tiles, width]. Nothing here waits for the GPU.

    With `may_overhang`, every index that names no tile is padding, and not only -1.
    """
    if not isinstance(selection, Selection):
        raise TypeError(
            f"the selection must be an ops.Selection, got a {type(selection).__name__}. "
            "Selection.from_mask makes one from a mask of tiles"
        )
    indices, counts, rows = selection.indices, selection.counts, (len(q), q.shape[2], query_tiles)
    leading = zip(reversed(counts.shape[:-1]), reversed(rows[:2]), strict=False)
    broadcasts = 1 <= counts.ndim <= 3 and all(size == 1 or size == wanted for size, wanted in leading)
    if not broadcasts or counts.device != q.device or indices.device != q.device:
        raise ValueError(
            f"selection.counts must be [batch, heads, query tiles], here {rows} on {q.device}, got "
            f"{describe(counts)}. The first two may be 1, or left out"
        )
    stated = key_tiles if selection.key_tiles is None else selection.key_tiles
    if counts.shape[-1] != query_tiles or stated != key_tiles:
        raise ValueError(
            f"q has {query_tiles} tiles and k has {key_tiles} tiles of up to {TILE_TOKENS} tokens, but the "
            f"selection's counts and key_tiles are for {counts.shape[-1]} and {stated}. Give Selection.from_mask "
            "the mask's `block`, and `tokens` if the last block is partial"
        )
    if indices.shape[-1] == 0:
        raise ValueError("the selection's indices need a width of at least 1. Pad them with -1")
    if not isinstance(selection, ValidSelection):
        _assert_valid_rows(distinct_rows(Selection(indices, counts, key_tiles)), key_tiles, may_overhang)
    return Selection(indices.expand(*rows, -1), counts.expand(rows), key_tiles)


def _assert_valid_rows(selection: Selection, key_tiles: int, may_overhang: bool) -> None:
    indices = selection.indices
    is_padding = (indices < 0) | (indices >= key_tiles) if may_overhang else indices == -1
    listed = (is_counted(selection) & ~is_padding).sum(-1)
    torch._assert_async(
        (selection.to_mask().sum(-1) == listed).all(),
        "a row of the selection holds an index twice, or one that is neither a key tile nor -1 for padding",
    )
