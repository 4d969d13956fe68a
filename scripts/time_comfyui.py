"""Time ComfyUI's own sampler on Wan 1.3B with random weights, without the node and with it at its defaults.

python scripts/time_comfyui.py path/to/ComfyUI
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import torch

from vsa_backend.comfyui import VideoSparseAttention

WAN = {"dim": 1536, "num_heads": 12, "ffn_dim": 8960, "num_layers": 30}
TINY_WAN = {"dim": 128, "num_heads": 1, "ffn_dim": 64, "num_layers": 2}
LATENT, TINY_LATENT = (21, 60, 104), (2, 24, 32)  # 480x832x81, and 384 tokens
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def use_checkout(folder: Path) -> None:
    if not (folder / "comfyui_version.py").exists():
        raise FileNotFoundError(f"{folder} is not a ComfyUI checkout: it has no comfyui_version.py")
    sys.path.append(str(folder))
    from comfy.cli_args import args

    args.cpu = DEVICE == "cpu"


def random_weights(shape: dict[str, int]) -> dict[str, torch.Tensor]:
    from comfy.ldm.wan.model import WanModel
    from comfy.ops import disable_weight_init

    def random(name: str, like: torch.Tensor) -> torch.Tensor:
        if like.ndim == 1:  # a bias, or a norm's weight
            return torch.full(like.shape, float(name.endswith("weight")), device=DEVICE)
        return torch.randn(like.shape, device=DEVICE) * like[0].numel() ** -0.5

    empty = WanModel(**shape, device="meta", operations=disable_weight_init)
    return {name: random(name, like).half() for name, like in empty.state_dict().items()}


@torch.inference_mode()  # as ComfyUI runs every node
def random_wan(shape: dict[str, int]) -> Any:
    from comfy.sd import load_diffusion_model_state_dict

    return load_diffusion_model_state_dict(random_weights(shape))


def with_node(model: Any, **changes: Any) -> Any:
    widgets = VideoSparseAttention.INPUT_TYPES()["required"]
    defaults = {name: widget[1]["default"] for name, widget in widgets.items() if name != "model"}
    return VideoSparseAttention().patch(model, **defaults | changes)[0]


@torch.inference_mode()
def sample(
    model: Any, latent: tuple[int, ...], steps: int, sampler: str = "euler", **options: Any
) -> torch.Tensor:
    """With guidance, so each step is two passes. The result is on the CPU."""
    import comfy.sample

    seeded = torch.Generator().manual_seed(0)
    noise = torch.randn(1, 16, *latent, generator=seeded)
    positive, negative = torch.randn(2, 1, 512, 4096, generator=seeded)
    return comfy.sample.sample(
        model, noise, steps, 6.0, sampler, "simple", [[positive, {}]], [[negative, {}]], torch.zeros_like(noise),
        disable_pbar=True, seed=0, **options,
    ).cpu()  # fmt: skip


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--steps", type=int, default=10, help="a multiple of 5 makes exactly a fifth dense")
    parser.add_argument("--tiny", action="store_true", help="a small model and video, to try the script")
    args = parser.parse_args(arguments)
    use_checkout(args.checkout)
    from comfyui_version import __version__

    stock, latent = (random_wan(TINY_WAN), TINY_LATENT) if args.tiny else (random_wan(WAN), LATENT)
    sparse = with_node(stock, min_tokens=1) if args.tiny else with_node(stock)
    gpu = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(
        f"{gpu}, ComfyUI {__version__}, torch {torch.__version__}, {stock.model_dtype()}, {args.steps} steps"
    )

    sample(sparse, latent, 2)  # a dense step and a sparse one load the weights and compile the kernels
    seconds = []
    for name, model in ("stock", stock), ("with the node", sparse):
        start = time.perf_counter()
        if not sample(model, latent, args.steps).isfinite().all():
            raise RuntimeError(f"{name}: the result is not finite, so its time means nothing")
        seconds.append(time.perf_counter() - start)
        print(f"{name}: {seconds[-1]:.2f} s ({seconds[0] / seconds[-1]:.2f}x)", flush=True)


if __name__ == "__main__":
    main()
