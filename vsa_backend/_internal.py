"""What `vsa_pipelines` and the scripts use of the op. Not public: any release may change these names."""

from vsa_backend.attention import DENSE_WINS_BELOW, attend
from vsa_backend.config import FASTWAN_SPARSITIES, Settings, release_sparsity
from vsa_backend.ops.backend import (
    KERNEL_HEAD_DIMS,
    choose_backend,
    device_obstacle,
    has_fp8,
    has_tma,
    quantises_dense,
)
from vsa_backend.ops.mass import tile_mass
from vsa_backend.ops.scores import select_tiles
from vsa_backend.ops.stages import Inputs
from vsa_backend.selection import DEFAULT_SPARSITY, kept_tiles
from vsa_backend.tiles import TILE_EDGE, TILE_TOKENS, Grid, Tiling, ceil_div
from vsa_backend.torch_backend.attention import sdpa
from vsa_backend.torch_backend.mean import tile_sizes
from vsa_backend.torch_backend.table import tile_table

__all__ = [
    "DEFAULT_SPARSITY",
    "DENSE_WINS_BELOW",
    "FASTWAN_SPARSITIES",
    "KERNEL_HEAD_DIMS",
    "TILE_EDGE",
    "TILE_TOKENS",
    "Grid",
    "Inputs",
    "Settings",
    "Tiling",
    "attend",
    "ceil_div",
    "choose_backend",
    "device_obstacle",
    "has_fp8",
    "has_tma",
    "kept_tiles",
    "quantises_dense",
    "release_sparsity",
    "sdpa",
    "select_tiles",
    "tile_mass",
    "tile_sizes",
    "tile_table",
]  # fmt: skip
