"""Small clips and data sets for the tests."""

from fractions import Fraction

import av
import numpy as np

CODECS = {".webm": ("libvpx-vp9", "yuv420p"), ".gif": ("gif", "rgb8")}


def flat(levels, height=32, width=32):
    """One grey frame for each level."""
    return np.tile(np.array(levels, dtype=np.uint8)[:, None, None, None], (1, height, width, 3))


def write_clip(path, frames, fps=16, rotation=0, pixel_aspect=None, flip=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    codec, pixels = CODECS.get(path.suffix.lower(), ("libx264", "yuv420p"))
    with av.open(str(path), "w", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream(codec, Fraction(fps), {"crf": "4"})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        stream.codec_context.pix_fmt = pixels
        if rotation or flip:
            stream.set_display_rotation(rotation, hflip=flip == "hflip", vflip=flip == "vflip")
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        for image in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())
    return path


def write_captioned(folder, name, frames, caption, **options):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).with_suffix(".txt").write_text(caption, encoding="utf-8")
    return write_clip(folder / name, frames, **options)
