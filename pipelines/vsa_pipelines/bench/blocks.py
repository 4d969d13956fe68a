"""One transformer block of real size, with random weights, stock and with VSA."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from torch import Tensor, nn

from vsa_backend import apply_vsa
from vsa_backend.models.compat import float32_modules
from vsa_backend.models.layer import Running
from vsa_backend.models.patch import patch_of
from vsa_backend.tiles import Grid
from vsa_pipelines.bench.measure import Case, check, relative_error

Arguments = dict[str, Any]


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _video(config: Any, grid: Grid, patch: int = 2) -> Tensor:
    return _noise(1, config.in_channels, grid[0], grid[1] * patch, grid[2] * patch)


def _mask(tokens: int, valid: int) -> Tensor:
    return (torch.arange(tokens)[None] < valid).long()


def _wan(config: Any, grid: Grid) -> Arguments:
    return {"hidden_states": _video(config, grid), "encoder_hidden_states": _noise(1, 512, config.text_dim)}


def _hunyuan(config: Any, grid: Grid) -> Arguments:
    return {
        "hidden_states": _video(config, grid),
        "encoder_hidden_states": _noise(1, 256, config.text_embed_dim),
        "encoder_attention_mask": _mask(256, 60),
        "pooled_projections": _noise(1, config.pooled_projection_dim),
        "guidance": torch.tensor([6000.0], dtype=torch.bfloat16),
    }


def _hunyuan15(config: Any, grid: Grid) -> Arguments:
    return {
        "hidden_states": _video(config, grid, patch=1),
        "encoder_hidden_states": _noise(1, 1000, config.text_embed_dim),
        "encoder_attention_mask": _mask(1000, 60),
        "encoder_hidden_states_2": _noise(1, 256, config.text_embed_2_dim),
        "encoder_attention_mask_2": _mask(256, 0),
        "image_embeds": torch.zeros(1, 729, config.image_embed_dim, dtype=torch.bfloat16),
    }


def _cogvideox(config: Any, grid: Grid) -> Arguments:
    tables = get_3d_rotary_pos_embed(config.attention_head_dim, ((0, 0), grid[1:]), grid[1:], grid[0])
    return {
        "hidden_states": _video(config, grid).transpose(1, 2),
        "encoder_hidden_states": _noise(1, 226, config.text_embed_dim),
        "image_rotary_emb": tables,
    }


def _ltx(config: Any, grid: Grid) -> Arguments:
    return {
        "hidden_states": _noise(1, math.prod(grid), config.in_channels),
        "encoder_hidden_states": _noise(1, 128, config.caption_channels),
        "encoder_attention_mask": _mask(128, 60),
        "rope_interpolation_scale": (8 / 25, 32, 32),
        **dict(zip(("num_frames", "height", "width"), grid, strict=True)),
    }


def _cosmos(config: Any, grid: Grid) -> Arguments:
    return {
        "hidden_states": _video(config, grid),
        "encoder_hidden_states": _noise(1, 512, config.text_embed_dim),
    }


def _ltx2(config: Any, grid: Grid) -> Arguments:
    audio_tokens = 25 * grid[0] // 3  # 25 a second, at 3 latent frames a second
    return {
        "hidden_states": _noise(1, math.prod(grid), config.in_channels),
        "audio_hidden_states": _noise(1, audio_tokens, config.audio_in_channels),
        "encoder_hidden_states": _noise(1, 1024, config.caption_channels),
        "audio_encoder_hidden_states": _noise(1, 1024, config.caption_channels),
        "audio_num_frames": audio_tokens,
        **dict(zip(("num_frames", "height", "width"), grid, strict=True)),
    }


def _h3(config: Any, grid: Grid, text: int = 256, audio: int = 810) -> Arguments:
    """[text | audio | video]. Ten seconds have 810 audio tokens."""
    video = math.prod(grid)
    text_indices, audio_indices, video_indices = torch.arange(text + audio + video).split(
        [text, audio, video]
    )
    positions = torch.cartesian_prod(*map(torch.arange, grid))
    tags = torch.zeros(text + audio + video, dtype=torch.long)
    return {
        "hidden_states": _noise(1, video, config.in_channels * math.prod(config.patch_size)),
        "audio_hidden_states": _noise(1, audio, config.audio_in_channels),
        "encoder_hidden_states": _noise(1, text, config.text_dim),
        "position_ids": F.pad(positions, (0, 0, text + audio, 0)),
        "token_tags": tags,
        "timestep_indices": tags,
        "text_indices": text_indices,
        "audio_indices": audio_indices,
        "video_indices": video_indices,
    }


@dataclass(frozen=True)
class BlockBenchmark:
    name: str
    model: str  # a diffusers class, whose defaults `config` changes
    inputs: Callable[[Any, Grid], Arguments]
    grid: Grid
    config: Arguments = field(default_factory=dict)
    sparsity: float = 0.875
    compiled: bool = False

    def build(self, layers: int, device: torch.device) -> tuple[Any, Arguments]:
        torch.manual_seed(0)
        with device:
            model = getattr(diffusers, self.model)(num_layers=layers, **self.config).eval()
            inputs = self.inputs(model.config, self.grid) | {"timestep": torch.tensor([500.0]).bfloat16()}
        cast_as_when_loaded(model)
        return model, inputs

    def cases(self, device: torch.device) -> Iterator[Case]:
        model, inputs = self.build(1, device)
        stock, want = self._block_call(model, inputs)
        yield Case("stock", stock)
        apply_vsa(model, sparsity=0, dense_layers=0)
        notes = check(self.name, [relative_error(self._block_call(model, inputs)[1], want)], 1e-2)
        for mode in "grouped", "pooled", "vsa":
            apply_vsa(model, sparsity=self.sparsity, mode=mode, dense_layers=0)
            yield Case(mode, self._block_call(model, inputs)[0], notes=notes)

    @torch.no_grad()
    def _block_call(self, model: nn.Module, inputs: Arguments) -> tuple[Callable[[], Any], Tensor]:
        """The block with the arguments that it gets inside the model, and its self-attention's output."""
        block = model.get_submodule("blocks.0" if hasattr(model, "blocks") else "transformer_blocks.0")
        attention = block.get_submodule("attn1" if hasattr(block, "attn1") else "attn")
        calls, outputs, forwards = [], [], []
        running = patch.thread.running if (patch := patch_of(model)) else Running()
        with (
            block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True),
            block.register_forward_pre_hook(lambda *_: forwards.append(running.forward)),
            attention.register_forward_hook(lambda _, args, output: outputs.append(output)),
        ):
            model(**inputs)
        ((args, keywords),) = calls
        (running.forward,) = forwards  # so that the block can run outside the model
        function = torch.compile(block, fullgraph=True, dynamic=False) if self.compiled else block
        return lambda: function(*args, **keywords), outputs[0][0]  # one sample, or the video of a joint layer


def cast_as_when_loaded(model: Any) -> None:
    """bf16, except for what `from_pretrained` keeps in fp32."""
    in_fp32 = float32_modules(model)
    for name, parameter in model.named_parameters():
        if in_fp32.isdisjoint(name.split(".")):
            parameter.data = parameter.data.bfloat16()


WAN_1_3B = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960}
WAN = (
    BlockBenchmark("480p", "WanTransformer3DModel", _wan, (21, 30, 52), WAN_1_3B),
    BlockBenchmark("720p", "WanTransformer3DModel", _wan, (21, 45, 80), sparsity=0.9),
)
H3 = BlockBenchmark("MiniMax-H3", "MiniMaxH3Transformer3DModel", _h3, (72, 24, 42), {"num_refiner_layers": 0})
FAMILIES = (
    BlockBenchmark(
        "HunyuanVideo",
        "HunyuanVideoTransformer3DModel",
        _hunyuan,
        (33, 45, 80),
        {"num_single_layers": 0},
        0.9,
    ),
    BlockBenchmark("HunyuanVideo-1.5", "HunyuanVideo15Transformer3DModel", _hunyuan15, (31, 30, 53)),
    BlockBenchmark(
        "CogVideoX-5B",
        "CogVideoXTransformer3DModel",
        _cogvideox,
        (13, 30, 45),
        {"num_attention_heads": 48, "use_rotary_positional_embeddings": True},
    ),
    BlockBenchmark("LTX-Video", "LTXVideoTransformer3DModel", _ltx, (16, 22, 38)),
    BlockBenchmark(
        "Cosmos-7B", "CosmosTransformer3DModel", _cosmos, (16, 44, 80), {"concat_padding_mask": False}
    ),
    H3,
    BlockBenchmark("LTX-2", "LTX2VideoTransformer3DModel", _ltx2, (16, 34, 60), {"rope_type": "split"}),
)
