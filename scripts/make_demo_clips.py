"""Write clips like those that the demo model learned from, with captions, as `vsa finetune` reads them."""

import argparse
from pathlib import Path

import torch

from demo.clips import Painter, write_clips


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder")
    parser.add_argument("--count", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} exists. Choose another --output.")
    if args.count < 1:
        parser.error("--count must be at least 1.")
    torch.manual_seed(args.seed)
    write_clips(args.output, args.count, Painter())


if __name__ == "__main__":
    main()
