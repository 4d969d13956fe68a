"""The rounding of `precision="int8"`, simulated in plain PyTorch, so that any machine can show its cost."""

import torch
from torch import Tensor

from vsa_backend.ops.backend import working_dtype
from vsa_backend.ops.table import tile_table
from vsa_backend.precision import FP8_MAX, HEADROOM, INT8_MAX, MEAN_SAMPLES, SMALLEST_RANGE
from vsa_backend.problem import SparseProblem
from vsa_backend.tiles import Tiling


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


def rounded_inputs(problem: SparseProblem) -> SparseProblem:
    """With q, k and v as eight bits hold them, in fp32. Masked text sets no scale."""
    tiling, dtype = problem.tiling, working_dtype(problem.q.dtype)
    tokens = tile_table(tiling, problem.q.device, problem.text_mask).expand(len(problem.q), -1, -1)
    samples = torch.arange(len(tokens), device=tokens.device)[:, None, None].expand_as(tokens)
    filled = tokens >= 0

    def centred_tiles(x: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, tiles, 64, heads, dim], and the mean."""
        mean = sample_mean(x, tiling)[:, None, None].to(dtype)
        return (x[samples, tokens] - mean).masked_fill(~filled[..., None, None], 0), mean

    def as_tokens(tiles: Tensor) -> Tensor:
        return tiles.new_zeros(problem.q.shape).index_put_((samples[filled], tokens[filled]), tiles[filled])

    (k, k_mean), (v, v_mean) = centred_tiles(problem.k), centred_tiles(problem.v)
    v_scale = v.abs().amax((1, 2), keepdim=True).clamp(min=SMALLEST_RANGE) / FP8_MAX
    return problem._replace(
        q=_through_int8(problem.q.to(dtype), (3,)),
        k=as_tokens(_through_int8(k, (2, 4)) + k_mean),
        v=as_tokens(_through_fp8(v, v_scale) + v_mean),
    )


def weight_rounding(weights: Tensor) -> Tensor:
    """What fp8 adds to each weight of a row, on the last axis."""
    return _through_fp8(weights, weights.amax(-1, keepdim=True).clamp(min=1e-30) / 2**HEADROOM) - weights
