"""One case for each kind of transformer: how to build it and what to feed it."""

import functools
import warnings

import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from peft import LoraConfig
from torch.utils._pytree import tree_leaves

from tests import tiny
from tests.tiny.parts import TEXT_DIM, seeded
from vsa_backend import VSAAttnProcessor
from vsa_backend.models import gate_parameters
from vsa_backend.models.weights.indexer import INDEXERS

add_indexers, indexer_parameters = INDEXERS.add, INDEXERS.parameters

GRID = (5, 6, 9)  # 12 tiles, all but two of them partial
TEXT_TOKENS = 7
VALID_TEXT = (3, 7)


def text(batch, tokens=TEXT_TOKENS):
    return torch.randn(batch, tokens, TEXT_DIM)


def text_mask(batch):
    return (torch.arange(TEXT_TOKENS) < torch.tensor(VALID_TEXT[:batch])[:, None]).long()


def latents(batch, channels, grid, patch=(1, 2, 2)):
    return torch.randn(batch, channels, *(size * step for size, step in zip(grid, patch, strict=True)))


def plain_inputs(config, grid, batch):
    return {"hidden_states": latents(batch, config.in_channels, grid), "encoder_hidden_states": text(batch)}


def wan_i2v_inputs(config, grid, batch):
    image = torch.randn(batch, 5, config.image_dim)
    own = {"encoder_hidden_states": text(batch, 512), "encoder_hidden_states_image": image}
    return plain_inputs(config, grid, batch) | own


def wan_ti2v_inputs(config, grid, batch):
    timestep = torch.full((batch, *grid), 500.0)
    timestep[:, 0] = 0
    return plain_inputs(config, grid, batch) | {"timestep": timestep.flatten(1)}


def wan_vace_inputs(config, grid, batch):
    control = latents(batch, config.vace_in_channels, grid)
    return plain_inputs(config, grid, batch) | {"control_hidden_states": control}


def hunyuan_inputs(config, grid, batch):
    return plain_inputs(config, grid, batch) | {
        "encoder_attention_mask": text_mask(batch),
        "pooled_projections": torch.randn(batch, TEXT_DIM),
        "guidance": torch.full((batch,), 6000.0),
    }


def hunyuan15_inputs(config, grid, batch):
    return {
        "hidden_states": latents(batch, config.in_channels, grid, (1, 1, 1)),
        "encoder_hidden_states": text(batch),
        "encoder_attention_mask": text_mask(batch),
        "encoder_hidden_states_2": text(batch),
        "encoder_attention_mask_2": text_mask(batch),
        "image_embeds": torch.zeros(batch, 2, config.image_embed_dim),
    }


def cogvideox_inputs(config, grid, batch):
    video = latents(batch, config.in_channels, grid, (config.patch_size_t or 1, 2, 2)).transpose(1, 2)
    inputs = {"hidden_states": video, "encoder_hidden_states": text(batch)}
    if config.use_rotary_positional_embeddings:
        crop = ((1, 0), (31, 45))
        inputs["image_rotary_emb"] = get_3d_rotary_pos_embed(
            config.attention_head_dim, crop, grid[1:], grid[0]
        )
    return inputs


def ltx_inputs(config, grid, batch):
    return {
        "hidden_states": latents(batch, config.in_channels, grid, (1, 1, 1)).flatten(2).mT,
        "encoder_hidden_states": text(batch),
        "encoder_attention_mask": text_mask(batch),
        "rope_interpolation_scale": (8 / 25, 32, 32),
        **dict(zip(("num_frames", "height", "width"), grid, strict=True)),
    }


_cogvideox_2b = functools.partial(
    tiny.tiny_cogvideox_transformer, use_rotary_positional_embeddings=False, max_text_seq_length=TEXT_TOKENS
)
CASES = {
    "wan": (tiny.tiny_wan_transformer, plain_inputs),
    "wan-i2v": (tiny.tiny_wan_i2v_transformer, wan_i2v_inputs),
    "wan-ti2v": (tiny.tiny_wan_transformer, wan_ti2v_inputs),
    "wan-vace": (tiny.tiny_wan_vace_transformer, wan_vace_inputs),
    "hunyuan": (tiny.tiny_hunyuan_transformer, hunyuan_inputs),
    "hunyuan-1.5": (tiny.tiny_hunyuan15_transformer, hunyuan15_inputs),
    "cogvideox-2b": (_cogvideox_2b, cogvideox_inputs),
    "cogvideox-5b": (tiny.tiny_cogvideox_transformer, cogvideox_inputs),
    "cogvideox-1.5": (functools.partial(tiny.tiny_cogvideox_transformer, patch_size_t=2), cogvideox_inputs),
    "ltx": (tiny.tiny_ltx_transformer, ltx_inputs),
    "cosmos": (tiny.tiny_cosmos_transformer, plain_inputs),
}
FAMILIES = ["wan", "hunyuan", "hunyuan-1.5", "cogvideox-5b", "ltx", "cosmos"]


def make(case="wan", *, grid=GRID, batch=1, device="cpu", dtype=torch.float32, **config):
    """(model, inputs), the same on every call."""
    model = CASES[case][0](**config)
    with seeded(1), torch.no_grad():
        for name, parameter in model.named_parameters():
            # Norms start as ones, which would hide a mix-up of q's and k's. Cosmos's positions start as
            # zeros, whose gradients would drown all the others.
            if ".norm_" in name or ".pos_emb_" in name:
                parameter.uniform_(0.5, 2)
    inputs = inputs_for(case, model, grid, batch)
    return torch.nn.Module.to(model, device, dtype), moved(inputs, device, dtype)


def batch_for(case, mode):
    """Two samples where that can matter: with gates, which are cut by sample, or with texts of unequal length."""
    return 2 if mode == "vsa" or case in ("hunyuan", "hunyuan-1.5", "framepack", "motif", "mochi") else 1


def inputs_for(case, model, grid=GRID, batch=1):
    with seeded(2):
        return {"timestep": torch.full((batch,), 500.0)} | CASES[case][1](model.config, grid, batch)


def moved(inputs, device, dtype):
    def move(value):
        if isinstance(value, tuple) and torch.is_tensor(value[0]):
            return tuple(table.to(device) for table in value)
        if not torch.is_tensor(value):
            return value
        return value.to(device, dtype if value.is_floating_point() else None)

    return {name: move(value) for name, value in inputs.items()}


@torch.no_grad()
def run(model, inputs):
    return model(**inputs, return_dict=False)[0]


def loss(model, inputs):
    return model(**inputs, return_dict=False)[0].float().sin().sum()


def outputs(model, inputs):
    """The video, and any audio, as one vector."""
    return torch.cat([x.flatten() for x in tree_leaves(model(**inputs, return_dict=False)) if x is not None])


def output_after_backward(model, inputs):
    """The video and any audio as one vector, from the forward that leaves the gradients of `loss`."""
    out = outputs(model, inputs)
    out.float().sin().sum().backward()
    return out.detach()


def gradients(model):
    """Takes them off the model."""
    found = {
        name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None
    }
    model.zero_grad()
    return found


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def generate(pipe, steps=5, **options):
    """Latents on the grid 5x5x6."""
    size = {"height": 80, "width": 96, "num_frames": 17, "max_sequence_length": 8, "output_type": "latent"}
    options = {name: value for name, value in (size | options).items() if value is not None}
    generator = torch.Generator().manual_seed(0)
    return pipe(prompt="a cat", num_inference_steps=steps, generator=generator, **options).frames


@torch.no_grad()
def train_gates(model, seed=3):
    with seeded(seed):
        for gate in gate_parameters(model).values():
            gate.copy_(torch.randn(gate.shape) * 0.3)


@torch.no_grad()
def train_indexers(model):
    add_indexers(model)
    with seeded(5):
        for weight in indexer_parameters(model).values():
            weight.copy_(torch.randn(weight.shape))


@torch.no_grad()
def add_trained_lora(model, name="default", **config):
    config = {"r": 4, "lora_alpha": 8, "target_modules": ["to_q", "to_v", "to_out.0"]} | config
    with seeded(4):
        model.add_adapter(LoraConfig(init_lora_weights=False, **config), name)


def set_bare_processor(model, **settings):
    warnings.filterwarnings("ignore", "VSAAttnProcessor on its own")
    model.set_attn_processor(VSAAttnProcessor(**settings))
