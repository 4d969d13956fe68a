"""Training the demo model's text encoder and transformer, with dense attention.

The forward passes give the modules' own results, in a form that a CUDA graph can hold. At this width a step is bound
by memory traffic, and most of diffusers' traffic is casts to float32, so here the video tokens keep one dtype.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers import WanPipeline, WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttention
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast, UMT5EncoderModel

from demo.clips import TRAVEL, Painter
from demo.latents import FRAME_STEP, LatentCode
from demo.model import TEXT_LENGTH
from demo.training import Budget, Losses, MuonWithAdam, train
from vsa_pipelines.demo.prompts import COLOURS, DIRECTIONS, PROMPTS, SHAPES

_CLIPS_A_TOKEN = 0.5  # in the pool, for each prompt: a larger video has more places to tell apart
_CANDIDATE_SHARE = 4  # one in this many of them is a candidate
_PROMPT_DROPOUT = 0.08
_WORD_DROPOUT = 0.04
_LOGIT_MEAN, _LOGIT_SPREAD = 0.8, 1.5  # of the noise level: the layout is decided above 0.8
_LONGEST_PADDING = 512  # WanPipeline's default


class Batch(NamedTuple):
    noisy: Tensor  # [batch, channels, frames, height, width]
    sigmas: Tensor  # [batch]
    tokens: Tensor  # [batch, text]: colour, shape, direction, end, padding. A dropped word is padding.
    text_bias: Tensor  # [batch, text]
    velocity: Tensor  # shaped like `noisy`
    path_coordinates: Tensor  # [batch, video tokens, 3]: x and y in a frame that moves with the shape, time
    shape_coordinates: Tensor  # likewise: x and y from the shape's centre, whether it is round


class Batches:
    """Draws from a pool of latents on the device, with no help from the host.

    A target is the mean over many clips that fit the prompt, each weighted by how well it explains the
    noisy latent. That has the usual target's expectation and little of its variance (arXiv 2302.00670).
    """

    def __init__(self, painter: Painter, tokenizer: PreTrainedTokenizerFast, size: int) -> None:
        self.size, self.device = size, painter.device
        code = LatentCode().to(self.device)
        label = painter.random_labels(1)
        self.shape = code(painter(label, painter.random_midpoints(label), FRAME_STEP)).shape[1:]
        self.clips = int(_CLIPS_A_TOKEN * self.shape[1:].numel())
        labels = torch.arange(len(PROMPTS), device=self.device).repeat_interleave(self.clips)
        midpoints = painter.random_midpoints(labels)
        chunks = zip(labels.split(256), midpoints.split(256), strict=True)
        self.pool = torch.cat([code(painter(*chunk, FRAME_STEP)).flatten(1) for chunk in chunks])
        self.energies = torch.linalg.vector_norm(self.pool, dim=1).square()
        self.facts = torch.cat([midpoints, painter.headings[labels], painter.is_circle[labels, None]], dim=1)
        captions = [prompt.caption for prompt in PROMPTS]
        encoded = tokenizer(captions, padding="max_length", max_length=TEXT_LENGTH)
        self.tokens = torch.tensor(encoded.input_ids, device=self.device)
        self.choices = torch.tensor([len(COLOURS), len(SHAPES), len(DIRECTIONS)], device=self.device)
        self.strides = len(PROMPTS) // self.choices.cumprod(0)  # of each attribute in PROMPTS
        axes = [torch.linspace(-0.5, 0.5, self.shape[1])]
        axes += [(torch.arange(side) + 0.5) / side for side in self.shape[2:]]
        self.places = torch.cartesian_prod(*axes).flip(1).to(self.device)  # [video tokens, (x, y, time)]

    def draw(self) -> Batch:
        dropped = (self._random(1) < _PROMPT_DROPOUT) | (self._random(3) < _WORD_DROPOUT)
        attributes = (self._random(self.clips // _CANDIDATE_SHARE, 3) * self.choices).long()
        attributes = torch.where(dropped[:, None], attributes, attributes[:, :1])
        labels = (attributes * self.strides).sum(-1)  # [batch, candidates]; the first is the true clip
        rows = labels * self.clips + torch.randint_like(labels, self.clips)
        candidates = self.pool.index_select(0, rows.flatten()).unflatten(0, rows.shape)

        sigmas = self._sigmas()[:, None]
        noisy = torch.lerp(candidates[:, 0], torch.randn_like(candidates[:, 0]), sigmas)
        agreement = (candidates @ noisy[..., None])[..., 0] - (1 - sigmas) * self.energies[rows] / 2
        posterior = (agreement * (1 - sigmas) / sigmas**2).softmax(-1)[:, None]
        velocity = (noisy - (posterior @ candidates)[:, 0]) / sigmas
        return Batch(
            noisy.unflatten(1, self.shape),
            sigmas[:, 0],
            *self._text(labels[:, 0], dropped),
            velocity.unflatten(1, self.shape),
            *self._coordinates(posterior @ self.facts[rows]),
        )

    def _random(self, *shape: int) -> Tensor:
        return torch.rand(self.size, *shape, device=self.device)

    def _sigmas(self) -> Tensor:
        """Logit-normal, with one from each of `size` equally likely ranges."""
        quantiles = (torch.arange(self.size, device=self.device) + self._random()) / self.size
        normal = 2**0.5 * torch.erfinv(0.9998 * (2 * quantiles - 1))
        return torch.sigmoid(_LOGIT_MEAN + _LOGIT_SPREAD * normal)

    def _text(self, labels: Tensor, dropped: Tensor) -> tuple[Tensor, Tensor]:
        """Wan attends to padding, so the last token now and then stands for more of it."""
        tokens = self.tokens[labels]
        tokens[:, :3].masked_fill_(dropped, 0)
        bias = torch.zeros_like(tokens, dtype=torch.float32)
        bias[:, -1] = (1 + _LONGEST_PADDING * self._random() ** 16).log()
        return tokens, bias

    def _coordinates(self, facts: Tensor) -> tuple[Tensor, Tensor]:
        midpoints, headings, roundness = facts.split([2, 2, 1], dim=-1)
        times = self.places[:, 2:].expand(self.size, -1, -1)
        moving = self.places[:, :2] - headings * TRAVEL * times
        return (
            2 * torch.cat([moving - 0.5, times], dim=-1),
            2 * torch.cat([moving - midpoints, (roundness - 0.5).expand_as(times) / 2], dim=-1),
        )


_EPS = 1e-6


def embed_tokens(encoder: UMT5EncoderModel, tokens: Tensor) -> Tensor:
    """Prompt embeddings from an encoder whose self-attention is silent. Padding, token 0, gives zeros."""
    stack = encoder.encoder
    table = stack.final_layer_norm(stack.block[0].layer[-1](stack.embed_tokens.weight))
    ids = torch.arange(len(table), device=tokens.device)
    return ((tokens[..., None] == ids) & (ids > 0)).to(table.dtype) @ table


def predict(
    transformer: WanTransformer3DModel,
    latents: Tensor,
    timesteps: Tensor,
    text: Tensor,
    text_bias: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, list[Tensor]]:
    """The velocity, and the tokens after each block.

    `text_bias` [batch, text tokens] adds to the logits: log n stands for n copies of a token.
    """
    time, modulation, text, _ = transformer.condition_embedder(timesteps, text)
    cos, sin = (table.to(dtype) for table in transformer.rope(latents))
    signed_sin = torch.stack([-sin[..., ::2], sin[..., 1::2]], -1).flatten(-2)
    text, text_bias = text.to(dtype), text_bias[:, None, None].to(dtype)
    hidden = _linear(transformer.patch_embedding, latents.flatten(2).mT).to(dtype)
    states = []
    for block in transformer.blocks:
        terms = (block.scale_shift_table + modulation.unflatten(1, (6, -1))).to(dtype).split(1, dim=1)
        attended = _self_attention(block.attn1, _modulate(hidden, *terms[:2]), cos, signed_sin)
        hidden = hidden.addcmul(attended, terms[2])
        normed = _modulate(hidden, block.norm2.bias.to(dtype), (block.norm2.weight - 1).to(dtype))
        hidden = hidden + _cross_attention(block.attn2, normed, text, text_bias)
        wide = F.gelu(_linear(block.ffn.net[0].proj, _modulate(hidden, *terms[3:5])), approximate="tanh")
        hidden = hidden.addcmul(_linear(block.ffn.net[2], wide), terms[5])
        states.append(hidden)
    shift, scale = (transformer.scale_shift_table + time[:, None]).split(1, dim=1)
    velocity = _linear(transformer.proj_out, _modulate(hidden.float(), shift, scale))
    return velocity.mT.reshape(latents.shape), states


def _linear(layer: nn.Linear | nn.Conv3d, tokens: Tensor) -> Tensor:
    assert layer.bias is not None
    return F.linear(tokens, layer.weight.flatten(1).to(tokens.dtype), layer.bias.to(tokens.dtype))


def _modulate(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(tokens, tokens.shape[-1:], eps=_EPS), 1 + scale)


def _heads(attention: WanAttention, tokens: Tensor, context: Tensor) -> list[Tensor]:
    """q from the tokens, k and v from the context, as [batch, tokens, heads, head_dim]."""
    q, k = (
        F.rms_norm(_linear(layer, source), norm.weight.shape, norm.weight.to(source.dtype), _EPS)
        for layer, norm, source in [
            (attention.to_q, attention.norm_q, tokens),
            (attention.to_k, attention.norm_k, context),
        ]
    )
    return [each.unflatten(2, (attention.heads, -1)) for each in (q, k, _linear(attention.to_v, context))]


def _self_attention(attention: WanAttention, tokens: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    q, k, v = _heads(attention, tokens, tokens)
    q, k = ((x * cos).addcmul(x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2), signed_sin) for x in (q, k))
    mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return _linear(attention.to_out[0], mixed.transpose(1, 2).flatten(2))


def _cross_attention(attention: WanAttention, tokens: Tensor, text: Tensor, bias: Tensor) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in _heads(attention, tokens, text))
    mixed = (q @ (k.mT * k.shape[-1] ** -0.5) + bias).softmax(-1) @ v
    return _linear(attention.to_out[0], mixed.transpose(1, 2).flatten(2))


_PROBE_WEIGHT = 0.05


def train_transformer(pipe: WanPipeline, painter: Painter, budget: Budget) -> dict[str, float]:
    """Flow matching, helped by two linear probes that are then thrown away.

    Rotary embeddings give only relative positions, and flow matching alone is slow to find more. So an
    early block is asked where each token lies along the motion, and a later one where the shape is.
    """
    transformer, text_encoder = pipe.transformer, pipe.text_encoder
    batches = Batches(painter, pipe.tokenizer, budget.batch_size)
    path_probe, shape_probe = (_probe(transformer.proj_out.in_features, painter.device) for _ in range(2))
    third = len(transformer.blocks) // 3

    def losses() -> Losses:
        batch = batches.draw()
        text = embed_tokens(text_encoder, batch.tokens)
        velocity, states = predict(
            transformer, batch.noisy, 1000 * batch.sigmas, text, batch.text_bias, torch.bfloat16
        )
        errors = (velocity - batch.velocity).square().flatten(1).mean(1)
        path, shape = path_probe(states[third - 1].float()), shape_probe(states[-third - 1].float())
        return {
            "flow": (batch.sigmas * errors).mean(),  # at low noise an error barely moves the sample
            "path": _PROBE_WEIGHT * F.mse_loss(path, batch.path_coordinates),
            "shape": _PROBE_WEIGHT * F.mse_loss(shape, batch.shape_coordinates),
        }

    trained = nn.ModuleList([transformer, text_encoder, path_probe, shape_probe])
    parameters = [parameter for parameter in trained.parameters() if parameter.requires_grad]
    hidden = [weight for weight in transformer.blocks.parameters() if weight.ndim == 2]
    return train(losses, MuonWithAdam(parameters, hidden), budget)


def _probe(width: int, device: torch.device) -> nn.Linear:
    """Zero at first, so that it does not disturb a model that is being trained further."""
    probe = nn.Linear(width, 3, device=device)
    for parameter in probe.parameters():
        nn.init.zeros_(parameter)
    return probe
