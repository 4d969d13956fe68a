"""HunyuanVideo and HunyuanVideo 1.5. A token is 16x16 pixels and 4 frames."""

import diffusers
import transformers
from diffusers import (
    AutoencoderKLHunyuanVideo,
    AutoencoderKLHunyuanVideo15,
    ClassifierFreeGuidance,
    FlowMatchEulerDiscreteScheduler,
    HunyuanVideo15Pipeline,
    HunyuanVideo15Transformer3DModel,
    HunyuanVideoPipeline,
    HunyuanVideoTransformer3DModel,
)
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    ByT5Tokenizer,
    CLIPTextConfig,
    CLIPTextModel,
    LlamaConfig,
    LlamaModel,
    Qwen2_5_VLTextConfig,
    Qwen2_5_VLTextModel,
    T5EncoderModel,
)

from tests.tiny.parts import CHANNELS, SIZE, TEXT_DIM, build, letter_tokenizer, quiet, t5_encoder

CONFIG = SIZE | {"num_refiner_layers": 1, "mlp_ratio": 1.0, "text_embed_dim": TEXT_DIM}
TEXT_ENCODER = {
    "vocab_size": 32,
    "hidden_size": TEXT_DIM,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def _build_transformer(model_class, config):
    eighth = config["attention_head_dim"] // 8
    return build(model_class, **{"rope_axes_dim": (2 * eighth, 3 * eighth, 3 * eighth)} | config)


def tiny_hunyuan_transformer(**config):
    own = {"num_layers": 1, "num_single_layers": 1, "pooled_projection_dim": TEXT_DIM}
    return _build_transformer(HunyuanVideoTransformer3DModel, CONFIG | own | config)


def tiny_hunyuan15_transformer(**config):
    own = {
        "in_channels": 2 * CHANNELS + 1,
        "text_embed_2_dim": TEXT_DIM,
        "image_embed_dim": 8,
        "task_type": "t2v",
    }
    return _build_transformer(HunyuanVideo15Transformer3DModel, CONFIG | own | config)


def tiny_hunyuan_pipeline(**config):
    vae = build(
        AutoencoderKLHunyuanVideo,
        latent_channels=CHANNELS,
        block_out_channels=(2, 2, 2, 2),
        layers_per_block=1,
        norm_num_groups=1,
    )
    pipe = HunyuanVideoPipeline(
        transformer=tiny_hunyuan_transformer(**config),
        vae=vae,
        scheduler=FlowMatchEulerDiscreteScheduler(shift=7.0),
        text_encoder=build(LlamaModel, LlamaConfig(**TEXT_ENCODER)),
        tokenizer=letter_tokenizer(),
        text_encoder_2=build(CLIPTextModel, CLIPTextConfig(**TEXT_ENCODER)),
        tokenizer_2=letter_tokenizer(),
    )
    return quiet(pipe)


def tiny_hunyuan15_pipeline(**config):
    vae = build(
        AutoencoderKLHunyuanVideo15, latent_channels=CHANNELS, block_out_channels=(8,) * 5, layers_per_block=0
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    qwen = Qwen2_5_VLTextConfig(**TEXT_ENCODER, num_key_value_heads=1, rope_scaling=rope)
    tokenizer = letter_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    pipe = HunyuanVideo15Pipeline(
        transformer=tiny_hunyuan15_transformer(**config),
        vae=vae,
        scheduler=FlowMatchEulerDiscreteScheduler(shift=7.0),
        text_encoder=build(Qwen2_5_VLTextModel, qwen),
        tokenizer=tokenizer,
        text_encoder_2=t5_encoder(T5EncoderModel),
        tokenizer_2=ByT5Tokenizer(),
        guider=ClassifierFreeGuidance(guidance_scale=6.0),
    )
    return quiet(pipe)


VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}


def tiny_hunyuan_i2v_pipeline():
    """The pipeline expects 576 image tokens, and cuts the prompt out of its template by counting tokens."""
    words = ["<pad>", "<unk>", "<image>", "<|end_header_id|>", "a", "cat"]
    written = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    written.pre_tokenizer = pre_tokenizers.Whitespace()
    written.add_special_tokens(words[:4])
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION, image_size=24, patch_size=1),
        text_config=LlamaConfig(**TEXT_ENCODER),
        image_token_index=2,
        pad_token_id=0,
    )
    parts = tiny_hunyuan_pipeline(image_condition_type="token_replace").components | {
        "text_encoder": build(transformers.LlavaForConditionalGeneration, config),
        "tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=written, pad_token="<pad>"),
        "image_processor": transformers.CLIPImageProcessor(size=24, crop_size=24),
    }
    return quiet(diffusers.HunyuanVideoImageToVideoPipeline(**parts))


def tiny_hunyuan15_i2v_pipeline():
    config = transformers.SiglipVisionConfig(**VISION, image_size=8, patch_size=4)
    parts = tiny_hunyuan15_pipeline(task_type="i2v", target_size=96).components | {
        "image_encoder": build(transformers.SiglipVisionModel, config),
        "feature_extractor": transformers.SiglipImageProcessor(size={"height": 8, "width": 8}),
    }
    return quiet(diffusers.HunyuanVideo15ImageToVideoPipeline(**parts))
