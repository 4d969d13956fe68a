"""The demo model's latent space, which is chosen and not learned.

A latent frame describes the last of the video frames that it covers, by the lowest cosine coefficients
of each 8x8 cell. The VAE learns to map to and from this code, and the transformer learns to draw it.
So neither waits for the other, and the background is zero everywhere: a transformer that knows only
relative positions could not draw latents that differed at the borders or in the first frame.
"""

import torch
from einops import rearrange
from torch import Tensor, nn

from demo.clips import BACKGROUND

CELL = 8
FRAME_STEP = 4
# Three channels hold a cell's mean colour. The others hold these (vertical, horizontal) waves of brightness.
_WAVES = ((0, 1), (1, 0), (1, 1), (0, 2), (2, 0))
CHANNELS = 3 + len(_WAVES)


class LatentCode(nn.Module):
    background: Tensor
    basis: Tensor

    def __init__(self) -> None:
        super().__init__()
        cosines = torch.cos(torch.pi * torch.arange(3.0)[:, None] * (torch.arange(CELL) + 0.5) / CELL)
        cosines /= cosines.square().mean(1, keepdim=True).sqrt()
        means = torch.eye(3)[:, :, None, None].expand(3, 3, CELL, CELL)
        waves = torch.stack([torch.outer(cosines[row], cosines[column]) for row, column in _WAVES])
        basis = torch.cat([means, 0.75 * waves[:, None].expand(-1, 3, -1, -1)]) / CELL**2
        self.basis = nn.Buffer(basis.flatten(1))
        self.background = nn.Buffer(torch.tensor(BACKGROUND).view(3, 1, 1, 1))

    def forward(self, key_frames: Tensor) -> Tensor:
        """Every FRAME_STEP-th frame [batch, 3, frames, height, width] to latents with CHANNELS channels."""
        cells = rearrange(
            key_frames - self.background, "b c t (h y) (w x) -> b t h w (c y x)", y=CELL, x=CELL
        )
        return (cells @ self.basis.T).movedim(-1, 1).contiguous()
