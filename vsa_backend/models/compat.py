"""Every private name of diffusers, accelerate and peft that this project uses.

tests/models/test_compat.py checks each, and names any that moved.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

import torch
from diffusers import ParallelConfig
from diffusers.configuration_utils import FrozenDict
from diffusers.hooks.context_parallel import apply_context_parallel, remove_context_parallel
from diffusers.models._modeling_parallel import ContextParallelInput
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry


class DiffusersProcessor:
    """`set_attention_backend` and `enable_parallelism` write to a processor only if it has these attributes."""

    _attention_backend: Any = None
    _parallel_config: Any = None


def attention_backend(processor: DiffusersProcessor) -> Any:
    return processor._attention_backend


def attends_natively(processor: Any) -> bool:
    """Whether its dense attention is PyTorch's SDPA, on its own rank."""
    backend = processor._attention_backend or _AttentionBackendRegistry.get_active_backend()[0]
    return backend == AttentionBackendName.NATIVE and processor._parallel_config is None


def inherit_configuration(processor: Any, earlier: Any) -> Any:
    """Give `processor` what `set_attention_backend` and `enable_parallelism` told `earlier`, and return it."""
    for name in ("_attention_backend", "_parallel_config"):
        if hasattr(processor, name):
            setattr(processor, name, getattr(earlier, name, None))
    return processor


def calling_sdpa(processor: Any) -> Any:
    """Make a processor call PyTorch's SDPA on its own rank, whatever backend is set, and return it.

    It writes only what differs, since torch.compile allows no side effect in a checkpoint.
    """
    for name, value in ("_attention_backend", AttentionBackendName.NATIVE), ("_parallel_config", None):
        if getattr(processor, name, value) != value:
            setattr(processor, name, value)
    return processor


def context_parallel_config(owner: Any) -> Any:
    """What `enable_parallelism` left on a processor or a transformer, or None."""
    return getattr(getattr(owner, "_parallel_config", None), "context_parallel_config", None)


def set_parallel(processor: Any, transformer: Any | None) -> None:
    """Make `processor` run in parallel as `transformer` does, or with None on its own rank alone."""
    processor._parallel_config = None if transformer is None else transformer._parallel_config


def ulysses_group(config: Any) -> tuple[Any, int]:
    """The process group of a `ContextParallelConfig`, and this process's rank in it."""
    return config._ulysses_mesh.get_group(), config._ulysses_local_rank


def input_splitter(transformer: Any) -> Any:
    """The hook that gives each rank its share of the transformer's inputs, or None."""
    return transformer._diffusers_hook.get_hook("cp_input---")


def split_inputs(transformer: Any, names: Iterable[str]) -> None:
    """Give each rank a share of these arguments' second axis, in place of those in diffusers' plan."""
    input_splitter(transformer).metadata = dict.fromkeys(names, ContextParallelInput(1))


def split_tables(transformer: Any, modules: Iterable[str]) -> None:
    """Give each rank its rows of the rotary tables that these modules make."""
    plan = {name: dict.fromkeys((0, 1), ContextParallelInput(-2, split_output=True)) for name in modules}
    remove_context_parallel(transformer, plan)
    apply_context_parallel(transformer, context_parallel_config(transformer), plan)


def allow_parallelism_on_cpu(transformer: Any) -> None:
    """Replace the step of `enable_parallelism` that divides by the number of GPUs."""

    def resolve(context: Any) -> Any:
        mesh = context.mesh or torch.distributed.init_device_mesh(
            "cpu", context.mesh_shape, mesh_dim_names=context.mesh_dim_names
        )
        config = transformer._parallel_config = ParallelConfig(context_parallel_config=context)
        config.setup(
            torch.distributed.get_rank(), torch.distributed.get_world_size(), torch.device("cpu"), mesh=mesh
        )
        return config

    transformer._resolve_parallel_config = resolve


def has_hooks(module: Any) -> bool:
    """Whether accelerate or diffusers has wrapped the module's forward, as offloading does."""
    return hasattr(module, "_hf_hook") or hasattr(module, "_diffusers_hook")


class Placement(ABC):
    """Offloading of our own. It stands where accelerate's hook would, since diffusers looks there for the device.

    The model's own weights stay where any code can read and change them, and new ones may be added.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.execution_device = model, device

    @abstractmethod
    def set_up(self) -> None: ...

    @abstractmethod
    def take_down(self) -> None: ...

    @abstractmethod
    def make_room(self) -> None:
        """The model is about to run."""

    @abstractmethod
    def drop_copies(self) -> None:
        """The model's weights are about to change."""

    def attach(self) -> None:
        """In place of any offloading by accelerate, or by another pipeline that shares the model."""
        from accelerate.hooks import remove_hook_from_module

        if hasattr(self.model, "_hf_hook"):
            remove_hook_from_module(self.model, recurse=True)
        self.set_up()
        self.model._hf_hook = self

    def detach_hook(self, model: Any) -> None:
        """accelerate calls this when it removes a hook, as diffusers has it do before any other offloading."""
        self.take_down()

    def pre_forward(self, model: Any) -> None:
        """diffusers calls this before a VAE encodes or decodes."""
        self.make_room()


def placement_of(model: Any) -> Any:
    """Its `Placement`, or None."""
    hook = getattr(model, "_hf_hook", None)
    return hook if isinstance(hook, Placement) else None


def offloading_of(model: Any) -> str:
    """One of "none", "model", "group" and "sequential"."""
    if any(getattr(hook, "offload", False) for _, hook in _accelerate_hooks(model)):
        return "sequential"
    if placement_of(model) or _group_offloading(model) is not None:
        return "group"
    return "model" if hasattr(model, "_hf_hook") and not hasattr(model, "hf_device_map") else "none"


def offloading_call(transformer: Any) -> str | None:
    """The call that offloads this model's weights layer by layer, if one was made."""
    calls = {"sequential": "enable_sequential_cpu_offload", "group": "enable_group_offload"}
    return None if placement_of(transformer) else calls.get(offloading_of(transformer))


def execution_device(model: Any) -> torch.device:
    if (config := _group_offloading(model)) is not None:
        return config.onload_device
    devices = (getattr(hook, "execution_device", None) for _, hook in _accelerate_hooks(model))
    device = next((device for device in devices if device is not None), None)
    return next(model.parameters()).device if device is None else torch.device(device)


def lifting_obstacle(model: Any) -> str | None:
    """Why the model's offloading cannot be taken off and set up again, if it cannot."""
    hooks = [hook for _, hook in _accelerate_hooks(model)]
    if hooks and hasattr(model, "hf_device_map"):
        return "was placed by a device_map"
    stores = [getattr(getattr(hook, "weights_map", None), "dataset", None) for hook in hooks]
    folders = [getattr(store, "save_folder", None) for store in stores]
    folders.append(getattr(_group_offloading(model), "offload_to_disk_path", None))
    return "is offloaded to disk" if any(folders) else None


@contextmanager
def accelerate_hooks_lifted(model: Any) -> Iterator[None]:
    """A whole model gets the very same hook back, since its pipeline and the next model's hook refer to it."""
    hooks = list(_accelerate_hooks(model))
    if not hooks:
        yield
        return
    from accelerate import cpu_offload
    from accelerate.hooks import add_hook_to_module, remove_hook_from_module

    by_layer = [(module, hook) for module, hook in hooks if getattr(hook, "offload", False)]
    with ExitStack() as stack:
        if by_layer:
            stack.callback(
                cpu_offload,
                model,
                execution_device(model),
                offload_buffers=any(hook.offload_buffers for _, hook in by_layer),
                preload_module_classes=[
                    type(module).__name__ for module, hook in by_layer if hook.place_submodules
                ],
            )
            remove_hook_from_module(model, recurse=True)
        elif placement := placement_of(model):
            stack.callback(placement.attach)
            placement.take_down()
            del placement.model._hf_hook
        elif hasattr(model, "_hf_hook"):
            stack.callback(add_hook_to_module, model, model._hf_hook)
            remove_hook_from_module(model)
        yield


@contextmanager
def group_offloading_lifted(model: Any) -> Iterator[None]:
    from diffusers.hooks.group_offloading import _apply_group_offloading

    config = _group_offloading(model)
    if config is None:
        yield
        return
    for module in model.modules():
        for name in ("layer_execution_tracker", "lazy_prefetch_group_offloading", "group_offloading"):
            _remove_diffusers_hook(module, name)
    try:
        yield
    finally:
        _apply_group_offloading(model, config)


def _accelerate_hooks(model: Any) -> Iterator[tuple[Any, Any]]:
    """Each with its module."""
    for module in model.modules():
        pending = [module._hf_hook] if hasattr(module, "_hf_hook") else []
        while pending:
            hook = pending.pop()
            pending += getattr(hook, "hooks", ())
            yield module, hook


def _group_offloading(model: Any) -> Any:
    """The options that it was set up with, or None."""
    registries = (module._diffusers_hook for module in model.modules() if hasattr(module, "_diffusers_hook"))
    hooks = (registry.get_hook("group_offloading") for registry in registries)
    return next((hook.config for hook in hooks if hook is not None), None)


def _remove_diffusers_hook(module: Any, name: str) -> None:
    """diffusers' `remove_hook` cuts out the next hook too if that replaces the forward, as a cache's does."""
    registry = getattr(module, "_diffusers_hook", None)
    if registry is None or name not in registry.hooks:
        return
    names = list(registry.hooks)
    outer = next((registry.hooks[later].fn_ref for later in names[names.index(name) + 1 :]), None)
    replacement = outer.forward if outer is not None and outer.original_forward is not None else None
    registry.remove_hook(name, recurse=False)
    if outer is not None and replacement is not None:
        outer.original_forward, outer.forward = outer.forward, replacement


def loaded_from(transformer: Any) -> str | None:
    """The folder or Hub id that was given to `from_pretrained`."""
    return transformer.config.get("_name_or_path")


def set_loaded_from(transformer: Any, origin: str | None) -> None:
    transformer.register_to_config(_name_or_path=origin)


def remove_from_config(transformer: Any, key: str) -> None:
    transformer._internal_dict = FrozenDict(
        {name: value for name, value in transformer.config.items() if name != key}
    )


def float32_modules(model: Any) -> set[str]:
    """The names of the modules that `from_pretrained` keeps in fp32."""
    return set(model._keep_in_fp32_modules or ())


# A transformer runs its blocks through this, when it is set.
CHECKPOINTING_METHOD = "_gradient_checkpointing_func"
# A VAE decodes each slice of a batch through this, once any offloading has brought its weights.
DECODE_METHOD = "_decode"


def blocks_of(pipe: Any) -> Iterator[Any]:
    """Every block that a modular pipeline runs. Its public `blocks` are a copy."""
    pending = [pipe._blocks]
    while pending:
        block = pending.pop()
        pending += block.sub_blocks.values()
        yield block


@contextmanager
def loras_disabled(transformer: Any) -> Iterator[None]:
    """peft's public switch also rewrites requires_grad, which FSDP and a pending backward rely on."""
    with ExitStack() as stack:
        for module in transformer.modules():
            if hasattr(module, "_disable_adapters"):
                stack.callback(setattr, module, "_disable_adapters", module._disable_adapters)
                module._disable_adapters = True
        yield


def parameter_values(model: Any, name: str) -> Any:
    """The tensor to write to in order to change a parameter, however the model is offloaded. None if it is gone."""
    path, _, attribute = name.rpartition(".")
    try:
        module = model.get_submodule(path)
    except AttributeError:
        return None
    for parent in accumulate(path.split(".") if path else (), getattr, initial=model):
        group = hasattr(parent, "_diffusers_hook") and parent._diffusers_hook.get_hook("group_offloading")
        if group and group.config.offload_to_disk_path:
            raise RuntimeError(
                f"{name} is offloaded to disk, so it cannot change. Offload to the CPU instead"
            )
    if placement := placement_of(model):
        placement.drop_copies()
    module = getattr(module, "base_layer", module)
    values = getattr(module, attribute).data
    if values.is_cuda:  # it may still be arriving on another stream
        torch.cuda.synchronize(values.device)
    if not values.is_meta:
        return values
    hooks = getattr(module._hf_hook, "hooks", [module._hf_hook])
    return next(hook.weights_map[attribute] for hook in hooks if getattr(hook, "offload", False))
