"""Write a WanPipeline with Wan 2.1 1.3B's transformer and VAE shapes and random weights (3 GB).

It makes noise, at the real model's cost in time and memory, except for its one-layer text encoder.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import save_file

from vsa_pipelines.bench.random_wan import WAN_1_3B
from vsa_pipelines.files import atomic_path
from vsa_pipelines.model.weights.names import Names

LORA_RANK = 32


def write_single_files(transformer: WanTransformer3DModel, folder: Path) -> None:
    """The transformer as Comfy-Org stores it, in bf16 and in scaled FP8, and a LoRA as lightx2v's are."""
    weights = transformer.state_dict()
    wide = {x.name: x.join(weights) for x in Names(transformer).originals if x.targets[0] in weights}
    fp8 = wide | {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    lora: dict[str, torch.Tensor] = {}
    shapes: dict[str, tuple[int, ...]]
    for name, weight in wide.items():
        layer, _, kind = name.rpartition(".")
        if weight.ndim == 2:
            scale = fp8[f"{layer}.scale_weight"] = weight.abs().max().float() / 448
            fp8[name] = (weight.float() / scale).to(torch.float8_e4m3fn)
            rows, columns = weight.shape
            shapes = {"lora_down.weight": (LORA_RANK, columns), "lora_up.weight": (rows, LORA_RANK)}
        else:
            shapes = {{"weight": "diff", "bias": "diff_b", "modulation": "diff_m"}[kind]: weight.shape}
        lora |= {f"diffusion_model.{layer}.{end}": torch.randn(shape) / 100 for end, shape in shapes.items()}
    save_file(wide, folder / "bf16.safetensors")
    save_file(fp8, folder / "fp8_scaled.safetensors")
    save_file({name: tensor.bfloat16() for name, tensor in lora.items()}, folder / "lora.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=30, help="default: 30, as in the real model")
    parser.add_argument(
        "--single-files",
        action="store_true",
        help="also write bf16.safetensors and fp8_scaled.safetensors for --transformer, and lora.safetensors",
    )
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists. Name a new folder.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # a GPU draws the weights at once
    with atomic_path(args.folder) as partial:
        pipe = replace(WAN_1_3B, layers=args.layers).pipeline(device)
        pipe.save_pretrained(partial)
        if args.single_files:
            write_single_files(pipe.transformer.bfloat16(), partial)


if __name__ == "__main__":
    main()
