"""How much of each layer's dense attention its selection keeps, measured from the q and k of a real run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vsa_backend._internal import kept_tiles
from vsa_backend.models._internal import LayerView, patch_of, transformers_of, watch_layers
from vsa_pipelines.generation.job import Job


@dataclass(frozen=True)
class Snapshot:
    """The first head of one layer at one step. `kept` and `mass` are [query tiles, key tiles]."""

    layer: int
    step: int
    kept: NDArray[np.bool_]
    mass: NDArray[np.float32]
    tile_of_token: NDArray[np.int64] | None  # for each video token, if tiles are grouped by content


class MassRecorder:
    """Scores several sparsities, each a value for every layer, on the same q and k.

    Dense steps and layers are scored as if they were sparse, which shows what keeping them dense saves.
    """

    def __init__(self, job: Job, sparsities: Sequence[Sequence[float]]) -> None:
        self._sparsities = sparsities
        layers, steps = len(sparsities[0]), job.steps
        self.mass_kept = np.full((len(sparsities), layers, steps), np.nan)
        self.snapshot: Snapshot | None = None
        sparse_layers = np.flatnonzero(sparsities[0]) if any(sparsities[0]) else range(layers)
        self._snapshot_at = int(sparse_layers[len(sparse_layers) // 2]), steps // 2

    def watching(self, pipe: Any) -> AbstractContextManager[None]:
        patch = patch_of(next(iter(transformers_of(pipe).values())))
        return watch_layers(pipe, partial(self._before_attention, patch))

    def _before_attention(self, patch: Any, layer: int, view: LayerView) -> None:
        step = patch.thread.running.step.number
        # The prompt's pass comes before the negative prompt's, or is the last sample of a joint pass.
        if np.isnan(self.mass_kept[0, layer, step]):
            x = view.inputs
            last = x._replace(q=x.q[-1:], k=x.k[-1:], v=x.v[-1:])
            last = last if x.text_mask is None else last._replace(text_mask=x.text_mask[-1:])
            self._record(layer, step, replace(view, inputs=last))

    def _record(self, layer: int, step: int, view: LayerView) -> None:
        for number, sparsities in enumerate(self._sparsities):
            kept = view.selection(kept_tiles(sparsities[layer], view.tiling.video_tiles)).to_mask()
            self.mass_kept[number, layer, step] = view.share_kept(kept)
            if number == 0 and (layer, step) == self._snapshot_at:
                arrays = kept[0, 0].cpu().numpy(), view.mass[0, 0].cpu().numpy()
                self.snapshot = Snapshot(layer, step, *arrays, _tile_of_token(view))


def _tile_of_token(view: LayerView) -> NDArray[np.int64] | None:
    if view.order is None:
        return None
    return view.order[0, 0, view.tiling.video].argsort().cpu().numpy() // view.tiling.edge
