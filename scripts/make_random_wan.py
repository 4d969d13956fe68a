"""Write a WanPipeline with Wan 2.1 1.3B's transformer and VAE shapes and random weights (3 GB).

It makes noise, at the real model's cost in time and memory, except for its one-layer text encoder.
"""

import argparse
import string
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from transformers import T5TokenizerFast, UMT5Config, UMT5EncoderModel

from vsa_pipelines.bench.blocks import WAN_1_3B
from vsa_pipelines.files import atomic_path

TEXT_WIDTH = 4096


def random_wan(layers: int) -> WanPipeline:
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    text = UMT5Config(vocab_size=len(pieces), d_model=TEXT_WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # a GPU draws the weights at once
        transformer = WanTransformer3DModel(**WAN_1_3B, text_dim=TEXT_WIDTH, num_layers=layers)
    return WanPipeline(
        tokenizer=T5TokenizerFast(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
        text_encoder=UMT5EncoderModel(text),
        transformer=transformer.bfloat16(),
        vae=AutoencoderKLWan(),
        scheduler=UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=30, help="default: 30, as in the real model")
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists. Name a new folder.")
    torch.manual_seed(0)
    with atomic_path(args.folder) as partial:
        random_wan(args.layers).save_pretrained(partial)


if __name__ == "__main__":
    main()
