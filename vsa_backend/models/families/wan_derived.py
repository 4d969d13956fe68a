"""The models that have Wan's blocks, each with its own copy of the layers."""

from vsa_backend.models.families.family import Family, PatchedFamily


class SkyReelsV2(PatchedFamily):
    name = "SkyReels V2"
    blocks = ("blocks",)


class WanAnimate(PatchedFamily):
    name = "Wan Animate"
    blocks = ("blocks",)


class ChronoEdit(PatchedFamily):
    name = "ChronoEdit"
    blocks = ("blocks",)


class AnyFlow(PatchedFamily):
    name = "AnyFlow"
    blocks = ("blocks",)
    channel_axis = 2


class Helios(Family):
    """Earlier chunks of the video come first, at three resolutions, so the tokens form no grid."""

    name = "Helios"
    blocks = ("blocks",)
