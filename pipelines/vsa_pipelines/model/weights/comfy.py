"""ComfyUI's INT8 and NVFP4 weights, which diffusers' quantiser reads and comfy-kitchen multiplies."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib import metadata
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, Self

import torch
from packaging.version import Version
from torch import Tensor, nn

from vsa_pipelines.console import UserError
from vsa_pipelines.model.weights.headers import FLOATS, Entry

_OLDEST = {"diffusers": "0.44", "comfy-kitchen": "0.2.41"}  # as in the extra `comfy`


class Format(NamedTuple):
    name: str
    stored_as: str
    values_in_a_byte: int
    scales: tuple[str, ...]  # which lie beside each weight


FORMATS = {  # by ComfyUI's names
    "int8_tensorwise": Format("INT8", "I8", 1, ("weight_scale",)),
    "nvfp4": Format("NVFP4", "U8", 2, ("weight_scale", "weight_scale_2")),
}
COMFY_QUANTISED = {form.name for form in FORMATS.values()}


def take_weight(entries: dict[str, Entry], key: str, note: Mapping[str, Any], name: str) -> Entry:
    """One entry for a weight and its scales, which leave `entries`. Its tensor can be split by rows, or widened."""
    form, weight, layer = FORMATS[note["format"]], entries[key], key.removesuffix("weight")
    _check_installed(form, name)
    if weight.dtype != form.stored_as or len(weight.shape) != 2:
        raise UserError(f"{name} marks {key} as {form.name}, and it is {weight.dtype} {list(weight.shape)}.")
    if missing := [layer + kind for kind in form.scales if layer + kind not in entries]:
        raise UserError(f"{name} has {form.name} weights, and lacks {missing[0]}.")
    scales = {
        kind: entries.pop(layer + kind) for kind in (*form.scales, "input_scale") if layer + kind in entries
    }
    shape = weight.shape[0], weight.shape[1] * form.values_in_a_byte
    if form.name == "NVFP4":
        _check_block_scales(scales["weight_scale"], shape, name)

    def read(keep: bool = False) -> Tensor:
        tensors = {
            kind: x.read().float() if x.dtype in FLOATS else x.read(keep) for kind, x in scales.items()
        }
        tensors["weight"] = weight.read(keep)
        tensors["comfy_quant"] = torch.tensor(list(json.dumps(note).encode()), dtype=torch.uint8)
        return _quantiser().maybe_update_state_dict({layer + kind: x for kind, x in tensors.items()})[key]

    try:
        read()  # diffusers checks the scales and the options. The weight is mapped, and not yet read
    except ValueError as error:
        raise UserError(f"{name} is damaged: {error}") from error
    nbytes = weight.nbytes + sum(scale.nbytes for scale in scales.values())
    return replace(weight, shape=shape, dtype=form.name, nbytes=nbytes, read=read)


def _check_installed(form: Format, name: str) -> None:
    if lacking := [f'"{x}>={oldest}"' for x, oldest in _OLDEST.items() if not _is_installed(x, oldest)]:
        raise UserError(f"{name} is quantised in {form.name}, which needs: pip install {' '.join(lacking)}")


def _is_installed(package: str, oldest: str) -> bool:
    try:
        return Version(metadata.version(package)).release >= Version(oldest).release
    except metadata.PackageNotFoundError:
        return False


def _block_scales_shape(shape: tuple[int, int]) -> tuple[int, int]:
    """An NVFP4 weight has a scale for every 16 values of a row, stored in tiles of 128 rows and 4 columns."""
    return 128 * math.ceil(shape[0] / 128), 4 * math.ceil(shape[1] / 64)


def _check_block_scales(scale: Entry, shape: tuple[int, int], name: str) -> None:
    rows, columns = _block_scales_shape(shape)
    if scale.dtype not in ("F8_E4M3", "U8") or scale.nbytes != rows * columns:
        raise UserError(
            f"{name} has {scale.key} in {scale.dtype} {list(scale.shape)}, and ComfyUI's NVFP4 needs "
            f"F8_E4M3 {[rows, columns]}."
        )


def _quantiser() -> Any:
    from diffusers import ComfyQuantizationConfig
    from diffusers.quantizers.comfy import ComfyQuantizer

    return ComfyQuantizer(ComfyQuantizationConfig())


class ComfyLinear(nn.Linear):
    """diffusers' layer of this name, with the weight and its scales held as plain tensors of integers.

    diffusers holds them in one tensor that reports bf16. Plain ones can be pinned and streamed, no cast changes
    them, and nothing takes them for wide weights.
    """

    def __init__(self, weight: Any, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.compute_dtype = dtype  # LoRAs and gates get this dtype
        weight = weight.to(dtype)
        (self._codes, *scales), self._layout = weight.__tensor_flatten__()
        self._scale_dtypes = {name: getattr(weight, name).dtype for name in scales}
        if bias is not None:
            self.bias = nn.Parameter(bias, requires_grad=False)
        self.weight = nn.Parameter(getattr(weight, self._codes), requires_grad=False)
        for name in scales:
            scale = getattr(weight, name)
            if (
                scale.itemsize == 1
            ):  # NVFP4's. Splitting a weight flattens them, and its product needs a matrix
                scale = scale.view(_block_scales_shape(weight.shape))
            self.register_buffer(name, scale.view(getattr(torch, f"int{8 * scale.itemsize}")))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` comes through here. Layerwise casting does too, and leaves the products' dtype as it is."""
        wanted = fn(torch.empty(0, dtype=self.compute_dtype, device=self.weight.device)).dtype
        self.compute_dtype = wanted if wanted.itemsize > 1 else self.compute_dtype
        return super()._apply(fn, recurse)

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        from diffusers.quantizers.comfy import utils

        tensors = {name: getattr(self, name).view(dtype) for name, dtype in self._scale_dtypes.items()}
        tensors[self._codes] = self.weight
        shape = self.out_features, self.in_features
        weight = utils.ComfyQuantizedTensor.__tensor_unflatten__(tensors, self._layout, shape, None)
        weight = weight.to(input.dtype)
        # Before Blackwell, diffusers would round the input to NVFP4 too, and then widen both.
        is_nvfp4 = weight.comfy_quant["format"] == "nvfp4"
        if is_nvfp4 and not (input.is_cuda and weight.layout_cls.supports_fast_matmul()):
            return nn.functional.linear(input, weight.dequantize(), self.bias)
        layer = SimpleNamespace(weight=weight, bias=self.bias, out_features=self.out_features)
        return utils.ComfyLinear.forward(layer, input)


def guard_comfy_weights(transformer: Any) -> None:
    """Makes errors of the calls that would take its weights without their scales."""
    if any(isinstance(layer, ComfyLinear) for layer in transformer.modules()):
        for method in "fuse_lora", "fuse_qkv_projections", "save_pretrained":
            setattr(transformer, method, partial(_refuse, method))


def _refuse(method: str, *_: object, **__: object) -> NoReturn:
    raise RuntimeError(f"{method} does not work on INT8 or NVFP4 weights. Leave it out, or load bf16 weights")
