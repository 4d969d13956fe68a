"""The demo model before training, and as a WanPipeline folder."""

import copy
from collections.abc import Collection
from pathlib import Path

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttention, WanRotaryPosEmbed, WanTransformerBlock
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import nn
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from demo.clips import FPS, Painter
from demo.latents import CHANNELS
from demo.vae import build_vae
from vsa_backend._internal import DEFAULT_SPARSITY
from vsa_pipelines.demo.prompts import COLOURS, DIRECTIONS, SHAPES
from vsa_pipelines.files import atomic_path
from vsa_pipelines.presets import write_defaults
from vsa_pipelines.request import Request

TEXT_LENGTH = 8

_PAD, _END, _UNKNOWN = "<pad>", "</s>", "<unk>"
_OTHER_WORDS = {
    "red": "crimson|scarlet|ruby",
    "green": "lime|emerald",
    "blue": "navy|azure",
    "yellow": "gold|golden",
    "circle": "(circle|ball|disc|disk|dot|sphere)s?|round|circular",
    "square": "(square|block|cube|rectangle)s?|box|boxes",
    "left": "leftwards?|west|westwards?",
    "right": "rightwards?|east|eastwards?",
    "up": "upwards?|top|north|northwards?|rises?|rising|ascends?|ascending",
    "down": "downwards?|bottom|south|southwards?|(fall|sink|descend)(s|ing)?|drops?|dropping",
}


def build_tokenizer() -> PreTrainedTokenizerFast:
    """Keeps the known words of a prompt, in any case or by another name, and drops the rest."""
    words = COLOURS + SHAPES + DIRECTIONS
    vocabulary = {word: index for index, word in enumerate((_PAD, _END, _UNKNOWN, *words))}
    origin = "left|right|top|bottom"
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=_UNKNOWN))
    tokenizer.normalizer = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex("[^a-z]+"), " "),
            # "from left to right" names one direction.
            normalizers.Replace(Regex(rf"\b({origin}) (?=to (the )?({origin})\b)"), ""),
            *(normalizers.Replace(Regex(rf"\b({other})\b"), word) for word, other in _OTHER_WORDS.items()),
            normalizers.Replace(Regex(rf"\b(?!({'|'.join(words)})\b)[a-z]+"), ""),
        ]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {_END}", special_tokens=[(_END, vocabulary[_END])]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=_PAD, eos_token=_END, unk_token=_UNKNOWN
    )


LAYERS = 6
_TEXT_DIM = 64
_TIME_FREQUENCIES = 32


@torch.no_grad()
def build_text_encoder(vocabulary_size: int) -> UMT5EncoderModel:
    config = UMT5Config(
        vocab_size=vocabulary_size,
        d_model=_TEXT_DIM,
        d_kv=16,
        d_ff=_TEXT_DIM,
        num_layers=1,
        num_heads=1,
        dropout_rate=0.0,
    )
    encoder = UMT5EncoderModel(config)
    # Silent self-attention: the order of a prompt's words cannot matter.
    attention = encoder.encoder.block[0].layer[0].requires_grad_(False)
    attention.SelfAttention.o.weight.zero_()
    return encoder


@torch.no_grad()
def build_transformer(layers: int = LAYERS, heads: int = 2, ffn: int = 512) -> WanTransformer3DModel:
    transformer = WanTransformer3DModel(
        patch_size=(1, 1, 1),
        num_attention_heads=heads,
        attention_head_dim=64,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_dim=_TEXT_DIM,
        freq_dim=2 * _TIME_FREQUENCIES,
        ffn_dim=ffn,
        num_layers=layers,
    )
    for module in transformer.modules():
        if isinstance(module, nn.Linear):
            module.weight.normal_(std=module.in_features**-0.5)
            module.bias.zero_()
    # The bias outweighs the input, so the layer norms keep the size of the noise that is to be predicted.
    transformer.patch_embedding.weight.normal_(std=0.25)
    transformer.patch_embedding.bias.normal_()
    transformer.proj_out.weight.zero_()
    embedder = transformer.condition_embedder
    embedder.time_proj.weight.zero_()
    # The faster waves turn many times between timesteps 0 and 1000, and would look like noise.
    embedder.time_embedder.linear_1.weight.unflatten(1, (2, -1))[..., : _TIME_FREQUENCIES // 2] = 0
    for block in transformer.blocks:
        _open_branches(block)
        _look_nearby(block.attn1, transformer.rope)
    transformer.blocks[0].attn2.to_out[0].weight *= 15  # the prompt is heard from the first step
    return transformer


def _open_branches(block: WanTransformerBlock) -> None:
    """Open gates on quiet branches: a gate near zero would starve its whole branch of gradient."""
    block.scale_shift_table.zero_()[:, [2, 5]] = 1
    for layer in (block.attn1.to_out[0], block.attn2.to_out[0], block.ffn.net[2]):
        layer.weight *= 0.1


def _look_nearby(attention: WanAttention, rope: WanRotaryPosEmbed) -> None:
    """Start with one head that attends to a token's neighbours and one that sees a whole shape.

    Equal biases of q and k in a rotary pair add cos(frequency * distance) to the logits.
    """
    bias = torch.zeros(attention.heads, rope.attention_head_dim)
    for axis in bias.split([rope.t_dim, rope.h_dim, rope.w_dim], dim=1):
        pairs = axis[:, ::2]  # fastest first
        pairs[0, :3] = torch.tensor([1.5, 2.0, 2.0])
        pairs[1:, 1:3] = torch.tensor([1.2, 2.0])
    for layer in (attention.to_q, attention.to_k):
        layer.weight *= 0.4
        layer.bias.copy_(bias.flatten())


_SHIFT = 4.0
_STEPS = 24
_GUIDANCE = 1.0


def build_pipeline() -> WanPipeline:
    tokenizer = build_tokenizer()
    return WanPipeline(
        tokenizer=tokenizer,
        text_encoder=build_text_encoder(len(tokenizer)),
        vae=build_vae(),
        scheduler=FlowMatchEulerDiscreteScheduler(shift=_SHIFT),
        transformer=build_transformer(),
    )


def load_weights(pipe: WanPipeline, folder: Path) -> set[str]:
    """Fill in the networks that `folder` holds, and name them."""
    found = {name for name in ("vae", "text_encoder", "transformer") if (folder / name).is_dir()}
    for name in found:
        network = getattr(pipe, name)
        saved = type(network).from_pretrained(folder / name, use_safetensors=True)
        network.load_state_dict(saved.state_dict())
    return found


def save_weights(pipe: WanPipeline, trained: Collection[str], painter: Painter, folder: Path) -> None:
    """Write the whole pipeline once its transformer is trained, and before that only the VAE.

    The two large networks are stored in float16, which diffusers widens as it loads them.
    """
    vae, transformer = (copy.deepcopy(network).half() for network in (pipe.vae, pipe.transformer))
    with atomic_path(folder) as partial:
        if "transformer" not in trained:
            vae.save_pretrained(partial / "vae")
            return
        WanPipeline(**{**pipe.components, "vae": vae, "transformer": transformer}).save_pretrained(partial)
        defaults = Request.of(
            height=painter.size,
            width=painter.size,
            num_frames=painter.num_frames,
            fps=FPS,
            steps=_STEPS,
            guidance=_GUIDANCE,
            text_length=TEXT_LENGTH,
            negative_prompt="",
            sparsity=DEFAULT_SPARSITY,
        )
        write_defaults(partial, defaults)
