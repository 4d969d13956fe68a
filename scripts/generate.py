"""`vsa generate` as a script, to split a video across GPUs, or share a batch among them:

torchrun --nproc-per-node 4 scripts/generate.py "a fox in snow" --model Wan-AI/Wan2.1-T2V-14B-Diffusers
"""

import sys

from vsa_pipelines.cli import main

if __name__ == "__main__":
    sys.exit(main(["generate", *sys.argv[1:]]))
