"""An adapter in the forms that other programs read."""

import json
import os
import statistics
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from vsa_backend import apply_vsa
from vsa_backend.models import settings_of
from vsa_backend.models._internal import GATES, INDEXERS, Components, adapters, forget_settings, patch_of
from vsa_pipelines.console import UserError, report
from vsa_pipelines.files import atomic_path, check_free_space, check_writable, remove_abandoned
from vsa_pipelines.model.families.cogvideox import CogVideoX
from vsa_pipelines.model.families.wan import Wan
from vsa_pipelines.model.load import load_transformers
from vsa_pipelines.model.resolve import Draft, find_model
from vsa_pipelines.model.saving import write_card, write_pipeline, writing_weights
from vsa_pipelines.model.source import EXPERTS, ModelSource
from vsa_pipelines.model.weights.adapters import (
    contents_of,
    holds_whole_weights,
    load_adapter,
    parts_with_gates,
)
from vsa_pipelines.model.weights.names import Names
from vsa_pipelines.model.weights.user_files import as_command_line, find_files, trained_on
from vsa_pipelines.presets import Preset
from vsa_pipelines.request import Request

_LORA_FORMS = ("lora", "comfyui")
_LORA_FILE = "pytorch_lora_weights.safetensors"  # what `load_lora_weights` looks for in a folder


def export(base: str | None, adapter: str, form: str, output: Path) -> None:
    draft = find_model(Request.of(model=base, adapter=adapter), Preset())
    if draft.adapter is None:
        raise UserError(
            f"{adapter} is a whole pipeline already. Share it as it is, or export one of its checkpoints."
        )
    if output.suffix == ".safetensors" and form not in _LORA_FORMS:
        raise UserError(f"--format {form} writes a folder. Name one, or give --format lora.")
    target = output.resolve()
    for folder in target.parent, target:
        remove_abandoned(folder)
    _refuse_existing(output)
    if form not in _LORA_FORMS and (target == Path.cwd() or os.path.ismount(target)):
        raise UserError(
            f"the export would replace {target}, which is the current folder or a mount point. "
            f"Name a new folder in it, such as -o {output / 'merged'}."
        )
    check_writable(output.parent)
    if form in _LORA_FORMS:
        _export_loras(draft, draft.adapter, form, output)
    else:
        _export_pipeline(draft, draft.adapter, form, output)


def _refuse_existing(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} exists already. Choose another --output.")


def _export_loras(draft: Draft, adapter: Path, form: str, output: Path) -> None:
    if form == "comfyui" and isinstance(draft.model, CogVideoX):
        raise UserError("CogVideoX was released with diffusers' names, and has no others. Use --format lora.")
    contents = {} if holds_whole_weights(adapter) else contents_of(adapter, draft.model)
    loras = {part: fitted.lora for part, fitted in contents.items() if fitted.lora is not None}
    if not loras:
        raise UserError(f"{adapter} holds no LoRA. Use --format diffusers.")
    if any(fitted.uses_gates for fitted in contents.values()):
        warnings.warn(
            "this LoRA was trained together with gates, which a plain LoRA cannot hold, and will do worse without "
            "them. Use --format diffusers, or train with --mode grouped.",
            stacklevel=2,
        )
    file = output if output.suffix == ".safetensors" else output / _LORA_FILE
    files = dict.fromkeys(loras, file)
    if len(contents) > 1:
        files = {
            part: file.with_stem(f"{file.stem}-{name}") for name, part in EXPERTS.items() if part in loras
        }
    for path in files.values():
        _refuse_existing(path)
    for part, path in files.items():
        factors = _factors(loras[part])
        content = (
            _plain_lora(factors)
            if form == "lora"
            else _comfyui_lora(factors, Names(draft.model.skeletons[part]))
        )
        with atomic_path(path, locked=True, replace=False) as partial:
            partial.write_bytes(content)
        report(f"Wrote {path}")
    if under := trained_on(adapter):
        report(f"Load it at scale 1 on top of what it was trained with: {as_command_line(under)}")


def _factors(lora: adapters.Lora) -> dict[str, tuple[Tensor, Tensor]]:
    """Each module's A and B. Its alpha is folded into B, since most programs then need no settings."""
    return {
        name: (
            lora.weights[f"{name}.lora_A.weight"],
            lora.weights[f"{name}.lora_B.weight"] * (lora.other_alphas.get(name, lora.alpha) / rank),
        )
        for name, rank in lora.ranks.items()
        if not GATES.owns(f"{name}.weight")
    }


def _named(prefix: str, factors: dict[str, tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}.lora_{letter}.weight": factor
        for name, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }


def _plain_lora(factors: dict[str, tuple[Tensor, Tensor]]) -> bytes:
    ranks = {name: len(down) for name, (down, _) in factors.items()}
    metadata = {"format": "pt"}
    if len(set(ranks.values())) > 1:  # diffusers would give every layer one alpha
        rank = statistics.mode(ranks.values())
        config = {"r": rank, "lora_alpha": rank, "target_modules": list(ranks)}
        config |= {"rank_pattern": ranks, "alpha_pattern": ranks}
        metadata["lora_adapter_metadata"] = json.dumps({f"transformer.{key}": config[key] for key in config})
    return save(_named("transformer", factors), metadata)


def _comfyui_lora(factors: dict[str, tuple[Tensor, Tensor]], names: Names) -> bytes:
    """A layer that the original model fuses gets the ranks of all its parts, with a block-diagonal B."""
    by_weight, renamed = {f"{name}.weight": pair for name, pair in factors.items()}, {}
    for stored in names.originals:
        if downs := [by_weight[name][0] for name in stored.targets if name in by_weight]:
            heights = [names.shapes[name][0] for name in stored.targets]
            ups = [
                by_weight[name][1] if name in by_weight else downs[0].new_zeros(height, 0)
                for name, height in zip(stored.targets, heights, strict=True)
            ]
            up = stored.join(dict(zip(stored.targets, torch.block_diag(*ups).split(heights), strict=True)))
            # ComfyUI knows a block's layers by their original names too, and the others only by its own.
            name = stored.name if "blocks." in stored.name else names.in_comfyui(stored.name)
            renamed[name.removesuffix(".weight")] = torch.cat(downs), up
    return save(_named("diffusion_model", renamed), {"format": "pt"})


def _export_pipeline(draft: Draft, adapter: Path, form: str, output: Path) -> None:
    """In float32, since a small LoRA is lost in the rounding of bfloat16 weights."""
    source = draft.model
    if form == "fastvideo":
        _check_suits_fastvideo(source, adapter)
    files = find_files(draft.options.weights, source, adapter)
    folder, parts = source.weights_folder(without=files.transformers), source.transformer_parts
    needed = sum(4 * source.skeletons[part].num_parameters() for part in parts)
    check_free_space(
        output, needed + source.bytes_without(folder, parts), "the pipeline needs", "Free some space."
    )
    transformers = load_transformers(source, folder, files, dict.fromkeys(parts, torch.float32), widen=True)
    load_adapter(transformers, adapter)
    changed = Components({part: module for part, module in transformers.items() if patch_of(module)})
    apply_vsa(changed, sparsity=draft.attention.sparsity)
    attention = settings_of(changed)
    for transformer in changed.values():
        if getattr(transformer, "peft_config", None):
            transformer.fuse_lora()
            transformer.unload_lora()
    if form == "fastvideo":
        _use_fastvideos_names(changed)
    budget = "sparsity" if attention.tolerance is None else "tolerance"
    facts = {"mode": attention.mode, budget: getattr(attention, budget)}
    sparsity = attention.sparsity if isinstance(attention.sparsity, float) else draft.attention.sparsity
    defaults = Request.of(**draft.video.stated(), sparsity=sparsity)
    with (
        atomic_path(output, locked=True) as partial,
        writing_weights(partial, output, "Nothing was exported."),
    ):
        write_pipeline(partial, source, folder, changed, defaults)
        write_card(partial, source, facts, is_adapter=False)
    report(f"Wrote {output}: mode {attention.mode}, {budget} {facts[budget]}")


def _check_suits_fastvideo(source: ModelSource, adapter: Path) -> None:
    if not isinstance(source, Wan):
        raise UserError(f"--format fastvideo is for Wan, and {source.name} is not. Use --format diffusers.")
    if len(parts_with_gates(adapter, source)) < len(source.transformer_parts):
        raise UserError(
            f"--format fastvideo needs gates in every transformer, and {adapter} lacks them. Use --format diffusers."
        )


def _use_fastvideos_names(transformers: dict[str, Any]) -> None:
    """It keeps a gate on the block, and knows neither indexers nor our entry in the config."""
    for transformer in transformers.values():
        if INDEXERS.parameters(transformer):
            warnings.warn("FastVideo has no indexers, so they are left out.", stacklevel=2)
            INDEXERS.delete(transformer)
        forget_settings(transformer)
        for block in transformer.blocks:
            setattr(block, GATES.attribute, getattr(block.attn1, GATES.attribute))
            delattr(block.attn1, GATES.attribute)
