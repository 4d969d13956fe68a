import pytest
from PIL import Image

from tests.pipelines.data.make import GREEN, GREEN_IN, icc_profile
from vsa_pipelines.model.conditions import read_image


def read(path, image, profile):
    image.save(path, icc_profile=profile)
    return read_image(path).getpixel((0, 0))


# By each space's matrix to sRGB. They are not quite GREEN, since the stored values are rounded.
@pytest.mark.parametrize(("space", "shown"), [("Display P3", (14, 180, 60)), ("Adobe RGB", (21, 180, 58))])
@pytest.mark.parametrize(("name", "mode"), [("a.tiff", "RGB"), ("a.png", "RGBA"), ("a.png", "P")])
def test_a_wide_gamut_photo_is_converted_to_srgb(tmp_path, space, shown, name, mode):
    image = Image.new("RGB", (8, 8), GREEN_IN[space]).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert read(tmp_path / name, image, icc_profile(space)) == pytest.approx(shown, abs=1)


@pytest.mark.parametrize(
    ("mode", "stored", "shown"), [("L", 128, 188), ("I;16", 128 * 257, 188), ("LA", (128, 0), 255)]
)
def test_a_grey_profile_is_obeyed_and_transparency_is_kept(tmp_path, mode, stored, shown):
    pixel = read(tmp_path / "a.png", Image.new(mode, (8, 8), stored), icc_profile("linear grey"))
    assert pixel == pytest.approx([shown] * 3, abs=1)


@pytest.mark.parametrize("profile", [b"damaged", icc_profile("linear grey")], ids=["damaged", "grey"])
def test_a_profile_that_cannot_be_used_is_named(tmp_path, profile):
    with pytest.warns(UserWarning, match=r"ICC profile of .*a\.png"):
        assert read(tmp_path / "a.png", Image.new("RGB", (8, 8), GREEN), profile) == GREEN
