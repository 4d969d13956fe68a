"""Catching a model's calls of scaled_dot_product_attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode


class ReplacedSdpa(TorchFunctionMode):
    """Holds for the thread that enters it, and patches nothing."""

    def sdpa(self, *args: Any, **kwargs: Any) -> Tensor:
        """Gets the arguments of scaled_dot_product_attention, with this mode switched off."""
        raise NotImplementedError

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is scaled_dot_product_attention:
            function = self.sdpa
        elif function is Tensor.unflatten:  # torch.compile cannot trace this method under a mode
            function = torch.unflatten
        return function(*args, **kwargs or {})


def obstacle(query: Tensor, dropout_p: float, is_causal: bool) -> str | None:
    """Why a call with these arguments cannot be sparse, or None."""
    if is_causal:
        return "its attention is causal"
    if dropout_p > 0:
        return "its attention has dropout"
    if query.ndim != 4:
        return f"its q is {tuple(query.shape)}, not [batch, heads, tokens, head_dim]"
    return None
