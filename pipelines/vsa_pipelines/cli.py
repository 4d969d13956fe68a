"""The `vsa` command."""

import argparse
import atexit
import gc
import importlib
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from vsa_pipelines import commands
from vsa_pipelines.console import OUT_OF_HOST_MEMORY, UserError, is_out_of_host_memory, lenient_streams, say
from vsa_pipelines.requirements import check_requirements

INTERRUPTED = 130  # the shell's status for Ctrl-C


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vsa", description="Generate and fine-tune video with Video Sparse Attention."
    )
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        if found.name.startswith("_"):
            continue
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        subparser = subparsers.add_parser(found.name, help=command.HELP, description=command.HELP)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


@lenient_streams()
def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. With VSA_TRACEBACK=1, errors keep their traceback."""
    args = build_parser().parse_args(argv)
    args.argv = list(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            if args.command != "info":  # it reports on any installation
                check_requirements()
            args.run(args)
    except (UserError, OSError) as error:
        if os.environ.get("VSA_TRACEBACK"):
            raise
        say(f"vsa {args.command}: error: {error}")
        return 1
    except (MemoryError, RuntimeError) as error:
        if os.environ.get("VSA_TRACEBACK") or not is_out_of_host_memory(error):
            raise
        say(f"vsa {args.command}: error: {OUT_OF_HOST_MEMORY}")
        return 1
    except KeyboardInterrupt:
        say(f"vsa {args.command}: interrupted")
        return INTERRUPTED
    return 0


def run_program() -> NoReturn:
    """`main`, as a process of its own, which need not look after the million objects that the libraries make.

    Python would search them all for garbage several times while importing, and free them one by one at the end.
    Each of the two takes about a second.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    status = None

    @atexit.register  # before the libraries' handlers, so it runs after them
    def exit_at_once() -> None:
        if status == 0:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(0)

    status = main()
    sys.exit(status)
