import argparse
from pathlib import Path

from vsa_pipelines.console import report, say
from vsa_pipelines.files import check_writable, write_json
from vsa_pipelines.generation import options
from vsa_pipelines.generation.prompts import clean_prompt

HELP = "Generate one prompt densely and sparsely from one seed, and show what sparsity costs."

FILES = ("report.json", "comparison.mp4", "mass.png", "quality.png", "tiles.png")
REPORT, VIDEO, MASS, QUALITY, TILES = FILES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="what the video shows")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FOLDER", help=f"for {', '.join(FILES)}"
    )
    options.add_model_options(parser)
    options.add_video_options(parser)
    options.add_attention_options(parser).add_argument(
        "--sparsity",
        type=options.parse_sparsity,
        nargs="+",
        action="extend",
        default=[],
        metavar="SHARE",
        help="shares of tiles dropped, a run each: 0.75 0.875; with commas, per layer (default: the model's)",
    )


def run(args: argparse.Namespace) -> None:
    prompt, folder = clean_prompt(args.prompt), args.output.expanduser()
    check_writable(folder)

    from vsa_pipelines.comparison.plots import montage, plot_mass, plot_quality, plot_tiles, save_figure
    from vsa_pipelines.comparison.report import build_report, summary
    from vsa_pipelines.comparison.runs import compare
    from vsa_pipelines.generation.job import check_layer_count, prepare_job
    from vsa_pipelines.video import write_video

    job = prepare_job(args, None, args.device)
    for sparsity in args.sparsity:
        check_layer_count(job.model, sparsity)
    job.announce()
    if taken := [name for name in FILES if (folder / name).exists()]:
        say(f"Will replace {', '.join(taken)} in {folder}")
    results = compare(job, prompt, args.sparsity)

    runs = results.runs
    videos = [results.dense.frames, *(run.video.frames for run in runs)]
    sounds = [sound for timed in (results.dense, *(run.video for run in runs)) for sound in timed.sounds]
    write_video(
        montage(videos, ["dense", *(run.label for run in runs)]), folder / VIDEO, job.model.fps, sounds
    )
    write_json(folder / REPORT, build_report(job, prompt, results))
    save_figure(plot_mass(runs), folder / MASS)
    save_figure(plot_quality(runs), folder / QUALITY)
    save_figure(
        plot_tiles(runs[0].video.frames, job.model.grid, results.snapshot, runs[0].label), folder / TILES
    )
    report("\n".join([*summary(results), f"Wrote {', '.join(FILES)} in {folder}"]))
