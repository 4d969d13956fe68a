"""Reading a clip's colour, shape and direction from its pixels, and contact sheets to check that by eye."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from einops import rearrange
from PIL import Image, ImageDraw
from torch import Tensor

from demo.clips import BACKGROUND, HEADINGS, PALETTE, RADII, TRAVEL
from vsa_pipelines.demo.prompts import Prompt
from vsa_pipelines.files import atomic_path
from vsa_pipelines.video import as_frames

UNCLEAR = "unclear"

_FOREGROUND_DISTANCE = 0.85  # from the background, in RGB: half of the nearest colour's
_COLOUR_DISTANCE = 0.6  # under half of the distance between any two colours
_COLOUR_SHARE = 0.75  # of the foreground
_SHAPE_OVERLAP = 0.8  # intersection over union, averaged over the frames
_SHAPE_SCALES = (0.8, 0.9, 1.0, 1.1, 1.2)
_SHORTEST_TRAVEL = TRAVEL / 2
_WIDEST_DRIFT = 0.5  # sideways, as a share of the distance travelled
_BEST_PSNR = 60.0  # dB; about the rounding to 8 bits


def read_clip(clip: Tensor) -> Prompt:
    """What a clip [3, frames, size, size], from -1 to 1, shows. An attribute may be UNCLEAR."""
    pixels = clip.float().movedim(0, -1)
    foreground = (pixels - pixels.new_tensor(BACKGROUND)).norm(dim=-1) > _FOREGROUND_DISTANCE
    if not foreground.flatten(1).any(1).all():
        return Prompt(UNCLEAR, UNCLEAR, UNCLEAR)
    mask = foreground.float()
    return Prompt(_colour(pixels[foreground]), _shape(mask), _direction(mask))


def accuracy(readings: Sequence[Prompt], prompts: Sequence[Prompt]) -> dict[str, float]:
    """The share of clips with each attribute right, and under "all" with all three."""
    right = [
        [seen == asked for seen, asked in zip(reading, prompt, strict=True)] + [reading == prompt]
        for reading, prompt in zip(readings, prompts, strict=True)
    ]
    shares = torch.tensor(right).double().mean(0).tolist()
    return dict(zip((*Prompt._fields, "all"), shares, strict=True))


def psnrs(clips: Tensor, references: Tensor) -> Tensor:
    """Of each clip, in dB, for pixels from -1 to 1. Equal clips count as 60."""
    error = (clips.float() - references.float()).square().flatten(1).mean(1)
    return (10 * torch.log10(4 / error)).clamp(max=_BEST_PSNR)


def psnr(clips: Tensor, references: Tensor) -> float:
    return psnrs(clips, references).mean().item()


def with_standard_error(name: str, values: Tensor) -> dict[str, float]:
    return {name: values.mean().item(), f"{name}_error": values.std().item() / len(values) ** 0.5}


def _colour(pixels: Tensor) -> str:
    for name, colour in PALETTE.items():
        near = (pixels - pixels.new_tensor(colour)).norm(dim=-1) < _COLOUR_DISTANCE
        if near.float().mean() >= _COLOUR_SHARE:
            return name
    return UNCLEAR


def _shape(mask: Tensor) -> str:
    """The outline that overlaps the foreground best. A second object spoils the overlap."""
    size = mask.shape[-1]
    offsets = torch.fft.fftfreq(2 * size, 0.5, device=mask.device).abs()  # zero first, wrapping around
    distances = {
        "circle": torch.hypot(offsets[:, None], offsets),
        "square": torch.maximum(offsets[:, None], offsets),
    }
    overlaps = {
        name: max(_best_overlap(mask, (distance <= RADII[name] * scale).float()) for scale in _SHAPE_SCALES)
        for name, distance in distances.items()
    }
    best = max(overlaps, key=overlaps.__getitem__)
    return best if overlaps[best] >= _SHAPE_OVERLAP else UNCLEAR


def _best_overlap(mask: Tensor, outline: Tensor) -> float:
    """Intersection over union at the outline's best place in each frame. Only its visible part counts."""
    size = mask.shape[-1]
    layers = torch.cat([torch.ones_like(mask[:1]), mask])
    spectrum = torch.fft.rfft2(layers, s=outline.shape) * torch.fft.rfft2(outline)
    covered = torch.fft.irfft2(spectrum)[:, :size, :size]
    visible, shared = covered[:1], covered[1:]
    union = visible + mask.sum((1, 2), keepdim=True) - shared
    return (shared / union).amax((1, 2)).mean().item()


def _direction(mask: Tensor) -> str:
    """From a straight line fitted to the foreground's centre in every frame."""
    num_frames, size, _ = mask.shape
    profiles = torch.stack([mask.sum(1), mask.sum(2)])  # [x and y, frames, size]
    centres = (profiles * torch.arange(size, device=mask.device)).sum(-1) / profiles.sum(-1) / size
    times = torch.linspace(-0.5, 0.5, num_frames, device=mask.device)
    across, down = ((centres * times).sum(-1) / times.square().sum()).tolist()
    for name, (x, y) in HEADINGS.items():
        forward, sideways = across * x + down * y, abs(across * y - down * x)
        if forward >= _SHORTEST_TRAVEL and sideways <= _WIDEST_DRIFT * forward:
            return name
    return UNCLEAR


_FRAMES_SHOWN = 3
_LABEL_HEIGHT = 14
_GAP = 6


def write_sheet(path: Path, columns: Mapping[str, Tensor], captions: Sequence[str]) -> None:
    """A PNG with a row for each caption. A column holds clips [captions, 3, frames, height, width]."""
    height, width = next(iter(columns.values())).shape[-2:]
    cell_width, cell_height = _FRAMES_SHOWN * (width + 1) + _GAP, height + _LABEL_HEIGHT
    sheet = Image.new("RGB", (len(columns) * cell_width, len(captions) * cell_height), "white")
    for column, (name, clips) in enumerate(columns.items()):
        for row, (caption, clip) in enumerate(zip(captions, clips, strict=True)):
            left, top = column * cell_width, row * cell_height
            ImageDraw.Draw(sheet).text((left, top + 1), f"{name}: {caption}", fill="black")
            sheet.paste(_strip(clip), (left, top + _LABEL_HEIGHT))
    with atomic_path(path) as partial:
        sheet.save(partial)


def _strip(clip: Tensor) -> Image.Image:
    """The first frame, the last, and one from the middle that the VAE has to interpolate."""
    shown = clip[:, [0, clip.shape[1] // 2 - 2, -1]].float().nan_to_num()
    ruled = torch.nn.functional.pad(shown / 2 + 0.5, (0, 1), value=1.0)
    return Image.fromarray(as_frames(rearrange(ruled, "c t h w -> 1 h (t w) c"))[0])
