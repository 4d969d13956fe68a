"""What the commands use of the models. Not public: any release may change these names."""

from typing import Any

from vsa_backend.adapting import FEW_STEPS
from vsa_backend.models.apply import write_adapter_of
from vsa_backend.models.calls import (
    adapt_to_calls,
    compile_ahead,
    describe_call,
    keeps_its_sparsity,
    settings_in_call,
)
from vsa_backend.models.compat import (
    DECODE_METHOD,
    Placement,
    allow_parallelism_on_cpu,
    attends_natively,
    context_parallel_config,
    float32_modules,
    offloading_call,
    parameter_values,
    placement_of,
    set_loaded_from,
)
from vsa_backend.models.families import COMPONENTS, Components, family_of, refusal, transformers_of
from vsa_backend.models.layer import Forward
from vsa_backend.models.offloading import execution_device, offloading_lifted, offloading_of
from vsa_backend.models.patch import patch_of, without_vsa
from vsa_backend.models.steps import configure_progress_bar
from vsa_backend.models.ulysses import check_parallelism
from vsa_backend.models.watching import LayerView, watch_layers
from vsa_backend.models.weights import adapters, fasth3
from vsa_backend.models.weights.checkpoints import forget_settings, recorded_settings
from vsa_backend.models.weights.gates import GATES
from vsa_backend.models.weights.hub import from_hub
from vsa_backend.models.weights.indexer import INDEXERS
from vsa_backend.models.weights.lora import ADAPTER_NAME, add_lora, our_layers
from vsa_backend.models.weights.modules import head_shape
from vsa_backend.ops.backend import KERNEL_HEAD_DIMS

__all__ = [
    "ADAPTER_NAME",
    "COMPONENTS",
    "DECODE_METHOD",
    "FEW_STEPS",
    "GATES",
    "INDEXERS",
    "Components",
    "Forward",
    "LayerView",
    "Placement",
    "adapt_to_calls",
    "adapters",
    "add_lora",
    "allow_parallelism_on_cpu",
    "attends_natively",
    "check_parallelism",
    "compile_ahead",
    "configure_progress_bar",
    "context_parallel_config",
    "describe_call",
    "describe_transformer",
    "execution_device",
    "family_of",
    "fasth3",
    "float32_modules",
    "forget_settings",
    "from_hub",
    "head_shape",
    "keeps_its_sparsity",
    "offloading_call",
    "offloading_lifted",
    "offloading_of",
    "our_layers",
    "parameter_values",
    "patch_of",
    "placement_of",
    "recorded_settings",
    "refusal",
    "set_loaded_from",
    "settings_in_call",
    "transformers_of",
    "watch_layers",
    "without_vsa",
    "write_adapter_of",
]


def describe_transformer(transformer: Any) -> str:
    """Its family, the size of its attention, and the modes that it can run."""
    family = family_of(transformer)
    layers = list(family.layers(transformer).values())
    heads, head_dim = head_shape(layers[0])
    modes = "modes grouped, vsa and pooled" if family.has_grid else "mode grouped only"
    kernels = ""
    if head_dim > max(KERNEL_HEAD_DIMS):
        kernels = "; the kernels do not take this head size"
    elif head_dim not in KERNEL_HEAD_DIMS and family.has_grid:
        kernels = "; the kernels take this head size in grouped mode only"
    shape = f"{len(layers)} video attention layers with {heads} heads of {head_dim}"
    return f"{family.name}, {shape}; {modes}{kernels}"
