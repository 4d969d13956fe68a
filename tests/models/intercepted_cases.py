"""One case for each family whose stock layers run: how to build it, what to feed it, and how its tokens lie."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import diffusers
import torch

from tests import tiny
from tests.models import cases
from tests.models.cases import GRID, latents, outputs, plain_inputs, text, text_mask
from tests.tiny.parts import CHANNELS, SIZE, TEXT_DIM, build, seeded

AUDIO_TOKENS = 11


@dataclass(frozen=True)
class Case:
    build: Callable
    inputs: Callable
    text_first: bool = False
    history: int = 0  # tokens in front of the grid's, which leave the video with no grid
    segments: tuple[int, ...] | None = None
    cached: int = 0  # keys in front of the queries' own

    @property
    def has_grid(self):
        return not (self.history or self.cached)


def builder(class_name, **fixed):
    return lambda **config: build(getattr(diffusers, class_name), **fixed | config)


def h3_inputs(config, grid, batch, keyframes=("first",)):
    from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

    names = ("position_ids", "token_tags", "video_indices", "audio_indices", "text_indices")
    tensors = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        torch.ones(70), grid[0], 2 * grid[1], 2 * grid[2], 5, (1, 2, 2), 2, 2, 0, keyframes
    )
    layout = dict(zip(names, tensors, strict=False))
    return layout | {
        "hidden_states": torch.randn(batch, len(layout["video_indices"]), 4 * CHANNELS),
        "audio_hidden_states": torch.randn(batch, 10, CHANNELS),
        "encoder_hidden_states": text(batch, 70),
        "timestep": torch.tensor([0.5]),
        "timestep_indices": torch.zeros_like(layout["token_tags"]),
    }


def ltx2_inputs(config, grid, batch):
    inputs = cases.ltx_inputs(config, grid, batch)
    del inputs["rope_interpolation_scale"]
    return inputs | {
        "audio_hidden_states": torch.randn(batch, AUDIO_TOKENS, CHANNELS),
        "audio_encoder_hidden_states": text(batch),
        "audio_num_frames": AUDIO_TOKENS,
    }


def ltx2_per_token_inputs(config, grid, batch):
    """As in image-to-video: the first frame is clean."""
    timestep = torch.full((batch, *grid), 500.0)
    timestep[:, 0] = 0
    scalars = dict.fromkeys(("audio_timestep", "sigma"), torch.full((batch,), 500.0))
    return ltx2_inputs(config, grid, batch) | scalars | {"timestep": timestep.flatten(1)}


def kandinsky_inputs(config, grid, batch):
    return {
        "hidden_states": latents(batch, CHANNELS, grid).movedim(1, -1),
        "encoder_hidden_states": text(batch),
        "pooled_projections": torch.randn(batch, TEXT_DIM),
        "visual_rope_pos": [torch.arange(size) for size in grid],
    }


def kandinsky5_inputs(*size):
    return kandinsky_inputs(*size) | {"text_rope_pos": torch.arange(cases.TEXT_TOKENS)}


def kandinsky6_inputs(config, grid, batch):
    return kandinsky_inputs(config, grid, batch) | {
        "audio_hidden_states": torch.randn(batch, AUDIO_TOKENS, CHANNELS)
    }


def animate_inputs(config, grid, batch):
    return plain_inputs(config, grid, batch) | {
        "pose_hidden_states": latents(batch, CHANNELS, (grid[0] - 1, *grid[1:])),
        "face_pixel_values": torch.randn(batch, 3, 4 * grid[0] - 7, 8, 8),
    }


def anyflow_inputs(config, grid, batch):
    times = dict.fromkeys(("timestep", "r_timestep"), torch.full((batch, grid[0]), 500.0))
    return times | {
        "hidden_states": latents(batch, CHANNELS, grid).transpose(1, 2),
        "encoder_hidden_states": text(batch),
    }


def helios_inputs(config, grid, batch):
    return plain_inputs(config, grid, batch) | {
        "indices_hidden_states": torch.arange(1, grid[0] + 1).expand(batch, -1),
        "indices_latents_history_short": torch.zeros(batch, 1),
        "latents_history_short": latents(batch, CHANNELS, (1, *grid[1:])),
    }


def framepack_inputs(config, grid, batch):
    return cases.hunyuan_inputs(config, grid, batch) | {
        "image_embeds": torch.randn(batch, 3, TEXT_DIM),
        "indices_latents": torch.arange(1, grid[0] + 1),
        "indices_latents_clean": torch.zeros(1),
        "latents_clean": latents(batch, CHANNELS, (1, *grid[1:])),
        **{f"indices_latents_history_{step}x": torch.arange(step) for step in (2, 4)},
        **{f"latents_history_{step}x": latents(batch, CHANNELS, (step, *grid[1:])) for step in (2, 4)},
    }


def masked_inputs(config, grid, batch):
    return plain_inputs(config, grid, batch) | {"encoder_attention_mask": text_mask(batch)}


def consisid_inputs(config, grid, batch):
    return cases.cogvideox_inputs(SimpleNamespace(**config, patch_size_t=None), grid, batch)


def allegro_inputs(config, grid, batch):
    from diffusers.models.embeddings import get_3d_rotary_pos_embed_allegro

    tables = get_3d_rotary_pos_embed_allegro(config.attention_head_dim, ((0, 0), grid[1:]), grid[1:], grid[0])
    positions = torch.cartesian_prod(*map(torch.arange, grid)).T[:, None]
    return masked_inputs(config, grid, batch) | {"image_rotary_emb": (tables[:3], positions)}


def cosmos3_inputs(config, grid, batch, videos=1):
    """One packed sample, whatever the batch: [text | videos | sound]."""
    sizes = cases.TEXT_TOKENS, videos * math.prod(grid), AUDIO_TOKENS
    words, video, sound = torch.arange(sum(sizes)).split(sizes)
    inputs = {
        "timestep": None, "input_ids": words, "text_indexes": words, "und_len": len(words),
        "position_ids": torch.arange(sum(sizes)).expand(3, -1), "sequence_length": sum(sizes),
    }  # fmt: skip
    for name, places, tokens, shape in (
        ("vision", video, latents(videos, CHANNELS, grid).split(1), grid),
        ("sound", sound, torch.randn(1, CHANNELS, AUDIO_TOKENS), (AUDIO_TOKENS, 1, 1)),
    ):
        inputs |= {
            f"{name}_tokens": list(tokens),
            f"{name}_token_shapes": [shape] * len(tokens),
            f"{name}_noisy_frame_indexes": [torch.arange(shape[0])] * len(tokens),
            f"{name}_sequence_indexes": places,
            f"{name}_mse_loss_indexes": places,
            f"{name}_timesteps": torch.full(places.shape, 500.0),
        }
    return inputs


def kandinsky_s2v_inputs(config, grid, batch):
    """One sample, whatever the batch."""
    frame = latents(1, CHANNELS, (1, *grid[1:])).movedim(1, -1)
    places = [torch.arange(size) for size in (1, *grid[1:])]
    return kandinsky5_inputs(config, grid, 1) | {
        "timestep": torch.tensor([500.0]),
        "audio_hidden_states": text(1, AUDIO_TOKENS),
        "audio_rope_pos": torch.arange(AUDIO_TOKENS),
        "reference_hidden_states": frame,
        "reference_rope_pos": places,
        "memory_hidden_states": [torch.randn_like(frame)] * 3,
        "memory_rope_pos": [places] * 3,
    }


def sana_refiner_inputs(config, grid, batch):
    from diffusers.models.transformers.transformer_sana_wm_refiner import SanaWMRefinerKVCache

    tokens, channels = math.prod(grid), config.num_attention_heads * config.attention_head_dim
    cache, angles = SanaWMRefinerKVCache(config.num_layers), torch.randn(batch, tokens, channels)
    for layer in range(config.num_layers):
        cache.get(layer).store_history(*torch.randn(2, batch, 3 * FRAME, channels))
    return {
        "hidden_states": torch.randn(batch, tokens, CHANNELS),
        "encoder_hidden_states": text(batch),
        "video_rotary_emb": (angles.cos(), angles.sin()),
        "kv_cache": cache,
        "kv_cache_mode": "inject",
    }


WAN = SIZE | {"text_dim": TEXT_DIM, "freq_dim": 8, "ffn_dim": 16}
JOINT = SIZE | {"text_embed_dim": TEXT_DIM}
DUAL = JOINT | {"num_layers": 1, "num_single_layers": 1, "rope_axes_dim": (4, 6, 6), "mlp_ratio": 1.0}
KANDINSKY = {
    "in_visual_dim": CHANNELS, "out_visual_dim": CHANNELS, "in_text_dim": TEXT_DIM, "in_text_dim2": TEXT_DIM,
    "time_dim": 8, "model_dim": 32, "ff_dim": 16, "num_text_blocks": 1, "num_visual_blocks": 2, "axes_dims": (4, 6, 6),
    "visual_cond": False,
}  # fmt: skip
ANIMATE = WAN | {
    "in_channels": 2 * CHANNELS + 4, "latent_channels": CHANNELS, "image_dim": None, "motion_encoder_size": 8,
    "motion_encoder_channel_sizes": {"4": 4, "8": 4}, "motion_style_dim": 4, "motion_dim": 2, "motion_encoder_dim": 4,
    "face_encoder_hidden_dim": 4, "face_encoder_num_heads": 2, "inject_face_latents_blocks": 2,
}  # fmt: skip
FRAMEPACK = DUAL | {
    "num_refiner_layers": 1, "pooled_projection_dim": TEXT_DIM, "has_image_proj": True, "image_proj_dim": TEXT_DIM,
    "has_clean_x_embedder": True,
}  # fmt: skip
COSMOS3 = {
    "head_dim": 16, "hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1,
    "num_hidden_layers": 2, "latent_channel": CHANNELS, "patch_latent_dim": 4 * CHANNELS, "vocab_size": 8,
    "rope_axes_dim": (4, 2, 2), "sound_gen": True, "sound_dim": CHANNELS,
}  # fmt: skip
KANDINSKY_S2V = {name: value for name, value in KANDINSKY.items() if name != "visual_cond"} | {
    "in_audio_dim": TEXT_DIM, "num_audio_blocks": 1, "audio_inject_layers": (0,), "enable_framepack": False,
}  # fmt: skip
CAPTIONED = SIZE | {"caption_channels": TEXT_DIM, "cross_attention_dim": 32}
SANA_REFINER = CAPTIONED | {
    "audio_num_attention_heads": 2,
    "audio_attention_head_dim": 4,
    "audio_cross_attention_dim": 8,
}
LTX2_5 = {"rope_type": "split", "gated_attn": True, "perturbed_attn": True}
FRAME = GRID[1] * GRID[2]

CASES = {
    "h3": Case(tiny.tiny_h3_transformer, h3_inputs, text_first=True, segments=(70, FRAME, 10)),
    "ltx-2": Case(tiny.tiny_ltx2_transformer, ltx2_inputs),
    "ltx-2, gated heads": Case(partial(tiny.tiny_ltx2_transformer, **LTX2_5), ltx2_per_token_inputs),
    "pan2": Case(
        builder("PAN2Transformer3DModel", **JOINT, num_refiner_layers=1, rope_axes_dim=(4, 6, 6)),
        plain_inputs,
    ),
    "kandinsky-5": Case(builder("Kandinsky5Transformer3DModel", **KANDINSKY), kandinsky5_inputs),
    "kandinsky-6": Case(
        builder("Kandinsky6Transformer3DModel", **KANDINSKY, in_audio_dim=CHANNELS, out_audio_dim=CHANNELS),
        kandinsky6_inputs,
    ),
    "skyreels": Case(builder("SkyReelsV2Transformer3DModel", **WAN), plain_inputs),
    "wan-animate": Case(builder("WanAnimateTransformer3DModel", **ANIMATE), animate_inputs),
    "chronoedit": Case(builder("ChronoEditTransformer3DModel", **WAN), plain_inputs),
    "anyflow": Case(builder("AnyFlowTransformer3DModel", **WAN), anyflow_inputs),
    "helios": Case(
        builder("HeliosTransformer3DModel", **WAN, rope_dim=(4, 6, 6)), helios_inputs, history=FRAME
    ),
    "framepack": Case(
        builder("HunyuanVideoFramepackTransformer3DModel", **FRAMEPACK),
        framepack_inputs,
        history=FRAME + 15 + 6,
    ),
    "motif": Case(builder("MotifVideoTransformer3DModel", **DUAL), masked_inputs),
    "mochi": Case(
        builder("MochiTransformer3DModel", **JOINT, pooled_projection_dim=16, time_embed_dim=8), masked_inputs
    ),
    "easyanimate": Case(
        builder("EasyAnimateTransformer3DModel", **JOINT, patch_size=2, mmdit_layers=1, time_embed_dim=8),
        plain_inputs,
        text_first=True,
    ),
    "consisid": Case(
        builder(
            "ConsisIDTransformer3DModel", **JOINT, time_embed_dim=8, use_rotary_positional_embeddings=True
        ),
        consisid_inputs,
        text_first=True,
    ),
    "allegro": Case(
        builder(
            "AllegroTransformer3DModel", **CAPTIONED | {"attention_head_dim": 12, "cross_attention_dim": 24}
        ),
        allegro_inputs,
    ),
    "cosmos-3": Case(builder("Cosmos3OmniTransformer", **COSMOS3), cosmos3_inputs),
    "kandinsky-s2v": Case(
        builder("KandinskyS2VTransformer3DModel", **KANDINSKY_S2V), kandinsky_s2v_inputs, history=2 * FRAME
    ),
    "sana-refiner": Case(
        builder("SanaWMLTX2RefinerTransformer3DModel", **SANA_REFINER), sana_refiner_inputs, cached=3 * FRAME
    ),
}


def make(case, *, grid=GRID, batch=1, device="cpu", dtype=torch.float32, **config):
    """(model, inputs), the same on every call."""
    model = CASES[case].build(**config)
    with seeded(1), torch.no_grad():
        for parameter in model.parameters():
            if parameter.std() == 0:  # a modulation that starts at zero would hide the attention
                parameter.add_(0.2 * torch.randn_like(parameter))
        inputs = {"timestep": torch.full((batch,), 500.0)} | CASES[case].inputs(model.config, grid, batch)
    inputs = {name: x for name, x in inputs.items() if x is not None}
    positions = {name: x.to(device) for name, x in inputs.items() if name == "position_ids"}
    return torch.nn.Module.to(model, device, dtype), cases.moved(inputs, device, dtype) | positions


def video_shape(case):
    history = CASES[case].history
    return (history + math.prod(GRID),) if history else GRID


run = torch.no_grad()(outputs)


def loss(model, inputs):
    return outputs(model, inputs).float().sin().sum()
