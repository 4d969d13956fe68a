"""The sizes that a model can make, and the grid of tokens that each gives."""

import math
from dataclasses import dataclass

from vsa_backend._internal import Grid
from vsa_pipelines.console import UserError

MOST_PIXELS = 5 * 10**9  # 4K for 20 seconds is 4e9


@dataclass(frozen=True)
class Geometry:
    compression: Grid  # frames to a chunk of latent frames, and pixels to a latent
    patch: Grid  # latents to a token
    multiples: Grid  # of (num_frames - first_frames, height, width)
    longest_axis: int | None = None  # in tokens, where the rotary tables end
    first_frames: int = 1  # these come before the chunks, and make `first_latents` latent frames
    first_latents: int = 1
    chunk_latents: int = 1

    def grid(self, height: int, width: int, num_frames: int) -> Grid:
        chunks = (num_frames - self.first_frames) // self.compression[0]
        latent_frames = self.first_latents + chunks * self.chunk_latents
        return (
            math.ceil(latent_frames / self.patch[0]),
            height // (self.compression[1] * self.patch[1]),
            width // (self.compression[2] * self.patch[2]),
        )

    def check(self, height: int, width: int, num_frames: int) -> None:
        """Raise unless the model makes exactly this size: pipelines round, with only a log line."""
        sizes = (
            ("--num-frames", num_frames, self.first_frames),
            ("--height", height, 0),
            ("--width", width, 0),
        )
        faults = [
            _fault(option, size, multiple, offset)
            for (option, size, offset), multiple in zip(sizes, self.multiples, strict=True)
            if (size - offset) % multiple
        ]
        if faults:
            raise UserError(" ".join(faults))
        if (pixels := height * width * num_frames) > MOST_PIXELS:
            raise UserError(
                f"this video has {pixels:,} pixels, and the limit is {MOST_PIXELS:,}. "
                "Choose a smaller --height, --width or --num-frames."
            )
        for (option, size, _), tokens in zip(sizes, self.grid(height, width, num_frames), strict=True):
            if self.longest_axis is not None and tokens > self.longest_axis:
                raise UserError(
                    f"{option} {size} is {tokens} tokens, and this model has positions for "
                    f"{self.longest_axis}. Choose a smaller value."
                )

    def size_like(self, aspect: float, area: int) -> tuple[int, int]:
        """The valid (height, width) nearest to `area` pixels with width / height = `aspect`."""
        _, rows, columns = self.multiples
        height = math.sqrt(area / aspect)
        return max(1, round(height / rows)) * rows, max(1, round(height * aspect / columns)) * columns


def _fault(option: str, size: int, multiple: int, offset: int) -> str:
    below = size - (size - offset) % multiple
    nearest = " or ".join(str(valid) for valid in (below, below + multiple) if valid > 0)
    rule = f"a multiple of {multiple}" + (f", plus {offset}" if offset else "")
    return f"{option} {size} does not suit this model, which needs {rule}: use {nearest}."
