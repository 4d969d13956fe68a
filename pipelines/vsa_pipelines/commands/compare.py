import argparse
from pathlib import Path

from vsa_pipelines.console import UserError, report, say
from vsa_pipelines.files import check_writable, write_json
from vsa_pipelines.generation import options
from vsa_pipelines.generation.prompts import given_prompts

HELP = "Generate prompts densely and sparsely from one seed, and show what sparsity costs."

FILES = ("report.json", "comparison.mp4", "mass.png", "quality.png", "tiles.png")
REPORT, VIDEO, MASS, QUALITY, TILES = FILES


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    options.add_attention_options(parser, repeatable=True).add_argument(
        "--sparsity",
        type=options.parse_sparsity,
        nargs="+",
        action="extend",
        default=[],
        metavar="SHARE",
        help="shares of tiles dropped, a run each: 0.75 0.875; with commas, per layer (default: the model's)",
    )


def run(args: argparse.Namespace) -> None:
    prompts, folder = given_prompts(args), args.output.expanduser()
    check_writable(folder)
    if args.min_psnr is not None and not 0 <= args.min_psnr <= 100:
        raise UserError(f"--min-psnr is in dB, from 0 to 100, got {args.min_psnr}.")
    modes, precisions = (list(dict.fromkeys(given or ())) for given in (args.mode, args.precision))

    from vsa_pipelines.comparison.plots import montage, plot_mass, plot_quality, plot_tiles, save_figure
    from vsa_pipelines.comparison.report import build_report, summary
    from vsa_pipelines.comparison.runs import compare
    from vsa_pipelines.generation.job import check_layer_count, prepare_job, video_metadata
    from vsa_pipelines.video import write_video

    # Gates must be added while the model loads, so it is loaded in `vsa` mode if that is among them.
    args.mode = "vsa" if "vsa" in modes else next(iter(modes), None)
    args.precision = None
    job = prepare_job(args, None, args.device, len(prompts))
    for sparsity in args.sparsity:
        check_layer_count(job.model, sparsity)
    job.announce()
    if taken := [name for name in FILES if (folder / name).exists()]:
        say(f"Will replace {', '.join(taken)} in {folder}")
    results = compare(job, prompts, modes, args.sparsity, precisions or ["native"])

    labels = [run.label for run in results.runs]
    frames = montage([video.frames for video in results.shown], ["dense", *labels])
    sounds = [sound for video in results.shown for sound in video.sounds]
    figures = build_report(job, prompts, results, args.min_psnr)
    metadata = video_metadata(job, [run.settings for run in results.runs], figures["prompt"])
    write_video(frames, folder / VIDEO, job.model.fps, sounds, metadata)
    write_json(folder / REPORT, figures)
    save_figure(plot_mass(results.runs), folder / MASS)
    save_figure(plot_quality(results), folder / QUALITY)
    save_figure(
        plot_tiles(results.snapshot_frames, job.model.grid, results.snapshot, labels[0]), folder / TILES
    )
    report("\n".join([*summary(results, args.min_psnr), f"Wrote {', '.join(FILES)} in {folder}"]))
