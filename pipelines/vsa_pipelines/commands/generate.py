import argparse
import time
from contextlib import nullcontext

from vsa_pipelines.console import report, say
from vsa_pipelines.generation import options
from vsa_pipelines.generation.prompts import (
    claimed_name,
    given_prompts,
    names_a_folder,
    output_paths,
)

HELP = "Generate a video from a prompt."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_prompt_options(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        help="an mp4 file or a folder (default: the next free video-NNN.mp4)",
    )
    options.add_model_options(parser)
    options.add_video_options(parser)
    add = options.add_attention_options(parser).add_mutually_exclusive_group().add_argument
    add(
        "--sparsity",
        type=options.parse_sparsity,
        metavar="SHARE",
        help="share of tiles dropped; one a layer: 0,0.8,0.9; a ramp: 0.6:0.95 (default: the model's, else 0.875)",
    )
    add(
        "--tolerance",
        type=options.parse_tolerance,
        metavar="ERROR",
        help="relative error that each head may have, in place of a sparsity: 0.05; a ramp: 0.02:0.1",
    )


def run(args: argparse.Namespace) -> None:
    prompts = given_prompts(args)
    paths = output_paths(args.output, len(prompts))

    from vsa_backend.models import settings_of
    from vsa_pipelines.generation.error import reporting_error
    from vsa_pipelines.generation.job import (
        describe_attention,
        describe_peak_memory,
        prepare_job,
        video_metadata,
    )
    from vsa_pipelines.generation.ranks import Ranks
    from vsa_pipelines.video import write_video

    ranks = Ranks.from_environment()
    job = prepare_job(args, args.sparsity, ranks.device(args.device), len(prompts), args.tolerance)
    ranks.check(job.model, job.placement.device)
    if ranks.rank == 0:
        job.announce()
        if taken := [str(path) for path in paths if path.exists()]:
            say(f"Will replace {', '.join(taken)}")
    pipe = job.load(dense_if_faster=True)
    with ranks.sharing(pipe, job.model, job.placement.device), reporting_error(pipe, quiet=ranks.rank > 0):
        for number, (prompt, path) in enumerate(zip(prompts, paths, strict=True), start=1):
            if ranks.rank > 0:
                job.run(pipe, prompt, "latent")
                continue
            if args.prompt_file:
                say(f"Prompt {number} of {len(prompts)}: {prompt}")
            start = time.perf_counter()
            frames, sounds = job.video(pipe, prompt)
            metadata = video_metadata(job, [settings_of(pipe)], prompt)
            with claimed_name(path.parent) if names_a_folder(args.output) else nullcontext(path) as written:
                write_video(frames, written, job.model.fps, sounds, metadata)
            cost = f"{time.perf_counter() - start:.1f} s, {describe_peak_memory(job.placement.device)}"
            report(f"Wrote {written}: {describe_attention(job, pipe)}, {cost}")
