"""Small clips and data sets for the tests."""

import struct
from fractions import Fraction

import av
import numpy as np

CODECS = {".webm": ("libvpx-vp9", "yuv420p"), ".gif": ("gif", "rgb8")}

# One colour in sRGB, and as two wider spaces store it.
GREEN, GREEN_IN = (20, 180, 60), {"Display P3": (82, 177, 77), "Adobe RGB": (103, 179, 71)}
# Each space's red, green and blue in XYZ under D50, and its curve as the ICC's parametric type 3.
SPACES = {
    "Display P3": (
        [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)],
        (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045),
    ),
    "Adobe RGB": (
        [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)],
        (2.2, 1, 0, 0, 0),
    ),
    "linear grey": ([], (1, 1, 0, 0, 0)),
}


def icc_profile(name):
    def fixed(numbers):
        return b"".join(struct.pack(">i", round(65536 * number)) for number in numbers)

    primaries, curve = SPACES[name]
    tags = {f"{c}XYZ": b"XYZ \0\0\0\0" + fixed(xyz) for c, xyz in zip("rgb", primaries, strict=False)}
    tags |= {f"{c}TRC": b"para\0\0\0\0\0\3\0\0" + fixed(curve) for c in ("rgb" if primaries else "k")}
    table, end = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for tag, content in tags.items():
        table += struct.pack(">4sII", tag.encode(), end, len(content))
        end += len(content)
    space = b"RGB " if primaries else b"GRAY"
    header = struct.pack(">I4xB3x4s4s4s12x4s88x", end, 4, b"mntr", space, b"XYZ ", b"acsp")
    return header + table + b"".join(tags.values())


def flat(levels, height=32, width=32):
    """One grey frame for each level."""
    return np.tile(np.array(levels, dtype=np.uint8)[:, None, None, None], (1, height, width, 3))


def flagged(frame, first_field, fps):
    """As interlaced, which PyAV cannot set."""
    graph = av.filter.Graph()
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format="rgb24", time_base=1 / Fraction(fps)
    )
    graph.link_nodes(source, graph.add("setfield", first_field), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()


def write_clip(
    path, frames, fps=16, rotation=0, pixel_aspect=None, flip=None, times=None, options=None, first_field=None
):
    path.parent.mkdir(parents=True, exist_ok=True)
    codec, pixels = CODECS.get(path.suffix.lower(), ("libx264", "yuv420p"))
    with av.open(str(path), "w", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream(codec, Fraction(fps), {"crf": "4", **(options or {})})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        stream.codec_context.pix_fmt = pixels
        if rotation or flip:
            stream.set_display_rotation(rotation, hflip=flip == "hflip", vflip=flip == "vflip")
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        if first_field:
            stream.codec_context.options["flags"] = "+ildct"
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame.pts = round(times[index] * fps) if times else index
            container.mux(stream.encode(flagged(frame, first_field, fps) if first_field else frame))
        container.mux(stream.encode())
    return path


def write_captioned(folder, name, frames, caption, **options):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).with_suffix(".txt").write_text(caption, encoding="utf-8")
    return write_clip(folder / name, frames, **options)
