"""How the user has offloaded a pipeline or a transformer, and lifting that while its layers are changed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from vsa_backend.models import compat
from vsa_backend.models.families import PIPELINES, transformers_of, unwrap


def execution_device(pipe: Any) -> torch.device:
    """Where the transformers run, wherever their weights wait."""
    return compat.execution_device(next(iter(transformers_of(pipe).values())))


def offloading_of(pipe: Any) -> str:
    """How the transformers are offloaded: "none", "model", "group" or "sequential". The finest, if they differ."""
    kinds = [compat.offloading_of(transformer) for transformer in transformers_of(pipe).values()]
    return max(kinds, key=("none", "model", "group", "sequential").index)


@contextmanager
def offloading_lifted(pipe: Any) -> Iterator[None]:
    """Inside, the transformers and the VAE have real weights and no offloading hooks.

    Afterwards they are offloaded as before, so the offloading lies outside any hook that was added meanwhile.
    """
    if isinstance(pipe, PIPELINES):
        components = {name: getattr(pipe, name, None) for name in (*transformers_of(pipe), "vae")}
    else:
        components = {"transformer": pipe}
    models = {name: _hooked(model) for name, model in components.items() if model is not None}
    for name, model in models.items():
        if obstacle := compat.lifting_obstacle(model):
            raise ValueError(
                f"The {name} {obstacle}, so its layers cannot be changed: call apply_preset first, and offload "
                "or place the model afterwards"
            )
    with ExitStack() as stack:
        for model in models.values():
            stack.enter_context(compat.accelerate_hooks_lifted(model))
            stack.enter_context(compat.group_offloading_lifted(model))
        yield


def _hooked(model: Any) -> Any:
    """accelerate's hook is on torch.compile's wrapper if it came later, and otherwise on the model inside."""
    return model if isinstance(vars(model).get("forward"), partial) else unwrap(model)
