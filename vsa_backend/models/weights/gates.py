"""The gates of `vsa` mode: one Linear for each video layer, at `attn.to_gate_compress`."""

from typing import Any

import torch
from torch import nn

from vsa_backend.models.families import transformers_of
from vsa_backend.models.families.family import Family
from vsa_backend.models.weights.modules import LayerModules, compute_dtype, query_projection


def _zero_gate(attn: Any, family: Family, device: torch.device) -> nn.Linear:
    query = query_projection(attn)
    # Built on "meta" so that no random numbers are drawn: a user's seed gives the same video either way.
    gate = nn.Linear(
        query.in_features, query.out_features, family.gate_bias, device="meta", dtype=compute_dtype(attn)
    )
    for parameter in gate.to_empty(device=device).parameters():
        nn.init.zeros_(parameter)
    return gate


GATES = LayerModules("gates", "to_gate_compress", _zero_gate)


def gate_parameters(transformer: Any) -> dict[str, nn.Parameter]:
    """The gates' weights and biases, to hand to an optimizer or to unfreeze after `add_adapter`.

    Args:
        transformer: a transformer, or a pipeline that has only one.

    Returns:
        The parameters, named as in a checkpoint. Empty if there are no gates.

    Raises:
        TypeError: if the model is not supported.

    Example:
        >>> apply_vsa(pipe, mode="vsa")
        >>> next(iter(gate_parameters(pipe.transformer)))
        'blocks.0.attn1.to_gate_compress.weight'
    """
    (transformer,) = transformers_of(transformer).values()
    return GATES.parameters(transformer)


def gates_look_trained(transformer: Any) -> bool:
    """Offloaded gates cannot be looked at, and count as trained."""
    return any(
        gate.is_meta or bool((gate.float() != 0).any()) for gate in GATES.parameters(transformer).values()
    )
