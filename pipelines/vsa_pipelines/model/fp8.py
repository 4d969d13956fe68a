"""A linear layer whose weight stays in FP8."""

import torch
from torch import Tensor, nn

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def holds_fp8(device: torch.device) -> bool:
    """CPUs and NVIDIA GPUs of any age do. Apple's GPUs may not."""
    try:
        torch.zeros(1, dtype=torch.float8_e4m3fn, device=device).float()
    except (TypeError, RuntimeError):
        return False
    return True


def widened(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`scale` is [rows, 1]. The product is taken in fp32, so it is rounded once."""
    return (weight.float() * scale).to(dtype)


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
        return nn.functional.linear(input, widened(self.weight, self.weight_scale, input.dtype), self.bias)
