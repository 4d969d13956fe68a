"""Which backend runs an input, and why."""

import os
import subprocess
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from vsa_backend import torch_backend

BACKENDS = ("auto", "triton", "torch")
KERNEL_DTYPES = (torch.float16, torch.bfloat16)
KERNEL_HEAD_DIMS = (64, 128)
WINDOWS_TRITON = "`pip install triton-windows`, in the version that suits your torch, or use WSL2"

_EMPTY_MODULE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "vsa_probe"};
PyMODINIT_FUNC PyInit_vsa_probe(void) { return PyModule_Create(&definition); }
"""


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', got {backend!r}")


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def device_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    if device.type == "cpu" and _interpreted():
        return None if find_spec("triton") else build_obstacle()
    if device.type != "cuda":
        return f"they need an NVIDIA GPU, and the device is {device.type}"
    if torch.version.hip:
        return "they need an NVIDIA GPU, and this PyTorch is built for ROCm"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"they need an Ampere GPU (A100, RTX 30) or newer, and this is a {torch.cuda.get_device_name(device)}"
    return build_obstacle()


def build_obstacle() -> str | None:
    """Triton builds a launcher in C for its kernels. This has it build an empty module in the same way."""
    if sys.platform == "win32":
        triton, compiler = (
            WINDOWS_TRITON,
            "the one in a recent triton-windows, or Visual Studio's Build Tools",
        )
        headers = "an embedded Python, such as ComfyUI's, needs the include and libs folders of a full one"
    else:
        triton, compiler, headers = "`pip install triton`", "gcc", "install python3-dev, or set CC"
    if find_spec("triton") is None:
        return f"Triton is not installed ({triton})"
    try:
        from triton.runtime.build import compile_module_from_src

        compile_module_from_src(_EMPTY_MODULE, "vsa_probe")
    except ImportError as error:
        return f"this Triton is too old or does not load ({triton}), and says: {str(error).rstrip('.')}"
    except RuntimeError as error:
        return f"Triton needs a C compiler, such as {compiler}, and says: {str(error).rstrip('.')}"
    except (subprocess.CalledProcessError, OSError):
        return f"Triton's C compiler fails on a module that only includes Python.h ({headers})"
    return None


@torch.compiler.assume_constant_result
def quantises_dense(device: torch.device) -> bool:
    """Whether dense attention takes INT8 too. SDPA is too fast on an A100 or B200 to expect a gain."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return capability != (8, 0) and capability[0] != 10


def _input_obstacle(dtype: torch.dtype, head_dim: int) -> str | None:
    if dtype not in KERNEL_DTYPES:
        return f"they take float16 and bfloat16, and the input is {dtype} (cast it, or use autocast)"
    if dtype == torch.bfloat16 and _interpreted():
        return "Triton's interpreter multiplies bfloat16 wrongly (use float16)"
    if head_dim not in KERNEL_HEAD_DIMS:
        return f"they take head_dim 64 and 128 (in grouped mode, any up to 128), and the input has {head_dim}"
    return None


def padded_head_dim(mode: str, head_dim: int) -> int:
    """For the kernels, `grouped` mode pads each head with zeros to the next size that they take."""
    sizes = KERNEL_HEAD_DIMS if mode == "grouped" else ()
    return next((size for size in sizes if size >= head_dim), head_dim)


def is_gpu(device: torch.device) -> bool:
    """Of any maker."""
    return device.type != "cpu"


@torch.compiler.assume_constant_result
def gpu_obstacle(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """Why the kernels cannot take such an input on this GPU. None if they can, and on a CPU."""
    return (device_obstacle(device) or _input_obstacle(dtype, head_dim)) if is_gpu(device) else None


@torch.compiler.assume_constant_result
def _uses_triton(backend: str, device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    check_backend(backend)
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return False
    obstacle = device_obstacle(device) or _input_obstacle(dtype, head_dim)
    if obstacle and backend == "triton":
        raise RuntimeError(f"The Triton kernels cannot run: {obstacle}. backend='torch' runs anywhere.")
    if obstacle:
        # One place and one text for each reason, so Python shows it once.
        warnings.warn(
            f"Using the slower torch backend. The Triton kernels cannot run: {obstacle}.", stacklevel=1
        )
    return obstacle is None


def choose_backend(
    backend: str, device: torch.device, dtype: torch.dtype = torch.float16, head_dim: int = 64
) -> str:
    """Returns "triton" or "torch". Stages that work on scores or indices give the device alone."""
    return "triton" if _uses_triton(backend, device, dtype, guard_scalar(head_dim)) else "torch"


def implementation(backend: str) -> ModuleType:
    """The two packages export the same functions. Triton is imported only when it is used."""
    if backend == "triton":
        from vsa_backend import kernels

        return kernels
    return torch_backend


def dtype_under_autocast(x: Tensor) -> torch.dtype:
    """What scaled_dot_product_attention would cast it to."""
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def without_autocast(device: torch.device) -> AbstractContextManager:
    """Entering `torch.autocast` takes as long as a small kernel, so only where there is one to turn off."""
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()
