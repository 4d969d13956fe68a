"""What LoRAs add to the tensors that peft has no place for: norms, modulation tables and gates."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from vsa_backend.models._internal import parameter_values

_ATTRIBUTE = "lora_differences"


class LoraDifferences(nn.Module, BaseTunerLayer):
    """A child of the model that diffusers takes for one of peft's layers, and so tells of every change to a LoRA.

    It is never called. It rewrites the model's own tensors, so they are right for whatever reads them, compiled
    or not. What it keeps stays on the CPU and out of the state dict.
    """

    other_param_names = ("scaling",)  # peft deletes an adapter from these
    weight = bias = None  # peft's layers have their base layer's

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.values_of = partial(parameter_values, model)
        self.originals: dict[str, Tensor] = {}
        self.differences: dict[str, dict[str, Tensor]] = {}  # by adapter
        self.scaling: dict[str, float] = {}
        self.fused: dict[str, float] = {}
        self.written: dict[str, float] = {}  # the scales that the model's tensors have now

    @classmethod
    def of(cls, model: Any) -> "LoraDifferences":
        if not hasattr(model, _ATTRIBUTE):
            model.add_module(_ATTRIBUTE, cls(model))
            model.unload_lora = partial(_unload, model, model.unload_lora)
        differences: LoraDifferences = getattr(model, _ATTRIBUTE)
        return differences

    def original(self, name: str) -> Tensor:
        if name not in self.originals:
            values = self.values_of(name)
            # New gates are zero, and large.
            self.originals[name] = values.to("cpu", copy=True) if values.any() else torch.zeros(())
        return self.originals[name]

    def add(self, adapter: str, differences: dict[str, Tensor]) -> None:
        for name in differences:
            self.original(name)
        self.differences[adapter] = {name: tensor.clone() for name, tensor in differences.items()}
        self.set_scales({adapter: 1.0})

    def __setattr__(self, name: str, value: Any) -> None:
        """peft and `dense_baseline` switch adapters on and off by setting attributes."""
        super().__setattr__(name, value)
        if hasattr(self, "written"):
            self._write()

    def set_scales(self, scales: dict[str, float]) -> None:
        self.scaling = self.scaling | scales

    def set_scale(self, adapter: str, scale: float) -> None:
        if adapter in self.scaling:
            self.set_scales({adapter: scale})

    def scale_layer(self, scale: float) -> None:
        self.set_scales({adapter: value * scale for adapter, value in self._active().items()})

    def unscale_layer(self, scale: float | None = None) -> None:
        self.set_scales(
            {adapter: value / scale if scale else 1.0 for adapter, value in self._active().items()}
        )

    @property
    def merged_adapters(self) -> list[str]:
        return list(self.fused)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = list(self._active()) if adapter_names is None else adapter_names
        self.fused = {name: self.scaling[name] for name in names if name in self.scaling} | self.fused

    def unmerge(self) -> None:
        """As in peft, an adapter that was deleted while fused stays in the weights."""
        self.fused = {name: scale for name, scale in self.fused.items() if name not in self.scaling}

    def _active(self) -> dict[str, float]:
        active = cast(list[str], self.active_adapters)
        return {adapter: scale for adapter, scale in self.scaling.items() if adapter in active}

    @torch.compiler.disable
    def _write(self) -> None:
        if self.disable_adapters and self.fused.keys() & self.scaling.keys():
            self.unmerge()  # as peft's layers do at their next call
        scales = ({} if self.disable_adapters else self._active()) | self.fused
        changed = {adapter for adapter, _ in scales.items() ^ self.written.items()}
        for name in {name for adapter in changed for name in self.differences[adapter]}:
            if (values := self.values_of(name)) is None:  # gates, after `remove_vsa`
                continue
            value = self.originals[name].float()
            for adapter, scale in scales.items():
                if name in self.differences[adapter]:
                    value = value + scale * self.differences[adapter][name].float()
            with torch.inference_mode():  # offloading may have moved the tensor in that mode
                values.copy_(value)
        self.written.clear()
        self.written.update(scales)


def _unload(model: Any, unload: Callable[[], None]) -> None:
    """diffusers drops peft's layers without telling them. What is fused stays."""
    if hasattr(model, _ATTRIBUTE):
        getattr(model, _ATTRIBUTE).set_adapter([])
        delattr(model, _ATTRIBUTE)
    unload()
