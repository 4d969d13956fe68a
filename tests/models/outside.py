"""A video transformer that neither diffusers nor the package knows: joint text, shared key heads, its own scale."""

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import nn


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
