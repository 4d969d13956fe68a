"""The diffusers pipelines that can be run, and the settings of released models, which do not store their own.

A model is recognised by its transformer's shape, which survives renaming and fine-tuning, and by its name only where
two share a shape. The values are from the Wan, FastVideo and CogVideo repositories, and diffusers' pipelines.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from vsa_backend._internal import FASTWAN_SPARSITIES, release_sparsity
from vsa_pipelines.model.defaults import Defaults


@dataclass(frozen=True)
class PipelineKind:
    class_name: str
    defaults: Defaults  # for a model that `known` does not recognise
    size_multiple: int = 16  # what the pipeline itself demands of height and width
    latent_frame_step: int = 1  # the latent frames after the first come in groups of this many
    float32_parts: tuple[str, ...] = ()
    takes_negative_prompt: bool = True
    splits_across_gpus: bool = False  # under torchrun
    needs_package: str | None = None
    unused_parts: tuple[str, ...] = ()  # neither downloaded nor loaded


_WAN = PipelineKind(
    "WanPipeline",
    Defaults(height=480, width=832, num_frames=81, fps=16, steps=50, guidance=5.0, text_length=512),
    float32_parts=("vae", "image_encoder"),
    splits_across_gpus=True,
)
WAN_IMAGE = replace(_WAN, class_name="WanImageToVideoPipeline", defaults=replace(_WAN.defaults, steps=40))
WAN_VACE = replace(_WAN, class_name="WanVACEPipeline", size_multiple=1, splits_across_gpus=False)
_HUNYUAN = PipelineKind(
    "HunyuanVideoPipeline",
    Defaults(height=720, width=1280, num_frames=129, fps=24, steps=50, guidance=6.0, text_length=256),
    takes_negative_prompt=False,  # guidance is distilled into the transformer
)
_HUNYUAN_15 = PipelineKind(
    "HunyuanVideo15Pipeline",
    Defaults(height=480, width=848, num_frames=121, fps=24, steps=50),  # guidance comes with its guider
    size_multiple=1,
)
_COGVIDEOX = PipelineKind(
    "CogVideoXPipeline",
    Defaults(height=480, width=720, num_frames=49, fps=8, steps=50, guidance=6.0, text_length=226),
    size_multiple=8,
    latent_frame_step=2,  # its VAE decodes an even number of latent frames to three frames too many
)
_LTX = PipelineKind(
    "LTXPipeline",
    Defaults(height=512, width=704, num_frames=161, fps=25, steps=50, guidance=3.0, text_length=128),
    size_multiple=32,
    splits_across_gpus=True,
)
_COSMOS = PipelineKind(
    "CosmosTextToWorldPipeline",
    Defaults(height=704, width=1280, num_frames=121, fps=30, steps=36, guidance=7.0, text_length=512),
    needs_package="cosmos_guardrail",  # the model's licence requires its safety checker
)

LTX_2 = PipelineKind(
    "LTX2Pipeline",
    Defaults(height=512, width=768, num_frames=121, fps=24, steps=30, guidance=3.0, text_length=1024),
    size_multiple=32,
    unused_parts=("prompt_enhancer", "processor", "duration_head"),
)
H3 = PipelineKind(  # the only modular pipeline here
    "MiniMaxH3ModularPipeline",
    Defaults(height=768, width=1344, num_frames=124, fps=24, steps=49),
    takes_negative_prompt=False,
    unused_parts=("transformer_ref",),
)

FASTWAN_CLASS = "WanDMDPipeline"  # FastVideo's own class, over the parts of a WanPipeline

# By the class that a model's model_index.json names.
KINDS = {
    kind.class_name: kind
    for kind in (_WAN, WAN_IMAGE, WAN_VACE, _HUNYUAN, _HUNYUAN_15, _COGVIDEOX, _LTX, _COSMOS, LTX_2, H3)
} | {FASTWAN_CLASS: _WAN}


_720P = Defaults(height=720, width=1280)
_WAN_HEADS = {12: "1.3B", 24: "5B", 40: "14B"}


def known_defaults(name: str, index: Mapping[str, Any], transformer: Mapping[str, Any]) -> Defaults:
    """`index` is the model's model_index.json and `transformer` its transformer's config."""
    kind = KINDS[index["_class_name"]]
    if kind.class_name.startswith("Wan"):
        changes = _wan(name.lower(), index, _WAN_HEADS.get(transformer["num_attention_heads"]))
    else:
        changes = _others(kind.class_name, transformer)
    return reduce(Defaults.overridden_by, changes, kind.defaults)


def _wan(name: str, index: Mapping[str, Any], size: str | None) -> Iterator[Defaults]:
    if size == "14B" and "480p" not in name:
        yield _720P
    if size == "5B":
        yield Defaults(height=704, width=1280, num_frames=121, fps=24)
    if size == "14B" and index.get("boundary_ratio") is not None:  # 2.2 A14B
        from_image = index["_class_name"] == WAN_IMAGE.class_name
        yield (
            Defaults(steps=40, guidance=3.5)
            if from_image
            else Defaults(steps=40, guidance=4.0, guidance_2=3.0)
        )
    saved_with_sampler = "FastWanScheduler" in index.get("scheduler", ())
    if "fastwan" in name or index["_class_name"] == FASTWAN_CLASS or saved_with_sampler:
        yield Defaults(sampler="fastwan", sparsity=FASTWAN_SPARSITIES[size or "1.3B"])
        if size == "1.3B" or (size == "14B" and "480p" in name):
            yield Defaults(height=448, num_frames=61)
    yield Defaults(sparsity=release_sparsity(name))


def _others(class_name: str, transformer: Mapping[str, Any]) -> Iterator[Defaults]:
    if class_name == "CogVideoXPipeline":
        yield Defaults(text_length=transformer["max_text_seq_length"])
        if transformer["patch_size_t"] is not None:  # 1.5
            yield Defaults(height=768, width=1360, num_frames=81, fps=16)
    if class_name == "HunyuanVideo15Pipeline" and transformer["target_size"] >= 960:
        yield _720P
