"""What gates and indexers share: adding a module to every video layer, and listing, filling and deleting them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vsa_backend.models.compat import offloading_call
from vsa_backend.models.families import family_of, video_layers
from vsa_backend.models.families.family import Family


@dataclass(frozen=True)
class LayerModules:
    """One kind of module. A transformer has none, or one on each video attention layer."""

    name: str  # in messages
    attribute: str  # on the layer, and so in checkpoints
    build: Callable[[Any, Family, torch.device], nn.Module]  # given the layer

    def owns(self, weight_name: str) -> bool:
        return weight_name.rpartition(".")[0].endswith(f".{self.attribute}")

    def parameters(self, transformer: Any) -> dict[str, nn.Parameter]:
        """Named as in a checkpoint. Empty if the transformer has no such modules."""
        layers = video_layers(transformer).items()
        return self._named(
            {name: getattr(attn, self.attribute) for name, attn in layers if hasattr(attn, self.attribute)}
        )

    def shapes(self, transformer: Any) -> dict[str, tuple[int, ...]]:
        """Of what `parameters` holds once the modules are added."""
        layers, meta = video_layers(transformer).items(), torch.device("meta")
        modules = {name: self.build(attn, family_of(transformer), meta) for name, attn in layers}
        return {name: tuple(parameter.shape) for name, parameter in self._named(modules).items()}

    @torch.inference_mode(False)  # a module made under inference_mode could never be trained
    def add(self, transformer: Any, weights: Mapping[str, Tensor] | None = None) -> None:
        """Give a new module to every layer that has none, then fill all from `weights` if given."""
        for attn in video_layers(transformer).values():
            if not hasattr(attn, self.attribute):
                module = self.build(attn, family_of(transformer), query_projection(attn).weight.device)
                setattr(attn, self.attribute, module.train(attn.training))
        if weights:
            with torch.no_grad():
                for name, parameter in self.parameters(transformer).items():
                    parameter.copy_(weights[name])

    def delete(self, transformer: Any) -> None:
        for attn in video_layers(transformer).values():
            if hasattr(attn, self.attribute):
                delattr(attn, self.attribute)

    def _named(self, modules: Mapping[str, nn.Module]) -> dict[str, nn.Parameter]:
        return {
            f"{layer}.{self.attribute}.{name}": parameter
            for layer, module in modules.items()
            for name, parameter in base_layer(module).named_parameters()
        }


def check_accepts_weights(transformer: Any) -> None:
    """Offloading and sharding list a model's weights once, and would never see new ones."""
    is_sharded = any(hasattr(parameter, "full_tensor") for parameter in transformer.parameters())
    if call := offloading_call(transformer) or ("sharding it with FSDP" if is_sharded else None):
        raise RuntimeError(f"VSA has to add weights to this model: call apply_vsa or load_vsa before {call}")


def check_shapes(
    weights: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], source: object
) -> None:
    """Raise, naming the first difference, unless `weights` has exactly these names and shapes."""
    for name in sorted(weights.keys() | shapes.keys()):
        if name not in weights:
            raise ValueError(f"{source} does not fit this model: it lacks {name}")
        if name not in shapes:
            raise ValueError(f"{source} does not fit this model, which has no place for {name}")
        if tuple(weights[name].shape) != shapes[name]:
            raise ValueError(
                f"{source} does not fit this model: {name} has shape {tuple(weights[name].shape)} there, "
                f"and {shapes[name]} here"
            )


def compute_dtype(attn: Any) -> torch.dtype:
    """Under quantisation and fp8 casting, not the dtype that the projections are stored in."""
    linear = query_projection(attn)
    norms = [weight for name, weight in attn.named_parameters() if "norm" in name]
    wide = (x.dtype for x in (linear.weight, *norms) if x.is_floating_point() and x.itemsize > 1)
    return getattr(linear, "compute_dtype", None) or next(wide)


def query_projection(attn: Any) -> Any:
    return base_layer(_one_of(attn, "to_q", "to_query"))


def head_shape(attn: Any) -> tuple[int, int]:
    """(heads, head_dim)"""
    heads = _one_of(attn, "heads", "num_heads", "num_attention_heads")
    return heads, query_projection(attn).out_features // heads


def _one_of(attn: Any, *names: str) -> Any:
    for name in names:
        if hasattr(attn, name):
            return getattr(attn, name)
    raise TypeError(f"Gates and adapters need {type(attn).__name__} to have `{'` or `'.join(names)}`")


def base_layer(module: Any) -> Any:
    """The module itself, or what peft has wrapped, which a LoKr beside a LoRA does twice."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module
