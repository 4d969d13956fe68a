"""The linear layers of a fused block, with their LoRAs, multiplied straight from the rows that its kernels write."""

from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn

from vsa_backend._internal import fused
from vsa_pipelines.speedups import quantize

BASE_LAYERS = (nn.Linear, quantize.Fp8Linear, quantize.Fp8ProductLinear)


def has_own_forward(module: nn.Module) -> bool:
    """Offloading, casting and caches wrap a module's forward, and leave the bound method behind when removed."""
    forward = module.__dict__.get("forward")
    return forward is not None and forward != type(module).forward.__get__(module)


def is_plain(module: nn.Module, *classes: type) -> bool:
    """Whether a call would run the forward of one of these very classes, and nothing else."""
    if type(module) not in classes or module._forward_hooks or module._forward_pre_hooks:
        return False
    return not has_own_forward(module)


def does_nothing(dropout: Any) -> bool:
    if is_plain(dropout, nn.Dropout):
        return not dropout.training or dropout.p == 0
    return is_plain(dropout, nn.Identity)


class _Lora(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    bias: Tensor | None
    scale: float


class _Layer(NamedTuple):
    base: Any
    loras: list[_Lora]


def _read(module: Any, dtype: torch.dtype) -> _Layer | None:
    """What a call of the module would compute now, or None if only a call can tell."""
    if is_plain(module, *BASE_LAYERS):
        return _Layer(module, [])
    if not is_plain(module, lora.Linear) or not is_plain(base := module.base_layer, *BASE_LAYERS):
        return None
    if module.disable_adapters:
        return None if module.merged else _Layer(base, [])  # peft takes a merged LoRA out in the call
    loras, downs = [], module.lora_A
    for name in () if module.merged else module.active_adapters:
        if name not in downs:
            continue
        down, up = downs[name], module.lora_B[name]
        is_known = is_plain(down, nn.Linear) and is_plain(up, nn.Linear) and name not in module.lora_variant
        if not (is_known and does_nothing(module.lora_dropout[name])):
            return None
        found = _Lora(down.weight, up.weight, up.bias, module.scaling[name])
        if found.down.dtype != dtype or found.up.dtype != dtype:
            return None
        loras.append(found)
    return _Layer(base, loras)


class Linears:
    """Layers that take the same input, for one call. If one is not known, or has a hook, all are called as modules."""

    def __init__(self, dtype: torch.dtype, *modules: nn.Module) -> None:
        self.modules = modules
        self.layers = [layer for module in modules if (layer := _read(module, dtype)) is not None]
        self.calls_modules = len(self.layers) < len(modules)
        rounds = [type(layer.base) is quantize.Fp8ProductLinear for layer in self.layers]
        needs_wide = not all(rounds) or any(layer.loras for layer in self.layers)
        self.forms = fused.WIDE if self.calls_modules else fused.Forms(needs_wide, any(rounds))

    def of(self, x: Tensor) -> list[Tensor]:
        return self(fused.as_rows(x, self.forms))

    def __call__(self, rows: fused.Rows) -> list[Tensor]:
        if self.calls_modules:
            return [module(rows.wide) for module in self.modules]
        outputs = map(partial(_output, rows), self.layers, self._updates(rows.wide))
        return [output.view(*rows.wide.shape[:-1], output.shape[1]) for output in outputs]

    def _updates(self, x: Tensor) -> list[fused.Update | None]:
        """Each layer's LoRA update, or None. All the down projections are one product, so that x is read once."""
        downs = [each.down for layer in self.layers for each in layer.loras]
        if not downs:
            return [None] * len(self.layers)
        low_rank = nn.functional.linear(x.flatten(0, -2), downs[0] if len(downs) == 1 else torch.cat(downs))
        ranks = [sum(len(each.down) for each in layer.loras) for layer in self.layers]
        return [
            fused.Update(own, *_joined_up(layer.loras)) if layer.loras else None
            for layer, own in zip(self.layers, low_rank.split(ranks, 1), strict=True)
        ]


def _output(rows: fused.Rows, layer: _Layer, update: fused.Update | None) -> Tensor:
    """The layer's output [rows, outputs], with its LoRAs' update and biases."""
    base, dtype = layer.base, rows.wide.dtype
    weight, bias = base.weight, base.bias
    for each in layer.loras:
        if each.bias is not None:
            bias = each.bias * each.scale if bias is None else bias.add(each.bias, alpha=each.scale)
    if type(base) is quantize.Fp8ProductLinear:
        factors = rows.rounded, rows.scales, weight, base.weight_scale
        return quantize.product(*factors, bias, update, base.unit_scales).to(dtype)
    if type(base) is quantize.Fp8Linear:
        weight = quantize.widened(weight, base.weight_scale, dtype)
    return fused.add_update(nn.functional.linear(rows.wide.flatten(0, -2), weight, bias), update)


def _joined_up(loras: list[_Lora]) -> tuple[Tensor, float]:
    """One second factor and its scale, so that the output is rewritten once."""
    if len(loras) == 1:
        return loras[0].up, loras[0].scale
    return torch.cat([each.up * each.scale for each in loras], dim=1), 1.0
