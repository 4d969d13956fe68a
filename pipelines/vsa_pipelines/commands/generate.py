import argparse

from vsa_pipelines.commands import _options as options
from vsa_pipelines.generation.outputs import OutputFolder
from vsa_pipelines.generation.prompts import Faults, given_rows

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
    options.add_budget_options(options.add_attention_options(parser).add_mutually_exclusive_group())
    add = parser.add_argument_group("batches").add_argument
    add(
        "--num-videos",
        type=int,
        default=1,
        metavar="N",
        help="of each prompt, with seeds that count up (default: 1)",
    )
    add("--resume", action="store_true", help="make only the videos that the output lacks, and replace none")
    add(
        "--gpus-per-video",
        type=int,
        metavar="N",
        help="under torchrun, groups of N processes share out the videos (default: all split each video)",
    )


def run(args: argparse.Namespace) -> None:
    faults = Faults()
    rows = given_rows(args.prompt, args.prompt_file, args.encoding, faults)
    folder = OutputFolder(args.output)
    request = options.request_of(args)
    takes = folder.takes(rows, args.seed, args.num_videos, faults)

    from vsa_pipelines.generation.batch import make_videos
    from vsa_pipelines.generation.planning import plan
    from vsa_pipelines.generation.ranks import Ranks
    from vsa_pipelines.presets import read_preset

    ranks = Ranks.from_environment(args.gpus_per_video)
    planned = plan(request, read_preset(args.preset), takes, ranks, faults)
    make_videos(planned, folder, ranks, args.prompt_file, args.resume)
