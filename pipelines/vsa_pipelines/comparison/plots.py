"""The plots and the side-by-side video of a comparison. They use no pyplot, so no window or global state."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from vsa_backend._internal import Grid, Tiling
from vsa_pipelines.comparison.outputs import PLOT_MARK
from vsa_pipelines.comparison.recording import Snapshot
from vsa_pipelines.comparison.runs import Results, SparseRun
from vsa_pipelines.files import atomic_path
from vsa_pipelines.video import Frames

_HATCH: dict[str, Any] = {"hatch": "///", "fill": False, "linewidth": 0}


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=120, metadata=PLOT_MARK)


class _Row(NamedTuple):
    """Heat maps of one of the runs' `Figures`, on one scale."""

    figure: str
    label: str
    colours: str
    is_share: bool
    title: str  # formatted with the run


def plot_error(runs: Sequence[SparseRun]) -> Figure:
    return _plot_by_layer_and_step(
        runs,
        "Error against dense attention, by layer and step",
        _Row(
            "error",
            "relative error, mean of the heads",
            "magma",
            is_share=False,
            title="{0.label}\nerror {0.error:.3f}, worst head {0.worst_error:.3f}",
        ),
        _Row(
            "share_kept",
            "tiles kept",
            "viridis",
            is_share=True,
            title="{0.share_kept:.0%} of the tiles kept, dense included",
        ),
    )


def plot_mass(runs: Sequence[SparseRun]) -> Figure:
    return _plot_by_layer_and_step(
        runs,
        "Share of dense attention that falls on the kept tiles",
        _Row(
            "mass_kept",
            "mass kept",
            "viridis",
            is_share=True,
            title="{0.label}\n{0.mass_kept:.0%} on average",
        ),
    )


def _plot_by_layer_and_step(runs: Sequence[SparseRun], title: str, *rows: _Row) -> Figure:
    """A column for each run."""
    figure = Figure(figsize=(2.4 + 3.6 * len(runs), 2.2 + 2.2 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(runs), squeeze=False, sharex=True, sharey=True)
    for row, panels in zip(rows, grid, strict=True):
        values = [getattr(run.figures, row.figure) for run in runs]
        scale = Normalize(0, max(np.nanmax(values), 1e-3))
        for axes, run, value in zip(panels, runs, values, strict=True):
            image = axes.imshow(value, norm=scale, cmap=row.colours, aspect="auto", interpolation="nearest")
            axes.set_title(row.title.format(run), fontsize=11)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
            _mark_dense(axes, run)
        panels[0].set_ylabel("layer")
        figure.colorbar(
            image, ax=panels, label=row.label, format=PercentFormatter(1) if row.is_share else None
        )
    for axes in grid[-1]:
        axes.set_xlabel("step")
    figure.suptitle(title)
    if any(run.ran_dense.any() for run in runs):
        _add_legend(figure, [Patch(label="ran dense; shown as if sparse", edgecolor="grey", **_HATCH)])
    return figure


def _mark_dense(axes: Axes, run: SparseRun) -> None:
    layers, steps = run.ran_dense.shape
    if dense_steps := run.settings.dense_steps(steps):
        axes.axvspan(-0.5, dense_steps - 0.5, edgecolor="white", **_HATCH)
    if dense_layers := min(run.settings.dense_layers, layers):
        axes.axhspan(-0.5, dense_layers - 0.5, edgecolor="white", **_HATCH)
    axes.set(xlim=(-0.5, steps - 0.5), ylim=(layers - 0.5, -0.5))


def plot_quality(results: Results) -> Figure:
    runs = results.runs
    figure = Figure(figsize=(9, 4), layout="constrained")
    measures = {"PSNR against dense (dB)": "psnr", "SSIM against dense": "ssim"}
    for axes, (title, measure) in zip(figure.subplots(1, 2), measures.items(), strict=True):
        axes.axvline(1, color="grey", linestyle="--", label="as fast as dense")
        for run, marker in zip(runs, "osD^vP*X" * len(runs), strict=False):
            axes.plot(results.speedup(run), getattr(run.mean, measure), marker, markersize=9, label=run.label)
        axes.set(xlabel="speed-up of the whole video", ylabel=title)
        axes.ticklabel_format(useOffset=False)
        axes.margins(0.15)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle("Quality against speed: up and to the right is better")
    return figure


_STYLES: dict[str, dict[str, Any]] = {
    "query tile": {"edgecolor": "magenta", "fill": False, "linewidth": 2.5, "linestyle": "--", "zorder": 3},
    "kept": {"edgecolor": "cyan", "fill": False, "linewidth": 1.2, "zorder": 2},
    "dropped": {"facecolor": (0.5, 0.5, 0.5, 0.6), "edgecolor": (1, 1, 1, 0.25), "linewidth": 0.5},
}
_TINTS = {"query tile": (1, 0, 1, 0.7), "kept": (0, 1, 1, 0.45), "dropped": (0.5, 0.5, 0.5, 0.6)}
_COLUMNS = 3


def plot_tiles(frames: Frames, grid: Grid, snapshot: Snapshot, label: str) -> Figure:
    if snapshot.tile_of_token is None:
        figure, query = _plot_cubes(frames, grid, snapshot)
    else:
        figure, query = _plot_groups(frames, snapshot.tile_of_token.reshape(grid), snapshot.kept)
    kept, mass = snapshot.kept[query], snapshot.mass[query]
    figure.suptitle(
        f"One query tile keeps {kept.sum()} of {kept.size} tiles, and {1 - mass[~kept].sum():.0%} of its "
        f"dense attention\n{label}, layer {snapshot.layer}, head 0, step {snapshot.step}"
    )
    return figure


def _plot_groups(frames: Frames, tiles: NDArray[np.int64], kept: NDArray[np.bool_]) -> tuple[Figure, int]:
    """A few frames: above with a colour for each tile, below with what one query tile keeps. Also returns that tile."""
    spans = _frame_spans(len(frames), len(tiles), edge=1)
    times = np.unique(np.linspace(0, len(tiles) - 1, _COLUMNS + 2).round().astype(int))
    numbers = [spans[time][len(spans[time]) // 2] for time in times]
    _, height, width, _ = frames.shape
    middle, *place = _busiest_tile(frames[numbers], (height // tiles.shape[1], width // tiles.shape[2]))
    query = int(tiles[times[middle], *place])
    roles = np.where(tiles == query, 0, np.where(kept[query][tiles], 1, 2))
    # Neighbouring tile numbers come from the same halves, so they get neighbouring colours.
    overlays = (
        colormaps["turbo"](tiles / max(tiles.max(), 1), alpha=0.75),
        np.array(list(_TINTS.values()))[roles],
    )

    panel_width = 11 / (_COLUMNS + 2)
    size = max(panel_width * len(times), 7), 1.6 + 2 * min(panel_width * height / width, 4)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(2, len(times), squeeze=False)
    for row, overlay, name in zip(
        panels, overlays, ("a colour for each tile", "one query tile"), strict=True
    ):
        row[0].set_ylabel(name)
        for axes, time, number in zip(row, times, numbers, strict=True):
            for image in frames[number], overlay[time]:
                axes.imshow(image, extent=(0, width, height, 0), interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    for axes, number in zip(panels[0], numbers, strict=True):
        axes.set_title(f"frame {number}", fontsize=10)
    _add_legend(figure, [Patch(label=name, color=tint) for name, tint in _TINTS.items()])
    return figure, query


def _add_legend(figure: Figure, marks: list[Patch]) -> None:
    figure.legend(handles=marks, loc="outside lower center", ncols=len(marks), frameon=False)


def _plot_cubes(frames: Frames, grid: Grid, snapshot: Snapshot) -> tuple[Figure, int]:
    """One panel for each run of frames that a tile spans, showing the middle one. Also returns the query tile."""
    tiling = Tiling(grid)
    shape, edge = tiling.tiles_per_axis, tiling.edge
    spans = _frame_spans(len(frames), grid[0], edge)
    tile_size = edge * frames.shape[1] // grid[1], edge * frames.shape[2] // grid[2]
    shown = frames[[span[len(span) // 2] for span in spans]]
    query = _busiest_tile(shown, tile_size)
    row = np.ravel_multi_index(query, shape)
    kept, mass = snapshot.kept[row].reshape(shape), snapshot.mass[row].reshape(shape)

    columns, rows = min(_COLUMNS, len(spans)), math.ceil(len(spans) / _COLUMNS)
    panel_height = min(11 / _COLUMNS * frames.shape[1] / frames.shape[2], 5)
    figure = Figure(
        figsize=(max(11 * columns / _COLUMNS, 7), 1.1 + rows * (panel_height + 0.3)), layout="constrained"
    )
    for time, span in enumerate(spans):
        axes = figure.add_subplot(rows, columns, time + 1)
        _draw_tiles(axes, shown[time], tile_size, kept[time], query[1:] if time == query[0] else None)
        shares = f"{mass[time][kept[time]].sum():.0%} kept, {mass[time][~kept[time]].sum():.0%} dropped"
        axes.set_title(f"frames {span[0]} to {span[-1]}: {shares}", fontsize=10)
    _add_legend(figure, [Patch(label=name, **style) for name, style in _STYLES.items()])
    return figure, int(row)


def _frame_spans(num_frames: int, token_frames: int, edge: int) -> list[range]:
    """Of each `edge` tokens in time. The first token covers what is left over: one frame in most models."""
    stride = (num_frames - 1) / max(token_frames - 1, 1)  # in MiniMax H3, an average
    ends = [
        num_frames - round(stride * max(token_frames - end, 0))
        for end in range(edge, token_frames + edge, edge)
    ]
    return [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _busiest_tile(shown: Frames, tile_size: tuple[int, int]) -> tuple[int, int, int]:
    """In the middle panel, the tile that differs most from that frame's usual colour: likely the subject."""
    time = (len(shown) - 1) // 2
    contrast = np.abs(shown[time] - np.median(shown[time], axis=(0, 1))).sum(axis=-1)
    for axis, size in enumerate(tile_size):
        contrast = np.add.reduceat(contrast, range(0, contrast.shape[axis], size), axis=axis)
    row, column = np.unravel_index(contrast.argmax(), contrast.shape)
    return time, int(row), int(column)


def _draw_tiles(
    axes: Axes,
    frame: Frames,
    tile_size: tuple[int, int],
    kept: NDArray[np.bool_],
    query: tuple[int, int] | None,
) -> None:
    height, width, _ = frame.shape
    axes.imshow(frame, extent=(0, width, height, 0))
    axes.set_axis_off()
    tiles = [(place, "kept" if is_kept else "dropped") for place, is_kept in np.ndenumerate(kept)]
    for (row, column), style in tiles + ([] if query is None else [(query, "query tile")]):
        top, left = row * tile_size[0], column * tile_size[1]
        size = min(tile_size[1], width - left), min(tile_size[0], height - top)
        axes.add_patch(Rectangle((left, top), *size, clip_on=False, **_STYLES[style]))


_GAP = 4  # pixels
_ONE_ROW = 3  # more videos than this would be wider than browsers play


def montage(videos: Sequence[Frames], labels: Sequence[str]) -> Frames:
    num_frames, height, width, _ = videos[0].shape
    columns = len(videos) if len(videos) <= _ONE_ROW else math.ceil(math.sqrt(len(videos)))
    rows, strip = math.ceil(len(videos) / columns), 2 * max(8, min(height, width) // 28)
    canvas = np.zeros((num_frames, rows * (strip + height), columns * (width + _GAP) - _GAP, 3), np.uint8)
    for number, (video, label) in enumerate(zip(videos, labels, strict=True)):
        top, left = number // columns * (strip + height), number % columns * (width + _GAP)
        canvas[:, top : top + strip, left : left + width] = _label(label, strip, width)
        canvas[:, top + strip : top + strip + height, left : left + width] = video
    return canvas


def _label(text: str, height: int, width: int) -> Frames:
    image = Image.new("RGB", (width, height))
    font = ImageFont.load_default(size=height * 0.7)
    ImageDraw.Draw(image).text((width / 2, height / 2), text, fill="white", font=font, anchor="mm")
    return np.asarray(image)
