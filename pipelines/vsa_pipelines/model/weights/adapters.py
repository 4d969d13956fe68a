"""What `--adapter` names: an adapter in a folder or on the Hub, or a training checkpoint."""

import os
from pathlib import Path
from typing import Any

import torch

from vsa_backend import apply_vsa, load_vsa
from vsa_backend.models._internal import adapters, transformers_of
from vsa_pipelines.console import UserError, as_user_error
from vsa_pipelines.model.source import EXPERTS, INDEX_FILE, ModelSource
from vsa_pipelines.model.weights.checkpoint import STATE_FILE, reading_shards, reading_state, stored_name
from vsa_pipelines.model.weights.provenance import BASE_FINGERPRINT, BASE_MODEL, local_model
from vsa_pipelines.text import read_json_object


def find_adapter(name: str | os.PathLike[str]) -> Path:
    """The folder may also turn out to be a whole pipeline."""
    try:
        folder = adapters.locate_adapter(name)
    except FileNotFoundError as error:
        raise UserError(f"there is no adapter at {name}: {error}") from error
    if not any((folder / file).is_file() for file in (adapters.MANIFEST, STATE_FILE, INDEX_FILE)):
        raise UserError(
            f"there is no adapter at {name} (no {adapters.MANIFEST}). Give what `vsa finetune` wrote."
        )
    if holds_whole_weights(folder):
        with reading_state(folder) as state:
            is_full, step = state["recipe"]["train"] == "full", state["step"]
        if not is_full:
            raise UserError(
                f"{name} is a checkpoint of the first release, which holds no adapter. To get one, repeat its "
                f"run's command with --resume --steps {step}."
            )
    return folder


def holds_whole_weights(folder: Path) -> bool:
    """Other checkpoints hold an adapter beside their shards."""
    return (folder / STATE_FILE).is_file() and not (folder / adapters.MANIFEST).is_file()


def read_manifest_or_state(folder: Path) -> dict[str, Any]:
    return read_json_object(folder / (STATE_FILE if holds_whole_weights(folder) else adapters.MANIFEST))


def base_model_of(folder: Path) -> str | None:
    """A Hub ID or a folder. None unless `vsa finetune` recorded it. Raises if a local model cannot be found."""
    content = read_manifest_or_state(folder)
    name, fingerprint = content.get(BASE_MODEL), content.get(BASE_FINGERPRINT)
    if not isinstance(name, str):
        return None
    # Earlier releases gave a local model's full path, and no fingerprint.
    return local_model(folder, name, fingerprint) if isinstance(fingerprint, str) else name


def contents_of(folder: Path, source: ModelSource) -> dict[str, adapters.Fitted]:
    """An adapter's part for each transformer, checked against the model's configs alone."""
    skeletons = {part: source.skeletons[part] for part in source.transformer_parts}
    with as_user_error():
        by_skeleton = {id(fitted.transformer): fitted for fitted in adapters.read_adapter(folder, skeletons)}
    return {part: by_skeleton[id(skeleton)] for part, skeleton in skeletons.items()}


def parts_with_gates(folder: Path, source: ModelSource) -> list[str]:
    """The transformers for which an adapter or a checkpoint holds gates."""
    if not holds_whole_weights(folder):
        return [part for part, fitted in contents_of(folder, source).items() if fitted.uses_gates]
    recipe = read_manifest_or_state(folder)["recipe"]
    expert = recipe.get("expert", "both")
    trained = source.transformer_parts if expert == "both" else [EXPERTS[expert]]
    return list(trained) if recipe.get("mode", "vsa") == "vsa" else []


def load_adapter(pipe_or_components: Any, folder: Path) -> None:
    with as_user_error():
        if holds_whole_weights(folder):
            _load_whole_weights(transformers_of(pipe_or_components), folder)
        else:
            load_vsa(pipe_or_components, folder)


@torch.no_grad()
def _load_whole_weights(transformers: dict[str, Any], checkpoint: Path) -> None:
    with reading_state(checkpoint) as state:
        mode, sparsity = state["recipe"].get("mode", "vsa"), state["recipe"]["sparsity"]
    with reading_shards(checkpoint) as shards:
        unused = {key for key in shards.keys if key.endswith("/weight")}
        for part, transformer in transformers.items():
            if any(
                f"{stored_name(part, name)}/weight" in unused for name, _ in transformer.named_parameters()
            ):
                apply_vsa(
                    transformer, mode=mode, sparsity=sparsity, dense_layers=0 if mode == "vsa" else None
                )
            for name, weight in transformer.named_parameters():
                key = f"{stored_name(part, name)}/weight"
                if key in unused and (stored := shards.joined(key)).shape == weight.shape:
                    weight.copy_(stored)
                    unused.remove(key)
    if unused:
        raise UserError(f"{checkpoint} does not fit this model, which has no place for {min(unused)}.")
