"""Devices, precision and processes.

Some builds of PyTorch have no torch.distributed, so it is imported only for a run that is sharded.
"""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.tracking import get_available_trackers
from accelerate.utils import parse_flag_from_env

from vsa_backend.models._internal import placement_of
from vsa_pipelines.console import UserError
from vsa_pipelines.finetune.options import Options

FSDP2_CONFIG = Path(__file__).with_name("fsdp2.yaml")

_DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PATIENCE = timedelta(hours=2)  # for one process to finish its share of the cache, or to save

# The variables that `accelerate launch` sets for features that this trainer does not honour.
_UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism_config",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "fsdp_cpu_ram_efficient_loading",
    "FSDP_OFFLOAD_PARAMS": "fsdp_offload_params",
}


def start_accelerator(options: Options) -> Accelerator:
    _check_launch(options)
    wants_cpu = options.device == "cpu" or parse_flag_from_env("ACCELERATE_USE_CPU")
    cpu = wants_cpu or not torch.cuda.is_available()
    precision = options.mixed_precision or _default_precision(cpu)
    if precision not in _DTYPES or (cpu and precision == "fp16"):
        raise UserError(f"{precision} training is not supported on this device. Use --mixed-precision bf16.")
    return Accelerator(
        cpu=cpu,
        mixed_precision=precision,
        log_with=list(options.report_to) or None,
        project_dir=options.output / "logs",
        kwargs_handlers=[
            InitProcessGroupKwargs(backend=None, timeout=_PATIENCE),
            DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
        ],
    )


def _check_launch(options: Options) -> None:
    refused = [name for variable, name in _UNSUPPORTED.items() if parse_flag_from_env(variable)]
    if parse_flag_from_env("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION") != "2":
        refused.append("FSDP version 1")
    if refused:
        raise UserError(
            f"the accelerate config asks for {' and '.join(refused)}, which fine-tuning does not support. "
            f"Start from {FSDP2_CONFIG}."
        )
    if parse_flag_from_env("ACCELERATE_USE_FSDP") and options.train == "indexer":
        raise UserError(
            "--train indexer does not run under FSDP. It holds no gradients for the model, so use DDP: "
            "accelerate launch --multi_gpu."
        )
    if options.device == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda: PyTorch finds no CUDA GPU. `vsa info` says why.")
    if missing := set(options.report_to) - {str(tracker) for tracker in get_available_trackers()}:
        raise UserError(f"--report-to {min(missing)}: accelerate finds no such tracker. Install its package.")


def _default_precision(cpu: bool) -> str:
    # `accelerate launch` says "no" when nobody chose, and fp32 is too slow a default for a GPU.
    if (launched := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) != "no" or cpu:
        return launched
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def activation_dtype(accelerator: Accelerator) -> torch.dtype:
    return _DTYPES[accelerator.mixed_precision]


def is_sharded(accelerator: Accelerator) -> bool:
    return parse_flag_from_env("ACCELERATE_USE_FSDP") and torch.distributed.is_initialized()


def distribute(
    accelerator: Accelerator, transformer: Any, blocks: str, *, frozen: bool = False
) -> torch.nn.Module:
    """Put the model on its devices and under autocast. Returns what to call for a training forward."""
    if not is_sharded(accelerator):
        # DDP would begin by sending every weight to every process, which Gloo cannot do in FP8.
        frozen_names = [name for name, weight in transformer.named_parameters() if not weight.requires_grad]
        transformer._ddp_params_and_buffers_to_ignore = frozen_names
        return accelerator.prepare_model(
            transformer, placement_of(transformer) is None, evaluation_mode=frozen
        )
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # accelerate's own FSDP2 wrapping rounds timesteps and rotary tables to bf16, and does not run on CPUs.
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    for module in (*getattr(transformer, blocks), transformer):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    transformer.forward = accelerator.autocast()(transformer.forward)
    return transformer


def _is_dtensor(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> torch.Tensor:
    """This process's rows of a sharded tensor, or all of any other."""
    return (tensor.to_local() if _is_dtensor(tensor) else tensor).detach()


def whole(tensor: Any) -> torch.Tensor:
    """Every process must ask for a sharded one."""
    return tensor.detach().full_tensor() if _is_dtensor(tensor) else tensor.detach()


def placed_like(tensor: torch.Tensor, like: Any) -> torch.Tensor:
    """A whole tensor, on the device of `like` and sharded as that is."""
    if not _is_dtensor(like):
        return tensor.to(like.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None).clone()


def gather_weights(
    accelerator: Accelerator, weights: dict[str, torch.nn.Parameter]
) -> dict[str, torch.Tensor]:
    """Whole copies in the main process's host memory, gathered one at a time. The others get none."""
    gathered = {}
    for name, weight in weights.items():
        copy = whole(weight)
        if accelerator.is_main_process:
            gathered[name] = copy.cpu()
    return gathered
