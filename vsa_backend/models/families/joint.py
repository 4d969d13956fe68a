"""The models whose layers take the text as a second input, and attend over text and video together."""

from vsa_backend.models.families.family import Family, PatchedFamily


class PAN2(PatchedFamily):
    name = "PAN2"
    attention = "attn"
    text = "last"


class MotifVideo(PatchedFamily):
    name = "MotifVideo"
    blocks = ("transformer_blocks", "single_transformer_blocks")
    attention = "attn"
    text = "last"


class FramePack(Family):
    """Earlier frames come first, at three resolutions, so the tokens form no grid."""

    name = "FramePack"
    blocks = ("transformer_blocks", "single_transformer_blocks")
    attention = "attn"
    text = "last"


class Mochi(PatchedFamily):
    name = "Mochi"
    text = "last"


class EasyAnimate(PatchedFamily):
    name = "EasyAnimate"
    text = "first"


class ConsisID(PatchedFamily):
    name = "ConsisID"
    text = "first"
    channel_axis = 2
