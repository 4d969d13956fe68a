import argparse

HELP = "Say which backend this machine gets, and why."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    import torch

    from vsa_pipelines.machine import describe_backends, installation_advice, versions

    print(", ".join(f"{name} {version or 'not installed'}" for name, version in versions().items()))
    print(*describe_backends(), sep="\n")
    if advice := installation_advice(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        print(f"note: {advice}")
