import argparse

from vsa_pipelines.console import report
from vsa_pipelines.requirements import check_requirements

HELP = "Say which backend this machine gets, and whether and how a model is supported."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", metavar="ID_OR_FOLDER", help="a diffusers pipeline; only its configs and headers are read"
    )


def run(args: argparse.Namespace) -> None:
    import torch

    from vsa_pipelines.machine import describe_backends, installation_advice, versions

    print(", ".join(f"{name} {version or 'not installed'}" for name, version in versions().items()))
    print(*describe_backends(), sep="\n")
    if advice := installation_advice(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        print(f"note: {advice}")
    if args.model is not None:
        check_requirements()
        from vsa_pipelines.model.support import describe_support

        report("\n".join(describe_support(args.model)))
