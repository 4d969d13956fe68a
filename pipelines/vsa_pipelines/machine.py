"""This machine: what is installed, what that means for the backend, and giving its memory back."""

import gc
import platform
from importlib import metadata

import torch

from vsa_backend.ops.backend import device_obstacle

_PACKAGES = ("torch", "triton", "diffusers", "transformers", "fastvideo-kernel", "comfy-kitchen")


def versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {"python": platform.python_version()} | {package: version(package) for package in _PACKAGES}


def release_memory() -> None:
    """Free the tensors that are no longer referred to, which cycles would keep on the card."""
    gc.collect()
    torch.cuda.empty_cache()


def describe_backends() -> list[str]:
    """A line for each GPU, or one that says why there is none."""
    if torch.cuda.is_available():
        return [_describe_card(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        return ["mps: torch backend. The Triton kernels need an NVIDIA GPU."]
    return ["cpu: torch backend. The Triton kernels need an NVIDIA GPU, and PyTorch finds none."]


def _describe_card(device: torch.device) -> str:
    card = torch.cuda.get_device_properties(device)
    name = f"{device}, {card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)"
    if obstacle := device_obstacle(device):
        return f"{name}: torch backend. The Triton kernels cannot run: {obstacle}."
    from vsa_backend.kernels.settings import has_tma

    path = "the copy engine (TMA)" if has_tma(device) else "pointers"
    return (
        f"{name}: triton backend, reading tiles through {path}. It covers float16 and bfloat16 at head_dim 64 "
        "and 128; other inputs get the torch backend and a warning."
    )
