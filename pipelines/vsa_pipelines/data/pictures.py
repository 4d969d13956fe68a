"""The lines, colours and orientation of a decoded frame or a photo, as a player shows them."""

import io
import itertools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.video.reformatter import Colorspace
from numpy.typing import NDArray
from PIL import Image, ImageCms, UnidentifiedImageError

Pixels = NDArray[np.uint8]  # [height, width, 3], RGB

# Code points of ITU-T H.273.
_UNSPECIFIED = 2
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3
# This intent takes HDR's reference white to white. The perceptual one leaves it grey.
_TO_SDR = "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"
# For the colorspace filter, which takes only YUV but, unlike scale, needs no time to set up.
_TO_SRGB = "iall=bt709:itrc=srgb:all=bt709:trc=srgb"


def is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in _HDR_TRANSFERS


def is_read_differently(frame: av.VideoFrame, first_release: bool) -> bool:
    """Whether it has a tag that earlier releases ignored. The first ignored more."""
    if frame.interlaced_frame or (not is_hdr(frame) and (_profile(frame) or _is_wide_gamut(frame))):
        return True
    swapped, down, across = orientation(frame)
    is_mirrored = swapped == (down == across)
    return first_release and (is_mirrored or is_hdr(frame) or _has_alpha(frame) or _matrix(frame) is not None)


def deinterlaced(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """One frame for each. Those that are flagged as interlaced show the moment of their first field."""
    for (is_interlaced, *_), run in itertools.groupby(frames, lambda x: (x.interlaced_frame, *_layout(x))):
        if not is_interlaced:
            yield from run
            continue
        first = next(run)
        graph = _filter_graph(first, ("bwdif", "mode=send_frame"))
        for frame in itertools.chain([first], run, [None]):  # the filter lags by a frame, and None flushes it
            graph.vpush(frame)
            with suppress(av.BlockingIOError, av.EOFError):
                while True:
                    yield graph.vpull()


def with_png_profile(frame: av.VideoFrame, png: bytes) -> av.VideoFrame:
    """Moves its ICC profile to `opaque`: PyAV frees the name of a PNG's profile twice if it is in `side_data`."""
    graph = _filter_graph(frame, ("sidedata", "mode=delete:type=ICC_PROFILE"))
    graph.vpush(frame)
    frame = graph.vpull()
    with suppress(UnidentifiedImageError):  # a frame of an animated PNG has no header
        frame.opaque = Image.open(io.BytesIO(png), formats=["PNG"]).info.get("icc_profile")
    return frame


def to_srgb(image: Image.Image, profile: bytes | None, path: Path) -> Image.Image:
    """From the colours of an ICC profile. Keeps the transparency."""
    if not profile:
        return image
    rgba = image.convert("RGBA")
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        is_grey = source.profile.xcolor_space == "GRAY" and Image.getmodebase(image.mode) == "L"
        colours = image if image.mode == "CMYK" else rgba.convert("L" if is_grey else "RGB")
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), colours.mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        warnings.warn(
            f"the ICC profile of {path} is damaged or for another kind of image, so it is ignored. "
            "If the colours look wrong, save the file again in sRGB.",
            stacklevel=2,
        )
        return image
    return Image.merge("RGBA", (*transform.apply(colours).split(), rgba.getchannel("A")))


class RgbConverter:
    """For the frames of one clip. FFmpeg takes a second to set up an HDR conversion, so that is done once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._graphs: dict[tuple[int, int, str], av.filter.Graph] = {}

    def __call__(self, frame: av.VideoFrame, height: int, width: int) -> Pixels:
        if is_hdr(frame):
            small = frame.reformat(width, height, interpolation="BICUBIC")
            return self._convert(small, ("scale", _TO_SDR))
        opaque = _over_black(frame) if _has_alpha(frame) else frame
        pixels = opaque.to_ndarray(
            format="rgb24",
            height=height,
            width=width,
            interpolation="BICUBIC",
            src_colorspace=_matrix(opaque),
        ).astype(np.uint8)
        if profile := _profile(frame):
            return np.asarray(to_srgb(Image.fromarray(pixels), profile, self._path))[..., :3]
        if _is_wide_gamut(frame):
            return self._convert(
                av.VideoFrame.from_ndarray(pixels, format="rgb24"),
                ("scale", "out_color_matrix=bt709"),
                ("format", "yuv444p12"),
                ("colorspace", f"{_TO_SRGB}:iprimaries={frame.color_primaries}"),
            )
        return pixels

    def _convert(self, frame: av.VideoFrame, *filters: tuple[str, str]) -> Pixels:
        layout = _layout(frame)
        if layout not in self._graphs:
            self._graphs[layout] = _filter_graph(frame, *filters, ("format", "rgb24"))
        self._graphs[layout].vpush(frame)
        return self._graphs[layout].vpull().to_ndarray().astype(np.uint8)


def _layout(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


def _filter_graph(like: av.VideoFrame, *filters: tuple[str, str]) -> av.filter.Graph:
    """FFmpeg's filters in a row, each with its options, for frames of one layout."""
    graph = av.filter.Graph()
    source = graph.add_buffer(width=like.width, height=like.height, format=like.format, time_base=Fraction(1))
    graph.link_nodes(source, *(graph.add(*step) for step in filters), graph.add("buffersink")).configure()
    return graph


def _profile(frame: av.VideoFrame) -> bytes | None:
    tag = frame.side_data.get("ICC_PROFILE")
    return cast(bytes | None, frame.opaque) if tag is None else bytes(tag)


def _is_wide_gamut(frame: av.VideoFrame) -> bool:
    return frame.color_primaries in _WIDE_PRIMARIES


def _has_alpha(frame: av.VideoFrame) -> bool:
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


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
