import argparse
from pathlib import Path

HELP = "Measure time and memory on this GPU, beside dense attention and any installed FastVideo or comfy-kitchen."

SUITES = {
    "op": "the attention op, forward and backward",
    "block": "a Wan block of real size with random weights",
    "compiled": "the 1.3B block under torch.compile",
    "families": "a block of each other family",
    "video": "50 steps of Wan 1.3B with its decoding, and of two blocks of 14B: stock, sparse and the fast preset",
    "few-steps": "a four-step video with a LoRA, stock and with the fast preset: warm, and as a whole command",
    "scaling": "from 3 thousand to 330 thousand tokens",
    "grids": "other grids, at head_dim 64 and 128",
    "masks": "a window, a random mask and one with uneven rows, beside FlexAttention",
    "stages": "each stage beside its plain PyTorch form",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite",
        nargs="+",
        choices=[*SUITES, "all"],
        default=["op", "block"],
        metavar="SUITE",
        help="; ".join(f"{name}: {what}" for name, what in SUITES.items()) + "; or all (default: op block)",
    )
    parser.add_argument(
        "--workload", nargs="+", metavar="NAME", help="only these of the suites' workloads, such as 480p"
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("bench.json"), help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    from vsa_pipelines.bench.report import run_suites

    run_suites(list(SUITES) if "all" in args.suite else args.suite, args.workload, args.output)
