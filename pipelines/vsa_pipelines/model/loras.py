"""The LoRAs that the user adds to a model."""

from collections.abc import Sequence
from typing import Any

from vsa_pipelines.console import UserError
from vsa_pipelines.model.source import ModelSource
from vsa_pipelines.model.weights import DOES_NOT_FIT, WeightFile, find_file


def find_lora(text: str, source: ModelSource) -> WeightFile:
    """From [high=|low=]PATH_OR_ID[:SCALE]. With no expert named, it is for both."""
    return find_file(text, source, (".safetensors",))


def load_loras(pipe: Any, loras: Sequence[WeightFile]) -> None:
    """In any layout that the pipeline's loader reads. They are named lora_1, lora_2 and so on."""
    scales: dict[str, dict[str, float]] = {}
    for number, lora in enumerate(loras, 1):
        for part in lora.parts:
            _load_lora(pipe, part, lora, f"lora_{number}")
            scales.setdefault(part, {})[f"lora_{number}"] = lora.scale
    for part, by_name in scales.items():
        getattr(pipe, part).set_adapters(list(by_name), list(by_name.values()))


def _load_lora(pipe: Any, part: str, lora: WeightFile, name: str) -> None:
    transformer = getattr(pipe, part)
    options: dict[str, Any] = {"weight_name": lora.path.name, "adapter_name": name, "use_safetensors": True}
    try:
        if not hasattr(pipe, "load_lora_weights"):  # HunyuanVideo 1.5 and Cosmos
            transformer.load_lora_adapter(str(lora.path.parent), prefix="transformer", **options)
        elif part == "transformer_2":
            pipe.load_lora_weights(str(lora.path.parent), load_into_transformer_2=True, **options)
        else:
            pipe.load_lora_weights(str(lora.path.parent), **options)
    except DOES_NOT_FIT as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"cannot load {lora.text} as a LoRA of this model: {reason}") from error
    if name not in getattr(transformer, "peft_config", {}):
        raise UserError(f"{lora.text} has no LoRA weights for this model's transformer.")
