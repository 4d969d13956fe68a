"""A decoded frame's colours and orientation, as a player shows them."""

from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import Colorspace
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # [height, width, 3], RGB

# Code points of ITU-T H.273.
_UNSPECIFIED = 2
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
# This intent takes HDR's reference white to white. The perceptual one leaves it grey.
_TO_SDR = "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"


def is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in _HDR_TRANSFERS


class RgbConverter:
    """For the frames of one clip. FFmpeg takes a second to set up an HDR conversion, so that is done once."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[int, int, str], av.filter.Graph] = {}

    def __call__(self, frame: av.VideoFrame, height: int, width: int) -> Pixels:
        if is_hdr(frame):
            return self._to_sdr(frame.reformat(width, height, interpolation="BICUBIC"))
        if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
            frame = _over_black(frame)
        return frame.to_ndarray(
            format="rgb24", height=height, width=width, interpolation="BICUBIC", src_colorspace=_matrix(frame)
        ).astype(np.uint8)

    def _to_sdr(self, frame: av.VideoFrame) -> Pixels:
        kind = frame.width, frame.height, frame.format.name
        if kind not in self._graphs:
            graph = self._graphs[kind] = av.filter.Graph()
            source = graph.add_buffer(
                width=kind[0], height=kind[1], format=frame.format, time_base=Fraction(1)
            )
            steps = graph.add("scale", _TO_SDR), graph.add("format", "rgb24"), graph.add("buffersink")
            graph.link_nodes(source, *steps).configure()
        self._graphs[kind].vpush(frame)
        return self._graphs[kind].vpull().to_ndarray().astype(np.uint8)


def _matrix(frame: av.VideoFrame) -> Colorspace | None:
    """Players take an untagged frame for BT.709 if it is larger than standard definition."""
    is_large = frame.width >= 1280 or frame.height > 576
    return Colorspace.ITU709 if frame.colorspace == _UNSPECIFIED and is_large else None


def _over_black(frame: av.VideoFrame) -> av.VideoFrame:
    rgba = frame.to_ndarray(format="rgba", src_colorspace=_matrix(frame)).astype(np.uint16)
    return av.VideoFrame.from_ndarray((rgba[..., :3] * rgba[..., 3:] // 255).astype(np.uint8), format="rgb24")


def orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """From the display matrix: whether rows and columns swap, and then the direction of each, 1 or -1."""
    tag = frame.side_data.get("DISPLAYMATRIX")
    if tag is None:
        return False, 1, 1
    a, b, _, c, d = np.frombuffer(tag, np.int32)[:5].tolist()  # x goes to ax + cy, and y to bx + dy
    swapped = abs(b) > abs(a)
    down, across = (b, c) if swapped else (d, a)
    return swapped, -1 if down < 0 else 1, -1 if across < 0 else 1
