"""Cosmos 3. Its text attends causally to itself, and [video | sound | actions] attends to the text and to itself."""

import math
from collections.abc import Mapping
from typing import Any

from vsa_backend.models.families.family import Family
from vsa_backend.tiles import Shape


class Cosmos3(Family):
    name = "Cosmos 3"
    blocks = ("layers",)
    attention = "self_attn"
    text = "last"
    leading_keys = "text"

    def grid(self, transformer: Any, arguments: Mapping[str, Any]) -> Shape:
        """With control videos there are several, which form no one grid."""
        grids = arguments["vision_token_shapes"]
        return tuple(grids[0]) if len(grids) == 1 else (sum([math.prod(grid) for grid in grids]),)
