"""Who visits whom: what the attention kernels need to know about a sparse or a dense layer."""

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vsa_backend.kernels.lists import blank_bits, lists_with_text, reverse
from vsa_backend.kernels.pack import pack
from vsa_backend.kernels.plan import Plan
from vsa_backend.kernels.table import tile_table
from vsa_backend.kernels.tensors import Strided, boxes
from vsa_backend.kernels.work import WorkList, work_list
from vsa_backend.selection import Selection
from vsa_backend.tiles import TILE_EDGE, TILE_TOKENS, Tiling, ceil_div


class SparseSchedule:
    causal = False

    def __init__(self, tiling: Tiling, selection: Selection, text_mask: Tensor | None) -> None:
        _, height, width = (
            (0, TILE_EDGE, TILE_EDGE) if tiling.is_flat else tiling.grid
        )  # a run is a 4x4x4 grid
        self.tiling, self.lists = tiling, lists_with_text(selection, tiling)
        self.pitch = height * width, width  # tokens from a frame of a tile to the next, and from a row
        self.queries = tile_table(tiling, selection.indices.device)
        self.keys = self.queries if text_mask is None else tile_table(tiling, text_mask.device, text_mask)
        self.kept = blank_bits(self.lists, tiling.tiles)
        self.by_query = pack(self.lists, self.keys, tiling, self.kept)

    def tiles(self, tokens: int) -> int:
        return self.tiling.tiles

    def boxes(self, x: Strided) -> TensorDescriptor | None:
        return boxes(x, None if self.tiling.is_flat else self.pitch)

    def by_key(self) -> tuple[Plan, WorkList]:
        work, pieces = work_list(reverse(self.lists, self.tiling.tiles, self.tiling.tiles))
        return pack(pieces, self.queries, self.tiling), work


class DenseSchedule:
    """Every run of 64 tokens visits every other, which takes no table, plan or descriptor."""

    queries = keys = by_query = None
    pitch = None, None

    def __init__(self, causal: bool) -> None:
        self.causal = causal

    def tiles(self, tokens: int) -> int:
        return ceil_div(tokens, TILE_TOKENS)

    def boxes(self, x: Strided) -> None:
        return None

    def by_key(self) -> tuple[None, None]:
        return None, None


Schedule = SparseSchedule | DenseSchedule
