"""The rounding of `precision="int8"`, simulated in plain PyTorch, so that any machine can show its cost."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vsa_backend.precision import (
    CODE_OF_ONE,
    CODES_AN_OCTAVE,
    DIRECT_HEADROOM,
    FP8_MAX,
    HEADROOM,
    INT8_MAX,
    MEAN_SAMPLES,
    SMALLEST_RANGE,
    working_dtype,
)
from vsa_backend.problem import SparseProblem
from vsa_backend.tiles import Tiling
from vsa_backend.torch_backend.table import tile_table

V_SCALED_MAX = FP8_MAX // 2  # a channel's largest value is scaled to this, as centring can double it


def hadamard(dim: int, like: Tensor) -> Tensor:
    """Orthonormal and symmetric. It mixes runs of channels, as long as the largest power of two that divides `dim`."""
    matrix, pair = like.new_ones(1, 1), like.new_tensor([[1, 1], [1, -1]]) * 0.5**0.5
    while dim % (2 * len(matrix)) == 0:
        matrix = torch.kron(pair, matrix)
    return torch.block_diag(*[matrix] * (dim // len(matrix)))


def sample_mean(x: Tensor, tiling: Tiling) -> Tensor:
    """[batch, heads, dim] in fp32."""
    tokens = torch.arange(MEAN_SAMPLES, device=x.device) * tiling.video_tokens // MEAN_SAMPLES
    return x[:, tiling.video.start + tokens].mean(1, dtype=torch.float32)


def _through_int8(x: Tensor, shared: tuple[int, ...]) -> Tensor:
    """Rotated, rounded with one scale across the `shared` axes, and rotated back."""
    rotation = hadamard(x.shape[-1], x)
    x = x @ rotation
    scale = x.abs().amax(shared, keepdim=True).clamp(min=SMALLEST_RANGE) / INT8_MAX
    return (x / scale).round() * scale @ rotation


def _through_fp8(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).to(x.dtype) * scale


def _rounded_pair(
    k: Tensor, v: Tensor, table: Tensor, centres: list[Tensor], v_scale: Tensor
) -> tuple[Tensor, Tensor]:
    """The rows of k and v that a tile table lists. The others are zeros."""
    tokens = table.expand(len(k), -1, -1)
    samples = torch.arange(len(k), device=k.device)[:, None, None].expand_as(tokens)
    filled = tokens >= 0

    def rounded(x: Tensor, centre: Tensor, through: Callable[[Tensor], Tensor]) -> Tensor:
        tiles = through((x[samples, tokens] - centre).masked_fill(~filled[..., None, None], 0)) + centre
        return tiles.new_zeros(x.shape).index_put_((samples[filled], tokens[filled]), tiles[filled])

    return (
        rounded(k, centres[0], partial(_through_int8, shared=(2, 4))),
        rounded(v, centres[1], partial(_through_fp8, scale=v_scale)),
    )


def rounded_inputs(problem: SparseProblem) -> SparseProblem:
    """With q, k, v and the pooled keys as INT8 and FP8 hold them, in fp32. Masked text sets no scale."""
    tiling, device, dtype = problem.keys, problem.q.device, working_dtype(problem.q.dtype)
    table = tile_table(tiling, device, problem.text_mask)
    centres = [sample_mean(x, tiling)[:, None, None].to(dtype) for x in (problem.k, problem.v)]
    samples = torch.arange(len(problem.v), device=device)[:, None, None]
    magnitudes = problem.v[samples, table].abs().masked_fill(table[..., None, None] < 0, 0).to(dtype)
    v_scale = magnitudes.amax((1, 2), keepdim=True).clamp(min=SMALLEST_RANGE) / V_SCALED_MAX
    k, v = _rounded_pair(problem.k, problem.v, table, centres, v_scale)
    k_mean, v_mean = problem.k_mean, problem.v_mean
    if k_mean is not None and v_mean is not None:
        runs = tile_table(Tiling((tiling.video_tiles,)), device)
        k_mean, v_mean = _rounded_pair(k_mean, v_mean, runs, centres, v_scale)
    return problem._replace(
        q=_through_int8(problem.q.to(dtype), (3,)), k=k, v=v, k_mean=k_mean, v_mean=v_mean
    )


def weight_rounding(weights: Tensor) -> Tensor:
    """What the online softmax's E4M3 adds to each weight of a row, on the last axis."""
    return _through_fp8(weights, weights.amax(-1, keepdim=True).clamp(min=1e-30) / 2**HEADROOM) - weights


def direct_rounding(weights: Tensor) -> Tensor:
    """The same for the direct softmax's E5M2. That sums the weights as rounded, so they still add up to 1."""
    octaves = weights.log2()
    octaves -= octaves.amax(-1, keepdim=True).floor() - DIRECT_HEADROOM
    codes = (
        (octaves * CODES_AN_OCTAVE + CODE_OF_ONE).round().nan_to_num().clamp(min=0)
    )  # NaN in rows of zeros
    rounded = codes.to(torch.uint8).view(torch.float8_e5m2).to(weights.dtype)
    return rounded / rounded.sum(-1, keepdim=True).clamp(min=1) - weights
