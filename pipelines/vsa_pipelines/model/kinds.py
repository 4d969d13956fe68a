"""The diffusers pipelines that can be run, and the settings of released models, which do not store their own.

A model is recognised by its transformer's shape, which survives renaming and fine-tuning, and by its name only where
two share a shape. A value with no source beside it is the default of diffusers' pipeline.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

from vsa_backend._internal import releases
from vsa_pipelines.model import ltx2
from vsa_pipelines.model.defaults import Defaults


@dataclass(frozen=True)
class PipelineKind:
    class_name: str
    defaults: Defaults  # for a model that `known` does not recognise
    size_multiple: int = 16  # what the pipeline itself demands of height and width
    latent_frame_step: int = 1  # the latent frames after the first come in groups of this many
    float32_parts: tuple[str, ...] = ()
    float16_parts: tuple[str, ...] = ()  # when the others are in bfloat16
    takes_negative_prompt: bool = True
    splits_across_gpus: bool = False  # under torchrun
    needs_package: str | None = None
    unused_parts: tuple[str, ...] = ()  # neither downloaded nor loaded
    image: Literal["refused", "optional", "required"] = "refused"
    takes_video: bool = False
    makes_sound: bool = False


_WAN = PipelineKind(  # Wan-Video/Wan2.1, generate.py and README
    "WanPipeline",
    Defaults(height=480, width=832, num_frames=81, fps=16, steps=50, guidance=5.0, text_length=512),
    float32_parts=("vae", "image_encoder"),
    splits_across_gpus=True,
)
WAN_IMAGE = replace(
    _WAN, class_name="WanImageToVideoPipeline", defaults=replace(_WAN.defaults, steps=40), image="required"
)
WAN_VACE = replace(
    _WAN, class_name="WanVACEPipeline", size_multiple=1, splits_across_gpus=False, image="optional"
)
_HUNYUAN = PipelineKind(  # Tencent-Hunyuan/HunyuanVideo, hyvideo/config.py
    "HunyuanVideoPipeline",
    Defaults(height=720, width=1280, num_frames=129, fps=24, steps=50, guidance=6.0, text_length=256),
    float16_parts=("vae",),
    takes_negative_prompt=False,  # guidance is distilled into the transformer
)
_HUNYUAN_15 = (
    PipelineKind(  # Tencent-Hunyuan/HunyuanVideo-1.5, hyvideo/commons; the releases store their shifts
        "HunyuanVideo15Pipeline",
        Defaults(height=480, width=848, num_frames=121, fps=24, steps=50),  # guidance comes with its guider
        size_multiple=1,
    )
)
_COGVIDEOX = PipelineKind(  # zai-org/CogVideo, README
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

_LTX_2 = PipelineKind(  # Lightricks/LTX-2, ltx_pipelines/utils/constants.py
    "LTX2Pipeline",
    Defaults(height=512, width=768, num_frames=121, fps=24, steps=40, guidance=3.0, text_length=1024),
    size_multiple=32,
    unused_parts=("prompt_enhancer", "processor", "duration_head"),
    makes_sound=True,
)
H3 = PipelineKind(  # the only modular pipeline here
    "MiniMaxH3ModularPipeline",
    Defaults(height=768, width=1344, num_frames=124, fps=24, steps=49),
    takes_negative_prompt=False,
    unused_parts=("transformer_ref",),
    image="optional",
    makes_sound=True,
)


def _from_image(kind: PipelineKind, class_name: str, **changes: Any) -> PipelineKind:
    return replace(kind, class_name=class_name, image="required", splits_across_gpus=False, **changes)


_LTX_IMAGE = _from_image(_LTX, "LTXImageToVideoPipeline")
_LTX_2_IMAGE = _from_image(_LTX_2, "LTX2ImageToVideoPipeline")
_LTX_CONDITION = replace(_LTX, class_name="LTXConditionPipeline", image="optional", splits_across_gpus=False)
HUNYUAN_15_IMAGE = _from_image(_HUNYUAN_15, "HunyuanVideo15ImageToVideoPipeline")
_WITH_WEIGHTS_OF_THEIR_OWN = (
    WAN_IMAGE,
    HUNYUAN_15_IMAGE,
    _from_image(_HUNYUAN, "HunyuanVideoImageToVideoPipeline"),
    _from_image(_COGVIDEOX, "CogVideoXImageToVideoPipeline"),
    _from_image(_COSMOS, "CosmosVideoToWorldPipeline"),
)

FASTWAN_CLASS = "WanDMDPipeline"  # FastVideo's own class, over the parts of a WanPipeline

# By the class that a model's model_index.json names.
KINDS = {
    kind.class_name: kind
    for kind in (
        _WAN, WAN_VACE, _HUNYUAN, _HUNYUAN_15, _COGVIDEOX, _LTX, _LTX_IMAGE, _LTX_CONDITION, _COSMOS, _LTX_2,
        _LTX_2_IMAGE, H3, *_WITH_WEIGHTS_OF_THEIR_OWN,
    )
} | {FASTWAN_CLASS: _WAN}  # fmt: skip


def kind_from_image(kind: PipelineKind, index: Mapping[str, Any]) -> PipelineKind:
    """The pipeline that takes an image with the same weights, if there is one."""
    if index.get("expand_timesteps"):  # Wan 2.2 TI2V
        return WAN_IMAGE
    return {_LTX: _LTX_IMAGE, _LTX_2: _LTX_2_IMAGE}.get(kind, kind)


def kind_from_video(kind: PipelineKind, index: Mapping[str, Any]) -> PipelineKind:
    """The pipeline that redraws a video with the same weights, if there is one. Wan's takes no 2.2 model."""
    class_name = {_WAN: "WanVideoToVideoPipeline", _COGVIDEOX: "CogVideoXVideoToVideoPipeline"}.get(kind)
    if class_name is None or index.get("expand_timesteps") or index.get("boundary_ratio") is not None:
        return kind
    return replace(kind, class_name=class_name, takes_video=True)


_720P = Defaults(height=720, width=1280)
# The authors of Wan and LTX always steer away from a list of faults. This one is in our own words.
_NEGATIVE_PROMPT = (
    "washed-out or garish colours, blown highlights, blur, compression artefacts, captions, watermark, "
    "a frozen picture, a painting, cluttered background, malformed hands or faces, extra limbs, motion in reverse"
)
_WAN_HEADS = {12: "1.3B", 24: "5B", 40: "14B"}


def known_defaults(name: str, index: Mapping[str, Any], transformer: Mapping[str, Any]) -> Defaults:
    """`index` is the model's model_index.json and `transformer` its transformer's config."""
    kind = KINDS[index["_class_name"]]
    if kind.class_name.startswith("Wan"):
        changes = _wan(name.lower(), index, _WAN_HEADS.get(transformer["num_attention_heads"]))
    else:
        changes = _others(name.lower(), kind.class_name, transformer)
    return reduce(Defaults.overridden_by, changes, kind.defaults)


def sampling_defaults(name: str, index: Mapping[str, Any], transformer: Mapping[str, Any]) -> Defaults:
    """What a model's authors sample with, where its diffusers release has something else, or nothing."""
    class_name, size = index["_class_name"], _WAN_HEADS.get(transformer["num_attention_heads"])
    if class_name.startswith("Wan") and size is not None:
        return Defaults(negative_prompt=_NEGATIVE_PROMPT, flow_shift=_wan_shift(name.lower(), index, size))
    return Defaults(negative_prompt=_NEGATIVE_PROMPT if class_name.startswith("LTX") else None)


def _wan_shift(name: str, index: Mapping[str, Any], size: str) -> float | None:
    """Most releases store 3, which the authors advise only for 480p (Wan2.1's README)."""
    if index["_class_name"] == WAN_VACE.class_name:
        return 16.0  # Wan2.1, generate.py
    if size == "14B" and index.get("boundary_ratio") is not None:
        return 5.0 if index["_class_name"] == WAN_IMAGE.class_name else 12.0  # Wan2.2, wan/configs
    return None if size == "1.3B" or "480p" in name else 5.0  # Wan2.1, generate.py; Wan2.2, wan/configs


def authors_dtype(class_name: str, transformer: Mapping[str, Any]) -> str:
    """CogVideoX 2B, the one with no RoPE, was trained in float16 (CogVideo's README)."""
    is_2b = class_name.startswith("CogVideoX") and not transformer["use_rotary_positional_embeddings"]
    return "float16" if is_2b else "bfloat16"


def _wan(name: str, index: Mapping[str, Any], size: str | None) -> Iterator[Defaults]:
    if size == "14B" and "480p" not in name:
        yield _720P
    if size == "5B":
        yield Defaults(height=704, width=1280, num_frames=121, fps=24)
    if size == "14B" and index.get("boundary_ratio") is not None:  # 2.2 A14B: Wan-Video/Wan2.2, wan/configs
        from_image = index["_class_name"] == WAN_IMAGE.class_name
        yield (
            Defaults(steps=40, guidance=3.5)
            if from_image
            else Defaults(steps=40, guidance=4.0, guidance_2=3.0)
        )
    saved_with_sampler = "FastWanScheduler" in index.get("scheduler", ())
    if (
        "fastwan" in name or index["_class_name"] == FASTWAN_CLASS or saved_with_sampler
    ):  # FastVideo, scripts/inference
        yield Defaults(sampler="fastwan", sparsity=releases.FASTWAN_SPARSITIES[size or "1.3B"])
        if size == "1.3B" or (size == "14B" and "480p" in name):
            yield Defaults(height=448, num_frames=61)
    yield Defaults(sparsity=releases.release_sparsity(name))


def _others(name: str, class_name: str, transformer: Mapping[str, Any]) -> Iterator[Defaults]:
    if class_name.startswith("CogVideoX"):
        yield Defaults(text_length=transformer["max_text_seq_length"])
        if transformer["patch_size_t"] is not None:  # 1.5
            yield Defaults(height=768, width=1360, num_frames=81, fps=16)
    if class_name.startswith("HunyuanVideo15") and transformer["target_size"] >= 960:
        yield _720P
    if class_name.startswith("HunyuanVideo15") and transformer["use_meanflow"]:  # step-distilled: its README
        yield Defaults(steps=12, guidance=1.0)
    if ltx2.is_ltx2(class_name) and not ltx2.is_first_release(transformer):
        yield Defaults(steps=30)
    if ltx2.is_ltx2(class_name) and "distilled" in name:
        yield Defaults(sampler=ltx2.SAMPLER)
