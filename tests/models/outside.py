"""A video transformer that neither diffusers nor the package knows: joint text, shared key heads, its own scale."""

import diffusers
import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import nn

from tests.tiny.parts import build, seeded


class Processor:
    def __call__(self, attn, video, text):
        x = torch.cat([text, video], 1)
        q, k, v = (
            y.unflatten(2, (-1, 8)).transpose(1, 2) for y in (attn.to_q(x), *attn.to_kv(x).chunk(2, -1))
        )
        out = F.scaled_dot_product_attention(q, k, v, scale=0.5, enable_gqa=True)
        return out.transpose(1, 2).flatten(2)[:, text.shape[1] :]


class Layer(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads, self.processor = heads, Processor()
        self.to_q, self.to_kv = nn.Linear(8 * heads, 8 * heads), nn.Linear(8 * heads, 16)

    def forward(self, video, text):
        return self.processor(self, video, text)


class MyTransformer(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, heads=2):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleDict({"self_attn": Layer(heads)}) for _ in range(2))

    def forward(self, latents, text):
        video = latents.flatten(2).mT
        for block in self.layers:
            video = video + block.self_attn(video, text)
        return video


def tiny_image_model(name, height, width):
    """FLUX or Qwen-Image with two layers, and its inputs for an image of this size in tokens."""
    config = {
        "num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "in_channels": 16,
        "joint_attention_dim": 16,
    }  # fmt: skip
    with seeded(1):
        inputs = {
            "hidden_states": torch.randn(1, height * width, 16),
            "encoder_hidden_states": torch.randn(1, 7, 16),
            "timestep": torch.tensor([0.5]),
        }
    if name == "Flux":
        config |= {"num_layers": 1, "num_single_layers": 1, "pooled_projection_dim": 4}
        places = torch.cartesian_prod(*(torch.arange(float(size)) for size in (1, height, width)))
        inputs |= {"img_ids": places, "txt_ids": torch.zeros(7, 3), "pooled_projections": torch.ones(1, 4)}
    else:
        config |= {"num_layers": 2, "out_channels": 4}
        inputs |= {
            "img_shapes": [[(1, height, width)]],
            "encoder_hidden_states_mask": torch.arange(7)[None] < 5,
        }
    return build(getattr(diffusers, f"{name}Transformer2DModel"), **config), inputs
