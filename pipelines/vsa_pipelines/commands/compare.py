import argparse
from pathlib import Path
from typing import Any

from vsa_pipelines.commands import _options as options
from vsa_pipelines.console import UserError, report
from vsa_pipelines.files import check_writable, write_json
from vsa_pipelines.generation.prompts import given_prompts

HELP = "Generate prompts densely and sparsely from one seed, and show what sparsity costs."

FILES = ("report.json", "comparison.mp4", "error.png", "mass.png", "quality.png", "tiles.png")
REPORT, VIDEO, ERROR, MASS, QUALITY, TILES = FILES

# Nobody repeats these to compare videos, so the last value wins, as in the other commands.
_LAST_WINS = ("device", "dtype", "offload", "compile", "backend", "output", "min_psnr", "encoding")


class _StoreOnce(argparse.Action):
    """Some options repeat to make more runs, so one that does not must not drop its first value in silence."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        first = vars(namespace).setdefault("first_values", {}).setdefault(self.dest, value)
        if value != first and self.dest not in _LAST_WINS:
            raise argparse.ArgumentError(
                self,
                "given twice, but all runs share it. --sparsity, --tolerance, --mode and --precision may "
                "repeat; for another value of this option, run the command again",
            )
        setattr(namespace, self.dest, value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.register("action", None, _StoreOnce)
    options.add_prompt_options(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FOLDER", help=f"for {', '.join(FILES)}"
    )
    parser.add_argument(
        "--min-psnr",
        type=float,
        metavar="DB",
        help="name the fastest setting that holds this on every prompt",
    )
    options.add_model_options(parser)
    options.add_video_options(parser)
    options.add_budget_options(options.add_attention_options(parser, repeatable=True), "A run for each value")


def run(args: argparse.Namespace) -> None:
    prompts, folder = given_prompts(args.prompt, args.prompt_file, args.encoding), args.output.expanduser()
    check_writable(folder)
    options.check_min_psnr(args.min_psnr)
    modes, precisions = (list(dict.fromkeys(given or ())) for given in (args.mode, args.precision))
    others = [mode for mode in modes if mode in ("vsa", "pooled")]
    if args.tolerance and others and not ("grouped" in modes and args.sparsity):
        raise UserError(f"--tolerance needs --mode grouped, and --mode {others[0]} needs a --sparsity.")

    from vsa_pipelines.comparison.outputs import VIDEO_MARK, check_outputs
    from vsa_pipelines.comparison.plots import (
        montage,
        plot_error,
        plot_mass,
        plot_quality,
        plot_tiles,
        save_figure,
    )
    from vsa_pipelines.comparison.report import build_report, summary
    from vsa_pipelines.comparison.runs import compare
    from vsa_pipelines.generation.inputs import Fingerprints
    from vsa_pipelines.generation.records import as_metadata, record_of
    from vsa_pipelines.generation.running import announce
    from vsa_pipelines.model.resolve import check_layer_count, resolve
    from vsa_pipelines.presets import read_preset
    from vsa_pipelines.video import write_video

    # Gates must be added while the model loads, so it is loaded in `vsa` mode if that is among them.
    mode = "vsa" if "vsa" in modes else next(iter(modes), None)
    request = options.request_of(args, mode=mode, precision=None, sparsity=None, tolerance=None)
    if args.tolerance and mode in (None, "auto") and not (args.model or args.adapter):
        request = request.with_values(model="demo")  # without the gates of its adapter
    job = resolve(request, read_preset(args.preset)).compiled_if_faster(len(prompts))
    for sparsity in args.sparsity:
        check_layer_count(job.model, sparsity)
    check_outputs(job, args.prompt_file, named=[], derived=[folder / name for name in FILES])
    inputs = Fingerprints().described(job)  # now, since a file may be moved during the run
    announce(job)
    results = compare(job, prompts, modes, args.sparsity, precisions, args.tolerance)

    labels = [run.label for run in results.runs]
    frames = montage([video.frames for video in results.shown], ["dense", *labels])
    sounds = [sound for video in results.shown for sound in video.sounds]
    figures = build_report(job, inputs, prompts, results, args.min_psnr)
    record = record_of(job, [run.settings for run in results.runs], figures["prompt"], inputs)
    write_video(frames, folder / VIDEO, job.video.rate, sounds, as_metadata(record) | VIDEO_MARK)
    write_json(folder / REPORT, figures)
    save_figure(plot_error(results.runs), folder / ERROR)
    save_figure(plot_mass(results.runs), folder / MASS)
    save_figure(plot_quality(results), folder / QUALITY)
    save_figure(
        plot_tiles(results.snapshot_frames, job.model.grid(job.video), results.snapshot, labels[0]),
        folder / TILES,
    )
    report("\n".join([*summary(results, args.min_psnr), f"Wrote {', '.join(FILES)} in {folder}"]))
