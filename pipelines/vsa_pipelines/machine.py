"""This machine: what is installed, what that means for the backend, and giving its memory back."""

import gc
import importlib.util
import os
import platform
import shutil
import sys
from importlib import metadata

import torch

from vsa_backend._internal import WINDOWS_TRITON, describe_gpu
from vsa_pipelines.console import UserError

GIB = 2**30
FULL_SIZE = 500_000_000  # parameters in a transformer; the smallest released one has 1.3 billion
TORCH_INSTALL = "https://pytorch.org/get-started/locally/"
_PACKAGES = ("torch", "triton", "diffusers", "transformers", "fastvideo-kernel", "comfy-kitchen")


def versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {"python": platform.python_version()} | {package: version(package) for package in _PACKAGES}


def choose_device(wanted: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if wanted is None:
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(wanted)
    except RuntimeError as error:
        raise UserError(f"{wanted!r} is not a device. Use cpu, cuda, cuda:1 or mps.") from error
    if device.type == "cpu":
        return device
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= count:
        raise UserError(
            f"there is no device {device}: torch {torch.__version__} finds {count} of type {device.type}. "
            "`vsa info` says what this machine has."
        )
    return device


def release_memory() -> None:
    """Free the tensors that are no longer referred to, which cycles would keep on the GPU."""
    gc.collect()
    torch.cuda.empty_cache()


def describe_backends() -> list[str]:
    """A line for each GPU, or one that says why there is none."""
    if torch.cuda.is_available():
        return [describe_gpu(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        return [describe_gpu(torch.device("mps"))]
    return [
        "cpu: torch backend. The Triton kernels need an NVIDIA GPU, and PyTorch finds none. int8 is simulated."
    ]


def installation_advice(device: torch.device) -> str | None:
    """What stands between this machine's GPU and the kernels, if anything."""
    if not torch.cuda.is_available() and shutil.which("nvidia-smi"):
        if torch.version.cuda is None:
            return (
                f"this machine has an NVIDIA driver, but torch {torch.__version__} is built without CUDA, so "
                f"the GPU is idle. Install a CUDA build: {TORCH_INSTALL}"
            )
        if "CUDA_VISIBLE_DEVICES" not in os.environ:
            return (
                f"torch is built for CUDA {torch.version.cuda} but finds no GPU. Update the NVIDIA driver, "
                f"or install a build for an older CUDA: {TORCH_INSTALL}"
            )
    if sys.platform == "win32" and device.type == "cuda" and not importlib.util.find_spec("triton"):
        return f"attention gets no faster without Triton, which torch does not bring on Windows: {WINDOWS_TRITON}"
    return None
