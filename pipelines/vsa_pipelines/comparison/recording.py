"""What several settings do to each layer's attention, measured on the q, k and v of one real run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vsa_backend._internal import Settings, Step, budget_for
from vsa_backend.models._internal import LayerView, patch_of, transformers_of, watch_layers
from vsa_pipelines.model.resolve import Job


@dataclass(frozen=True)
class Snapshot:
    """The first head of one layer at one step. `kept` and `mass` are [query tiles, key tiles]."""

    layer: int
    step: int
    kept: NDArray[np.bool_]
    mass: NDArray[np.float32]
    tile_of_token: NDArray[np.int64] | None  # for each video token, if tiles are grouped by content


class Figures(NamedTuple):
    """Each is [layers, steps], with NaN where a cache skipped the layer."""

    error: NDArray[np.float64]  # the heads' mean
    worst_error: NDArray[np.float64]
    share_kept: NDArray[np.float64]  # of the tile pairs
    mass_kept: NDArray[np.float64]  # of dense attention's softmax


class Recorder:
    """Scores settings of one mode on the same q, k and v.

    Dense steps and layers are scored as if they were sparse, which shows what keeping them dense saves.
    """

    def __init__(self, job: Job, settings: Sequence[Settings]) -> None:
        self._settings = [replace(each, dense_fraction=0, dense_layers=0) for each in settings]
        layers, steps = job.model.layers, job.steps
        self._figures = np.full((len(settings), len(Figures._fields), layers, steps), np.nan)
        self.snapshot: Snapshot | None = None
        sparsity = settings[0].sparsity
        shown = np.flatnonzero(sparsity) if isinstance(sparsity, tuple) and any(sparsity) else range(layers)
        self._snapshot_layer = int(shown[len(shown) // 2])

    @property
    def figures(self) -> list[Figures]:
        return [Figures(*each) for each in self._figures]

    def watching(self, pipe: Any) -> AbstractContextManager[None]:
        patch = patch_of(next(iter(transformers_of(pipe).values())))
        return watch_layers(pipe, partial(self._before_attention, patch))

    def _before_attention(self, patch: Any, layer: int, view: LayerView) -> None:
        step = patch.thread.running.step
        # The prompt's pass comes before the negative prompt's, or is the last sample of a joint pass.
        if np.isnan(self._figures[0, 0, layer, step.number]):
            last: dict[str, Any] = {
                name: x[-1:] for name, x in view.inputs._asdict().items() if isinstance(x, Tensor)
            }
            self._record(layer, step, replace(view, inputs=view.inputs._replace(**last)))

    def _record(self, layer: int, step: Step, view: LayerView) -> None:
        for number, settings in enumerate(self._settings):
            budget = budget_for(settings, layer, step)
            top_k = budget.top_k(view.tiling.video_tiles)
            errors, shares = view.error_and_share(top_k, budget.tolerance, settings.precision == "int8").cpu()
            kept = view.selection(top_k, budget.tolerance).to_mask()
            figures = errors.mean(), errors.max(), shares.mean(), view.mass_kept(kept)
            self._figures[number, :, layer, step.number] = figures
            # The last that runs up to the middle step stays: a cache may skip that one.
            if number == 0 and layer == self._snapshot_layer and step.number <= step.total // 2:
                arrays = kept[0, 0].cpu().numpy(), view.mass[0, 0].cpu().numpy()
                self.snapshot = Snapshot(layer, step.number, *arrays, _tile_of_token(view))


def _tile_of_token(view: LayerView) -> NDArray[np.int64] | None:
    if view.order is None:
        return None
    return view.order[0, 0, view.tiling.video].argsort().cpu().numpy() // view.tiling.edge
