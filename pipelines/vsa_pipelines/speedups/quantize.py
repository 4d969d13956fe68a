"""`--quantize`: linear layers whose weights stay in FP8, and those that multiply in FP8 too."""

import re
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from vsa_backend._internal import fused
from vsa_backend.models._internal import GATES, INDEXERS, float32_modules
from vsa_pipelines.speedups.speedup import Speedup, Target, blocks_of

ALIGNMENT = 16  # of a weight's rows and columns, for the FP8 tensor cores
# Modulation sees one row and steers all tokens, so rounding it would cost quality and gain no time.
_STAYS_WIDE = re.compile(rf"norm|adaln|modulation|lora_|{GATES.attribute}|{INDEXERS.attribute}")
_SAME_INPUT = re.compile(r"(.*)\.to_([qkv])(?:\.base_layer)?")


class Quantize(Speedup):
    values, off, can_be_removed = ("fp8", "none"), "none", False

    def obstacle(self, target: Target) -> str | None:
        if "GGUF" in target.formats:
            return "GGUF weights are quantised already"
        if "ComfyUI" in target.formats:
            return "INT8 and NVFP4 weights are quantised already"
        layers = [
            layer for each in target.transformers.values() for layer in layers_to_quantize(each).values()
        ]
        if all(type(layer) is nn.Linear and layer.weight.itemsize == 1 for layer in layers):
            return "the weights are cast layer by layer already"
        return multiplying_obstacle(target.device)

    def apply(self, pipe: Any, target: Target) -> None:
        will_move = "offload" in target.chosen and target.offload == "none"
        unit_scales = needs_unit_scales(target.device)
        for transformer in target.transformers.values():
            multiply_in_fp8(transformer, target.device, move=will_move, unit_scales=unit_scales)


def holds_fp8(device: torch.device) -> bool:
    """CPUs and NVIDIA GPUs of any age do. Apple's GPUs may not."""
    try:
        torch.zeros(1, dtype=torch.float8_e4m3fn, device=device).float()
    except (TypeError, RuntimeError):
        return False
    return True


def multiplying_obstacle(device: torch.device) -> str | None:
    """Why `device` cannot multiply in FP8, if it cannot. A CPU simulates the rounding."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if device.type == "cpu":
        return None
    if is_nvidia and torch.cuda.get_device_capability(device) >= (8, 9):
        failure = _trial_failure(device, needs_unit_scales(device))
        return failure and f"this build of PyTorch cannot multiply in FP8: {failure}"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"multiplying in FP8 needs an NVIDIA GPU from Ada (RTX 40, L4) or Hopper on, and this is {name}"


def needs_unit_scales(device: torch.device) -> bool:
    """The product with a scale for each row is slower than bf16 on Ada, and some builds, as for Windows, lack it."""
    if device.type != "cuda":
        return False
    is_ada = torch.cuda.get_device_capability(device) == (8, 9)
    return is_ada or _trial_failure(device, unit_scales=False) is not None


def _trial_failure(device: torch.device, unit_scales: bool) -> str | None:
    try:
        rows, scale = fused.rounded(torch.ones(ALIGNMENT, ALIGNMENT, device=device))
        if unit_scales:
            _unscaled(rows, rows)
        else:
            _row_scaled(rows, scale, rows, scale, scale.flatten())
    except (RuntimeError, ValueError) as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


def widened(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`scale` is [rows, 1]. The product is taken in fp32, so it is rounded once."""
    return (weight.float() * scale).to(dtype)


def product(
    rows: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    update: fused.Update | None,
    unit_scales: bool,
) -> Tensor:
    """A linear layer on rounded rows, in bf16. A CPU simulates it in fp32.

    With `unit_scales`, the tensor cores multiply the FP8 values as they are, and the next pass scales the result.
    """
    if unit_scales:
        unscaled = _unscaled(rows, weight) if rows.is_cuda else rows.float() @ weight.float().T
        return fused.scale_product(unscaled, scale, weight_scale, bias, update)
    if rows.is_cuda:
        output = _row_scaled(rows, scale, weight, weight_scale, bias)
    else:
        weight = widened(weight, weight_scale, torch.float32)
        output = nn.functional.linear(rows.float() * scale, weight, None if bias is None else bias.float())
    return fused.add_update(output, update)


def _unscaled(rows: Tensor, weight: Tensor) -> Tensor:
    """bf16 has the range for any sum of products of E4M3."""
    one = torch.ones((), dtype=torch.float32, device=rows.device)
    return torch._scaled_mm(rows, weight.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


def _row_scaled(
    rows: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None
) -> Tensor:
    # bf16 is the one dtype of bias and result that every supported torch takes here.
    bias = None if bias is None else bias.bfloat16()
    return torch._scaled_mm(
        rows, weight.T, scale, weight_scale.view(1, -1), bias, out_dtype=torch.bfloat16, use_fast_accum=True
    )


class _WideningProduct(torch.autograd.Function):
    """A linear layer that keeps only the FP8 weight for its backward, and widens it again there."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return nn.functional.linear(input, widened(weight, scale, input.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale = ctx.saved_tensors
        grad_bias = grad.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[3] else None
        return grad @ widened(weight, scale, grad.dtype), None, None, grad_bias


class Fp8Linear(nn.Linear):
    """Holds an FP8 weight and an fp32 scale for each of its rows, and widens them for each product."""

    weight_scale: Tensor

    def __init__(self, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.compute_dtype = dtype  # peft gives a LoRA this dtype, and would otherwise round it to FP8
        # H3 casts a layer's input to the dtype of its first parameter, so the weight must follow the bias.
        del self.weight
        if bias is not None:
            self.bias = nn.Parameter(bias.to(dtype), requires_grad=False)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_buffer("weight_scale", scale.float())

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad and torch.is_grad_enabled():
            return _WideningProduct.apply(input, self.weight, self.weight_scale, self.bias)
        return nn.functional.linear(input, widened(self.weight, self.weight_scale, input.dtype), self.bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` and layerwise casting come through here. They move every tensor, and may cast only the bias."""
        wanted = fn(torch.empty(0, dtype=self.compute_dtype, device=self.weight.device)).dtype
        if wanted.itemsize > 1:
            self.compute_dtype = wanted

        def convert(tensor: Tensor) -> Tensor:
            if tensor is self.bias and wanted.itemsize > 1:
                return fn(tensor)
            integers = getattr(torch, f"int{8 * tensor.itemsize}")  # which a module never casts
            return fn(tensor.view(integers)).view(tensor.dtype)

        return super()._apply(convert, recurse)


def guard_scales(transformer: Any) -> None:
    """Makes errors of the calls that would take its FP8 weights without their scales."""
    if not any(isinstance(layer, Fp8Linear) for layer in transformer.modules()):
        return
    # `save_pretrained` writes this. We read such a folder, and diffusers refuses it.
    transformer.register_to_config(quantization_config={"quant_method": "fp8"})
    for method in "fuse_lora", "fuse_qkv_projections":
        setattr(transformer, method, partial(_refuse, method))
    for layer in transformer.modules():
        if isinstance(getattr(layer, "base_layer", None), Fp8Linear) and layer.merged:
            layer.unmerge = _refuse_to_unfuse  # peft would forget that the LoRA is fused, and then fail


def _refuse_to_unfuse() -> NoReturn:
    raise RuntimeError(
        "a LoRA that was fused into weights that are now FP8 cannot be unfused or switched off. "
        "Load the pipeline again, and leave out fuse_lora"
    )


def _refuse(method: str, *_: object, **__: object) -> NoReturn:
    raise RuntimeError(f"{method} would drop the scales of FP8 weights. Leave it out, or load bf16 weights")


class _LastRounding:
    """Lets q, k and v round their common input once. Inductor would write it three times."""

    def __init__(self) -> None:
        self.kept: fused.Rows | None = None

    def of(self, input: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
        kept = self.kept
        if kept is None or kept.wide is not input:
            kept = fused.as_rows(input, fused.ROUNDED)
        self.kept = kept if keep else None
        return kept.rounded, kept.scales


class Fp8ProductLinear(Fp8Linear):
    """Rounds each row of its input to FP8 too, and multiplies on the FP8 tensor cores. For inference."""

    unit_scales = False  # see `product`

    def __init__(self, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight, scale, bias, dtype)
        self.rounding, self.keeps_rounding = _LastRounding(), False

    def forward(self, input: Tensor) -> Tensor:
        rows, scale = self.rounding.of(input, self.keeps_rounding)
        output = product(rows, scale, self.weight, self.weight_scale, self.bias, None, self.unit_scales)
        return output.to(input.dtype).view(*input.shape[:-1], self.out_features)


def layers_to_quantize(transformer: Any) -> dict[str, nn.Linear]:
    """The linear layers that a block applies to its tokens, inside any LoRA's wrapper."""
    in_blocks = {module for block in blocks_of(transformer) for module in block.modules()}
    in_float32 = float32_modules(transformer)
    return {
        name: layer
        for name, layer in transformer.named_modules()
        if isinstance(layer, nn.Linear)
        and layer in in_blocks
        and not _STAYS_WIDE.search(name)
        and in_float32.isdisjoint(name.split("."))
    }


def quantized_bytes(transformer: Any) -> int:
    """After `multiply_in_fp8`, with the other weights in 16 bits."""
    narrow = sum(layer.weight.numel() for layer in layers_to_quantize(transformer).values())
    return 2 * transformer.num_parameters() - narrow


def multiply_in_fp8(
    transformer: Any, device: torch.device, *, move: bool = False, unit_scales: bool = False
) -> None:
    """LoRAs keep their dtype. Weights are rounded on `device`, and go back to where they were unless they `move`."""
    layers, left = layers_to_quantize(transformer), Counter[str]()
    earlier: dict[str, Fp8ProductLinear] = {}  # the last of q, k and v so far, by attention layer
    for name in list(layers):
        layer = layers.pop(name)  # so that each wide weight is freed in turn
        if isinstance(layer, Fp8ProductLinear):
            continue
        if reason := _why_left(layer, transformer.get_submodule(name.rpartition(".")[0])):
            left[reason] += 1
            continue
        dtype = getattr(layer, "compute_dtype", layer.weight.dtype)
        home = device if move else layer.weight.device
        weight, scale = _weight_in_fp8(layer, device)
        new = Fp8ProductLinear(weight.to(home), scale.to(home), layer.bias, dtype)
        new.unit_scales = unit_scales
        projection = _SAME_INPUT.fullmatch(name)
        if projection and not _is_cross_query(transformer, *projection.groups()):
            if previous := earlier.get(projection[1]):
                new.rounding, previous.keeps_rounding = previous.rounding, True
            earlier[projection[1]] = new
        transformer.set_submodule(name, new)
    guard_scales(transformer)
    for reason, count in left.items():
        warnings.warn(f"{count} linear layers do not multiply in FP8: {reason}.", stacklevel=2)


def _is_cross_query(transformer: Any, attention: str, projection: str) -> bool:
    """It shares its input with no other layer, so it must not keep it."""
    return projection == "q" and getattr(transformer.get_submodule(attention), "is_cross_attention", False)


def _why_left(layer: nn.Linear, parent: nn.Module) -> str | None:
    if type(layer) not in (nn.Linear, Fp8Linear):
        return f"they are quantised already, as {type(layer).__name__}"
    if type(layer) is nn.Linear and (type(layer.weight) is not nn.Parameter or layer.weight.itemsize == 1):
        return "they are quantised or cast already"
    if getattr(layer, "full_precision", False):
        return "their file marks them full_precision_matrix_mult"
    if len(getattr(parent, "lora_magnitude_vector", ())) > 0:
        return "a DoRA needs their weights as they are"
    if layer.in_features % ALIGNMENT or layer.out_features % ALIGNMENT:
        return f"their sizes are not multiples of {ALIGNMENT}"
    return None


def _weight_in_fp8(layer: nn.Linear, device: torch.device) -> tuple[Tensor, Tensor]:
    """A file's E4M3 weight is used as it is. The tensor cores take no E5M2 weight with a scale for each row."""
    weight = layer.weight.detach()
    if isinstance(layer, Fp8Linear):
        if weight.dtype == torch.float8_e4m3fn:
            return weight, layer.weight_scale
        weight = widened(weight, layer.weight_scale, torch.float32)
    return fused.rounded(weight.to(device))
