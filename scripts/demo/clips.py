"""Drawing the clips that the demo model learns from."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from vsa_pipelines.demo.prompts import PROMPTS
from vsa_pipelines.files import atomic_path
from vsa_pipelines.video import write_video

SIZE, NUM_FRAMES, FPS = 128, 33, 16

# RGB from -1 to 1, as the VAE sees it.
BACKGROUND = (-0.84, -0.84, -0.8)
PALETTE = {
    "red": (0.86, -0.66, -0.66),
    "green": (-0.66, 0.66, -0.46),
    "blue": (-0.6, -0.24, 0.94),
    "yellow": (0.94, 0.72, -0.74),
}
HEADINGS = {"left": (-1.0, 0.0), "right": (1.0, 0.0), "up": (0.0, -1.0), "down": (0.0, 1.0)}

# Lengths are shares of the frame's side.
RADII = {"circle": 24 / 128, "square": 22 / 128}
TRAVEL = 40 / 128
_MARGIN = 4 / 128


class Painter(nn.Module):
    """Draws on its device and copies nothing from the host, so a CUDA graph can hold it.

    A label is an index into PROMPTS.
    """

    background: Tensor
    colours: Tensor
    is_circle: Tensor
    radii: Tensor
    headings: Tensor

    def __init__(self, size: int = SIZE, num_frames: int = NUM_FRAMES) -> None:
        super().__init__()
        self.size, self.num_frames = size, num_frames
        self.background = nn.Buffer(torch.tensor(BACKGROUND).view(3, 1, 1, 1))
        self.colours = nn.Buffer(torch.tensor([PALETTE[prompt.colour] for prompt in PROMPTS]))
        self.is_circle = nn.Buffer(torch.tensor([prompt.shape == "circle" for prompt in PROMPTS]))
        self.radii = nn.Buffer(torch.tensor([RADII[prompt.shape] for prompt in PROMPTS]))
        self.headings = nn.Buffer(torch.tensor([HEADINGS[prompt.direction] for prompt in PROMPTS]))

    @property
    def device(self) -> torch.device:
        return self.background.device

    def random_labels(self, count: int) -> Tensor:
        return torch.randint(len(PROMPTS), (count,), device=self.device)

    def random_midpoints(self, labels: Tensor, overhang: float = 0.0) -> Tensor:
        """[batch, 2]: x and y half way through a clip whose shape leaves the frame by at most `overhang`."""
        reach = self.radii[labels, None] + self.headings[labels].abs() * TRAVEL / 2
        freedom = 0.5 - reach - _MARGIN + overhang
        return 0.5 + freedom * (2 * torch.rand_like(freedom) - 1)

    def forward(self, labels: Tensor, midpoints: Tensor, frame_step: int = 1) -> Tensor:
        """Clips [batch, 3, frames, size, size], with every `frame_step`-th frame."""
        times = torch.linspace(-0.5, 0.5, self.num_frames, device=self.device)[::frame_step]
        centres = midpoints[:, :, None] + self.headings[labels, :, None] * TRAVEL * times
        pixels = (torch.arange(self.size, device=self.device) + 0.5) / self.size
        across, down = (pixels - centres[..., None]).abs().unbind(1)  # [batch, frames, size]
        across, down = across[:, :, None, :], down[:, :, :, None]
        distance = torch.where(
            self.is_circle[labels, None, None, None], torch.hypot(across, down), torch.maximum(across, down)
        )
        coverage = ((self.radii[labels, None, None, None] - distance) * self.size + 0.5).clamp(0, 1)
        return torch.lerp(self.background, self.colours[labels, :, None, None, None], coverage[:, None])


def write_clips(
    folder: Path, count: int, painter: Painter, labels: Sequence[int] = range(len(PROMPTS))
) -> None:
    """Write a new folder of mp4 files, each with its caption beside it, taking the prompts in turn."""
    with atomic_path(folder) as partial:
        partial.mkdir()
        for index in range(count):
            label = torch.tensor([labels[index % len(labels)]], device=painter.device)
            clip = painter(label, painter.random_midpoints(label))[0]
            write_video(clip.permute(1, 2, 3, 0) / 2 + 0.5, partial / f"{index:05}.mp4", FPS)
            (partial / f"{index:05}.txt").write_text(PROMPTS[int(label)].caption + "\n", encoding="utf-8")
