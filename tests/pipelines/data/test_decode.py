from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.pipelines.data.make import GREEN, GREEN_IN, flat, icc_profile, write_clip
from vsa_pipelines.data.decode import (
    ClipFormat,
    UnusableClip,
    choose_frames,
    decode_clip,
    decode_clips,
    is_read_as_before,
    make_buckets,
    nearest_bucket,
)
from vsa_pipelines.data.pictures import to_srgb

SQUARE = ((32, 32),)
FILM = Fraction(24000, 1001)


def levels(decoded):
    return decoded.frames.mean(axis=(1, 2, 3))


@pytest.mark.parametrize("name", ["a.mp4", "a.MOV", "a.webm", "a.mkv", "a.gif", "a.avi", "12:30 é.mp4"])
def test_every_container(tmp_path, name):
    path = write_clip(tmp_path / name, flat([0, 255, 255, 0, 255], 48, 64), fps=10)
    decoded = decode_clip(path, ClipFormat(SQUARE, 5, 10))
    assert decoded.frames.shape == (5, 32, 32, 3) and decoded.fps == 10
    assert levels(decoded) == pytest.approx([0, 255, 255, 0, 255], abs=3)


def test_tags_that_are_not_utf8(tmp_path):
    path = write_clip(tmp_path / "a.mp4", flat([0, 255]))
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", "VidéoHandler".encode("cp1252")))
    assert levels(decode_clip(path, ClipFormat(SQUARE, 2, 16))) == pytest.approx([0, 255], abs=3)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("fps", [16, 30, FILM])
def test_exactly_enough_frames_is_enough(tmp_path, suffix, fps):
    path = write_clip(tmp_path / f"a{suffix}", flat(range(0, 195, 3)), fps)
    decoded = decode_clip(path, ClipFormat(SQUARE, 65, float(fps), strict_fps=True))
    assert levels(decoded) == pytest.approx(range(0, 195, 3), abs=2)


def test_resampling_takes_the_nearest_frames_and_a_skip_gives_both_counts(tmp_path):
    path = write_clip(tmp_path / "a.mp4", flat(range(0, 202, 2)), FILM)
    decoded = decode_clip(path, ClipFormat(SQUARE, 65, 16, strict_fps=True))
    assert (decoded.fps, decoded.available) == (16, 67)
    assert levels(decoded) == pytest.approx([2 * round(tick * FILM / 16) for tick in range(65)], abs=2)
    with pytest.raises(UnusableClip, match=r"101 frames at 23\.98 fps are 67 at 16 fps, and 81 are needed"):
        decode_clip(path, ClipFormat(SQUARE, 81, 16, strict_fps=True))
    assert decode_clip(path, ClipFormat(SQUARE, 81, 16)).fps == pytest.approx(FILM)


@pytest.mark.parametrize(
    ("name", "cut", "open_gop"), [("a.mp4", 3, 0), ("a.mp4", 3, 1), ("a.mkv", 3, 1), ("a.mkv", 9, 1)]
)
def test_packets_that_lost_their_key_frame_take_no_time(tmp_path, name, cut, open_gop):
    options = {"x264-params": f"keyint=12:scenecut=0:bframes=3:b-adapt=0:open-gop={open_gop}"}
    whole = write_clip(tmp_path / "whole.mp4", flat(range(0, 240, 5)), options=options)
    with av.open(str(whole)) as source, av.open(str(tmp_path / name), "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][cut:]:
            packet.stream = stream
            copy.mux(packet)
    decoded = decode_clip(tmp_path / name, ClipFormat(SQUARE, 5, 16))
    assert levels(decoded) / 5 == pytest.approx([12, 13, 14, 15, 16], abs=0.4)
    assert decoded.available == 36
    assert is_read_as_before(whole, False) and not is_read_as_before(tmp_path / name, False)


def test_a_slow_clip_keeps_its_own_rate():
    wanted = ClipFormat(SQUARE, 5, 16, strict_fps=True)
    assert choose_frames(np.arange(9) / 8, wanted) == ([0, 1, 2, 3, 4], 8, 9)


@given(st.lists(st.floats(0.001, 0.3), min_size=9, max_size=60), st.integers(1, 9), st.floats(1, 60))
def test_frames_are_in_order_and_only_a_resampled_clip_repeats_any(gaps, needed, fps):
    indices, rate, available = choose_frames(np.cumsum(gaps), ClipFormat(SQUARE, needed, fps))
    assert len(indices) == needed and indices == sorted(indices)
    assert indices[0] == 0 and indices[-1] < len(gaps) and needed <= available <= len(gaps)
    assert rate == fps or indices == list(range(needed))


@given(st.lists(st.floats(-0.2, 0.2), min_size=20, max_size=20), st.floats(8, 40))
def test_jitter_repeats_no_frame(jitter, own_fps):
    indices, *_ = choose_frames((np.arange(20) + jitter) / own_fps, ClipFormat(SQUARE, 9, 16))
    assert len(set(indices)) == 9


@pytest.mark.parametrize(
    ("times", "repeats"),
    [
        ([*np.arange(150) / 60, 15], 0),
        ([*np.arange(15) / 10, *np.arange(45, 90) / 30], 9),
        ([*np.arange(15) / 30, *np.arange(45, 90) / 30], 15),
    ],
    ids=["a late last frame", "10 fps and then 30", "a pause"],
)
def test_a_variable_rate_shows_each_frame_at_its_time(tmp_path, times, repeats):
    path = write_clip(tmp_path / "a.mp4", flat(np.minimum(80 * np.array(times), 255)), 60, times=times)
    said = []
    ((_, decoded),) = decode_clips([path], ClipFormat(SQUARE, 33, 16), said.append)
    on_screen = [max(time for time in times if time <= tick / 16) for tick in range(33)]
    ahead = [max(time for time in times if time <= (tick + 0.5) / 16) for tick in range(33)]
    shown = levels(decoded) / 80
    assert all(shown > np.array(on_screen) - 0.04) and all(shown < np.array(ahead) + 0.04)
    assert decoded.fps == 16 and len(said) == bool(repeats)
    assert all(f"a.mp4 in {repeats} of its 33" in line for line in said)


def test_the_reported_rate_is_that_of_the_frames_used():
    times = np.array([*np.arange(20) / 60, 0.5, 0.7])
    assert choose_frames(times, ClipFormat(SQUARE, 17, 16)) == (list(range(17)), pytest.approx(60), 22)


@pytest.mark.parametrize("first_field", ["tff", "bff"])
def test_an_interlaced_clip_shows_its_first_fields_and_keeps_its_other_tags(tmp_path, first_field):
    moments = flat([0] * 8, 64, 64)
    for moment, image in enumerate(moments):
        image[:, 8 * moment : 8 * moment + 8] = 255
    woven, later = moments[::2].copy(), slice(first_field == "tff", None, 2)
    woven[:, later] = moments[1::2, later]
    path = write_clip(tmp_path / "a.mp4", woven, flip="hflip", first_field=first_field)
    frames = decode_clip(path, ClipFormat(((64, 64),), 4, 16)).frames
    assert np.abs(frames[:, 4:-4, ::-1].astype(int) - moments[::2, 4:-4]).mean() < 2  # 32 when combed


@pytest.mark.parametrize(
    ("rotation", "shape", "corner"),
    [(0, (32, 64), (0, 0)), (90, (64, 32), (-1, 0)), (-90, (64, 32), (0, -1)), (180, (32, 64), (-1, -1))],
)
def test_a_rotation_tag_is_obeyed(tmp_path, rotation, shape, corner):
    frames = flat([0], 64, 128)
    frames[:, :32, :32] = 255
    path = write_clip(tmp_path / "phone.mov", frames, rotation=rotation)
    (image,) = decode_clip(path, ClipFormat(((32, 64), (64, 32)), 1, 16)).frames
    assert image.shape[:2] == shape and image[corner].min() > 250


@pytest.mark.parametrize(
    ("rotation", "flip", "corner"),
    [(0, "hflip", (0, -1)), (0, "vflip", (-1, 0)), (90, "hflip", (-1, -1)), (90, "vflip", (0, 0))],
)
def test_a_mirror_tag_is_obeyed_after_the_rotation(tmp_path, rotation, flip, corner):
    frames = flat([0], 64, 128)
    frames[:, :32, :32] = 255
    path = write_clip(tmp_path / "selfie.mov", frames, rotation=rotation, flip=flip)
    (image,) = decode_clip(path, ClipFormat(((32, 64), (64, 32)), 1, 16)).frames
    assert image.shape[:2] == ((64, 32) if rotation else (32, 64)) and image[corner].min() > 250


def write_planes(path, codec, pixels, planes, size=(32, 32), **tags):
    """Two frames of one colour, given as the codec stores it."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 16, {"crf": "1"})
        for name, value in {"height": size[0], "width": size[1], "pix_fmt": pixels, **tags}.items():
            setattr(stream.codec_context, name, value)
        for _ in range(2):
            frame = av.VideoFrame(size[1], size[0], pixels)
            for plane, value in zip(frame.planes, planes, strict=True):
                plane.update(np.resize(value, plane.buffer_size // value.itemsize).tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def colour(path):
    return decode_clip(path, ClipFormat(SQUARE, 2, 16)).frames.mean(axis=(0, 1, 2))


RED_709, RED_601 = np.uint8([63, 102, 240]), np.uint8([81, 90, 240])


@pytest.mark.parametrize(
    ("size", "red", "tags"),
    [
        ((720, 1280), RED_709, {}),
        ((480, 640), RED_601, {}),
        ((720, 1280), RED_601, {"colorspace": 6}),
        ((480, 640), RED_709, {"colorspace": 1}),
    ],
)
def test_the_colour_matrix_is_the_tagged_one_or_that_of_the_size(tmp_path, size, red, tags):
    path = write_planes(tmp_path / "a.mp4", "libx264", "yuv420p", red, size, **tags)
    assert colour(path) == pytest.approx([255, 0, 0], abs=4)


@pytest.mark.parametrize(("transfer", "white"), [(18, 0.75), (16, 0.58)])  # HLG and PQ, from ITU-R BT.2408
def test_the_white_of_an_hdr_clip_stays_white_and_is_reported(tmp_path, transfer, white):
    tags = {"color_trc": transfer, "color_primaries": 9, "colorspace": 9}
    planes = np.uint16([64 + 876 * white, 512, 512])
    path = write_planes(tmp_path / "a.mp4", "libx264", "yuv420p10le", planes, (64, 64), **tags)
    said = []
    ((_, decoded),) = decode_clips([path], ClipFormat(SQUARE, 2, 16), said.append)
    assert decoded.frames.min() > 245 and "converted from HDR" in said[0]


def test_a_wide_gamut_is_converted_by_its_tag_or_its_profile(tmp_path):
    stored = np.tile(np.uint8(GREEN_IN["Display P3"]), (2, 32, 32, 1))
    tagged = write_clip(tmp_path / "a.mp4", stored, options={"color_primaries": "12", "color_trc": "13"})
    plain = decode_clip(write_clip(tmp_path / "b.mp4", stored), ClipFormat(SQUARE, 1, 16)).frames[0]
    by_little_cms = to_srgb(Image.fromarray(plain), icc_profile("Display P3"), tagged)  # with YUV's rounding
    assert colour(tagged) == pytest.approx(by_little_cms.getpixel((0, 0))[:3], abs=4)
    for still in tmp_path / "a.png", tmp_path / "a.jpg":  # the frames of PNG and Motion JPEG clips
        Image.fromarray(stored[0]).save(still, icc_profile=icc_profile("Display P3"), quality=100)
        (image,) = decode_clip(still, ClipFormat(SQUARE, 1, 16)).frames
        assert image[0, 0] == pytest.approx(GREEN, abs=6)


@pytest.mark.parametrize(("alpha", "red"), [(0, 0), (128, 128), (255, 255)])
def test_transparent_pixels_hide_their_colour(tmp_path, alpha, red):
    webm = write_planes(tmp_path / "a.webm", "libvpx-vp9", "yuva420p", [*RED_601, np.uint8(alpha)])
    mov = write_planes(tmp_path / "a.mov", "png", "rgba", [np.uint8([255, 0, 0, alpha])])
    assert [*colour(webm), *colour(mov)] == pytest.approx([red, 0, 0] * 2, abs=4)


def test_cropping_is_central_and_does_not_stretch(tmp_path):
    frames = flat([0], 32, 96)
    frames[:, :, 32:64] = (255, 0, 0)
    (image,) = decode_clip(write_clip(tmp_path / "a.mp4", frames), ClipFormat(SQUARE, 1, 16)).frames
    assert image[:, 3:-3].mean(axis=(0, 1)) == pytest.approx([255, 0, 0], abs=6)


def test_wide_pixels_are_widened(tmp_path):
    path = write_clip(tmp_path / "dvd.mp4", flat([9]), pixel_aspect=2)
    assert decode_clip(path, ClipFormat(((32, 32), (16, 32)), 1, 16)).frames.shape == (1, 16, 32, 3)


@pytest.mark.parametrize("kept", [0, 0.01, 0.5])
def test_a_cut_off_file_is_unusable(tmp_path, kept):
    noise = np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), dtype=np.uint8)
    path = write_clip(tmp_path / "a.mp4", noise)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(UnusableClip):
        decode_clip(path, ClipFormat(SQUARE, 9, 16))


def test_common_shapes_find_their_bucket():
    buckets = make_buckets((480, 832), (16, 16))
    shapes = [(1080, 1920), (1920, 1080), (512, 512), (480, 640)]
    expected = [(480, 832), (832, 480), (624, 624), (544, 720)]
    assert [nearest_bucket(buckets, *shape) for shape in shapes] == expected


@given(st.integers(1, 80), st.integers(1, 80), st.sampled_from([8, 16, 32]))
def test_no_bucket_is_invalid_or_larger_than_asked_for(rows, columns, multiple):
    size = (rows * multiple, columns * multiple)
    buckets = make_buckets(size, (multiple, multiple))
    assert buckets[0] == size
    for height, width in buckets:
        assert 0.8 <= height * width / (size[0] * size[1]) <= 1 and height % multiple == width % multiple == 0
