"""How far a call's result is from dense attention, measured on a sample of its queries."""

import torch
from torch import Tensor

from vsa_backend.attention import Result, key_mask
from vsa_backend.ops.stages import Inputs
from vsa_backend.ranking import SAMPLES
from vsa_backend.torch_backend.attention import sdpa
from vsa_backend.torch_backend.grouping import sample_places


@torch.no_grad()
def error_and_share(x: Inputs, result: Result) -> Tensor:
    """fp32 [2, batch, heads]: the relative L2 error on video queries, and the share of tile pairs kept.

    Nothing waits for the GPU. The samples lie evenly in the tokens' own order, and are not those of a tolerance.
    """
    queries, keys = x.queries, x.keys
    places = queries.video.start + sample_places(queries.video_tokens, SAMPLES, x.q.device)
    q, k, v = (y.to(result.out.dtype) for y in (x.q[:, places], x.k, x.v))
    exact = sdpa(q, k, v, key_mask(keys, x.text_mask)).float()
    error = (result.out[:, places] - exact).norm(dim=(1, 3)) / exact.norm(dim=(1, 3)).clamp(min=1e-30)
    top_k = torch.ones_like(error) * x.top_k if result.lengths is None else result.lengths.float().mean(2)
    return torch.stack([error, top_k / keys.video_tiles])
