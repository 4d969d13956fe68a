"""What each family's authors call a transformer's tensors, and how those become diffusers' tensors, and back.

A table maps the start of a name in diffusers to the start of the same name elsewhere. `*` stands for one part of
a name, the first entry that matches counts, and a name that none matches is the same on both sides. Tensors that
get the same name are stacked there, in the table's order.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vsa_backend.models._internal import GATES, refusal

Table = dict[str, str]


def _under(ours: str, theirs: str, table: Table) -> Table:
    return {f"{ours}.{name}": f"{theirs}.{other}" for name, other in table.items()} | {ours: theirs}


def _two_layers(ours: str, theirs: str, first: str = "0", second: str = "2") -> Table:
    return _under(ours, theirs, {"linear_1": first, "linear_2": second})


def _feed_forward(ours: str, theirs: str, first: str = "fc1", second: str = "fc2") -> Table:
    return _under(ours, theirs, {"net.0.proj": first, "net.2": second})


def _qkv(ours: str, theirs: str) -> Table:
    """`{}` stands for q, k and v. With none in `theirs`, the three are fused."""
    return {ours.format(letter): theirs.format(letter) for letter in "qkv"}


_WAN_ATTENTION = _qkv("to_{}", "{}") | {
    "to_out.0": "o",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "norm_added_k": "norm_k_img",
}
_WAN_BLOCK = {
    **_under("attn1", "self_attn", _WAN_ATTENTION),
    **_under("attn2", "cross_attn", _WAN_ATTENTION),
    **_feed_forward("ffn", "ffn", "0", "2"),
    "norm2": "norm3",
    "scale_shift_table": "modulation",
    "proj_in": "before_proj",
    "proj_out": "after_proj",
}
_WAN = {
    **_under("blocks.*", "blocks.*", _WAN_BLOCK),
    **_under("vace_blocks.*", "vace_blocks.*", _WAN_BLOCK),
    **_two_layers("condition_embedder.time_embedder", "time_embedding"),
    **_two_layers("condition_embedder.text_embedder", "text_embedding"),
    **_feed_forward("condition_embedder.image_embedder.ff", "img_emb.proj", "1", "3"),
    "condition_embedder.image_embedder.norm1": "img_emb.proj.0",
    "condition_embedder.image_embedder.norm2": "img_emb.proj.4",
    "condition_embedder.image_embedder.pos_embed": "img_emb.emb_pos",
    "condition_embedder.time_proj": "time_projection.1",
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
}
_WAN_IN_FASTVIDEO = {
    "blocks.*.attn1.to_out.0": "blocks.*.to_out",
    "blocks.*.attn1": "blocks.*",
    "blocks.*.attn2.to_out.0": "blocks.*.attn2.to_out",
    "blocks.*.norm2": "blocks.*.self_attn_residual_norm.norm",
    **_feed_forward("blocks.*.ffn", "blocks.*.ffn", "fc_in", "fc_out"),
    **_two_layers("*.time_embedder", "*.time_embedder.mlp", "fc_in", "fc_out"),
    **_two_layers("*.text_embedder", "*.text_embedder", "fc_in", "fc_out"),
    **_feed_forward("*.image_embedder.ff", "*.image_embedder.ff", "fc_in", "fc_out"),
    "*.time_proj": "*.time_modulation.linear",
    "patch_embedding": "patch_embedding.proj",
}

_HUNYUAN_REFINER_BLOCK = {
    **_qkv("attn.to_{}", "self_attn_qkv"),
    **_feed_forward("ff", "mlp"),
    "attn.to_out.0": "self_attn_proj",
    "norm_out.linear": "adaLN_modulation.1",
}
_HUNYUAN_DOUBLE_BLOCK = {
    **_qkv("attn.to_{}", "img_attn_qkv"),
    **_qkv("attn.add_{}_proj", "txt_attn_qkv"),
    **_qkv("attn.norm_{}", "img_attn_{}_norm"),
    **_qkv("attn.norm_added_{}", "txt_attn_{}_norm"),
    **_feed_forward("ff", "img_mlp"),
    **_feed_forward("ff_context", "txt_mlp"),
    "attn.to_out.0": "img_attn_proj",
    "attn.to_add_out": "txt_attn_proj",
    "norm1": "img_mod",
    "norm1_context": "txt_mod",
}
_HUNYUAN_SINGLE_BLOCK = {
    **_qkv("attn.to_{}", "linear1"),
    **_qkv("attn.norm_{}", "{}_norm"),
    "proj_mlp": "linear1",
    "proj_out": "linear2",
    "norm": "modulation",
}
_HUNYUAN = {
    **_under("transformer_blocks.*", "double_blocks.*", _HUNYUAN_DOUBLE_BLOCK),
    **_under("single_transformer_blocks.*", "single_blocks.*", _HUNYUAN_SINGLE_BLOCK),
    **_under(
        "context_embedder.token_refiner.refiner_blocks.*",
        "txt_in.individual_token_refiner.blocks.*",
        _HUNYUAN_REFINER_BLOCK,
    ),
    **_two_layers("context_embedder.time_text_embed.timestep_embedder", "txt_in.t_embedder.mlp"),
    **_two_layers("time_text_embed.timestep_embedder", "time_in.mlp"),
    **_two_layers("time_text_embed.guidance_embedder", "guidance_in.mlp"),
    **_two_layers("time_text_embed.text_embedder", "vector_in", "in_layer", "out_layer"),
    "context_embedder.time_text_embed.text_embedder": "txt_in.c_embedder",
    "context_embedder.proj_in": "txt_in.input_embedder",
    "x_embedder": "img_in",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "proj_out": "final_layer.linear",
}
_HUNYUAN_15 = _HUNYUAN | {  # with q, k and v fused, as ComfyUI and musubi-tuner have them
    **_two_layers("time_embed.timestep_embedder", "time_in.mlp"),
    **_two_layers("time_embed.timestep_embedder_r", "time_r_in.mlp"),
    **_under(
        "context_embedder_2", "byt5_in", {"norm": "layernorm"} | {f"linear_{n}": f"fc{n}" for n in "123"}
    ),
    **_under(
        "image_embedder",
        "vision_in.proj",
        {"norm_in": "0", "linear_1": "1", "linear_2": "3", "norm_out": "4"},
    ),
    "cond_type_embed": "cond_type_embedding",
}
_HUNYUAN_15_UNFUSED = _HUNYUAN_15 | {  # as Tencent released it
    **_qkv("transformer_blocks.*.attn.to_{}", "double_blocks.*.img_attn_{}"),
    **_qkv("transformer_blocks.*.attn.add_{}_proj", "double_blocks.*.txt_attn_{}"),
}
# ComfyUI respells the Hunyuan models' names as it loads them, and files that were saved from it keep its spelling.
_HUNYUAN_IN_COMFYUI = {
    r"(_in|t_embedder)\.mlp\.0\.": r"\1.in_layer.",
    r"(_in|t_embedder)\.mlp\.2\.": r"\1.out_layer.",
    r"c_embedder\.linear_1": "c_embedder.in_layer",
    r"c_embedder\.linear_2": "c_embedder.out_layer",
    r"(_mod|\.modulation)\.linear": r"\1.lin",
    r"_attn_(qkv|proj)": r"_attn.\1",
    r"mlp\.fc1": "mlp.0",
    r"mlp\.fc2": "mlp.2",
    r"[._]q_norm": ".norm.query_norm",
    r"[._]k_norm": ".norm.key_norm",
}

_LTX = {
    **_qkv("transformer_blocks.*.*.norm_{}", "transformer_blocks.*.*.{}_norm"),
    "proj_in": "patchify_proj",
    "time_embed": "adaln_single",
}
_LTX_2 = _LTX | {
    "audio_proj_in": "audio_patchify_proj",
    "audio_time_embed": "audio_adaln_single",
    "prompt_adaln": "prompt_adaln_single",
    "audio_prompt_adaln": "audio_prompt_adaln_single",
    "av_cross_attn_video_scale_shift": "av_ca_video_scale_shift_adaln_single",
    "av_cross_attn_audio_scale_shift": "av_ca_audio_scale_shift_adaln_single",
    "av_cross_attn_video_a2v_gate": "av_ca_a2v_gate_adaln_single",
    "av_cross_attn_audio_v2a_gate": "av_ca_v2a_gate_adaln_single",
    "*.*.video_a2v_cross_attn_scale_shift_table": "*.*.scale_shift_table_a2v_ca_video",
    "*.*.audio_a2v_cross_attn_scale_shift_table": "*.*.scale_shift_table_a2v_ca_audio",
}
_LTX_2_CONNECTORS = {  # a part of its own in diffusers
    f"{stream}text_proj_in": f"text_embedding_projection.{stream}aggregate_embed"
    for stream in ("", "video_", "audio_")
} | {
    f"{stream}_connector.transformer_blocks": f"{stream}_embeddings_connector.transformer_1d_blocks"
    for stream in ("video", "audio")
}

_H3_BLOCK = {
    **_qkv("attn.to_{}", "attn.qkv_proj"),
    **_qkv("attn.norm_{}", "attn.{}_norm"),
    **_feed_forward("ff", "mlp"),
    "attn.to_out.0": "attn.out_proj",
}
_H3 = {
    **_under("transformer_blocks.*", "blocks.*", _H3_BLOCK),
    **_under("token_refiner.refiner_blocks.*", "token_refiner.blocks.*", _H3_BLOCK),
    "time_embedder.table": "adaln_t_table",  # of pruned H3
    **_two_layers("time_embedder", "time_embedder", "proj_in", "proj_out"),
    **_under("norm_out", "final_layer", {"linear": "adaln_proj.linear"}),
    "proj_in": "video_patch_proj",
    "audio_proj_in": "audio_patch_proj",
    "context_embedder": "condition_proj",
    "proj_out": "final_layer.video_out",
    "audio_proj_out": "final_layer.audio_out",
}

_COSMOS_ATTENTION = _qkv("to_{}", "to_{}.0") | _qkv("norm_{}", "to_{}.1")
_COSMOS_BLOCK = {
    **_under("attn1", "blocks.0.block.attn", _COSMOS_ATTENTION),
    **_under("attn2", "blocks.1.block.attn", _COSMOS_ATTENTION),
    **_feed_forward("ff", "blocks.2.block", "layer1", "layer2"),
    **_two_layers("norm1", "blocks.0.adaLN_modulation", "1", "2"),
    **_two_layers("norm2", "blocks.1.adaLN_modulation", "1", "2"),
    **_two_layers("norm3", "blocks.2.adaLN_modulation", "1", "2"),
}
_COSMOS = {
    **_under("transformer_blocks.*", "blocks.block*", _COSMOS_BLOCK),
    **_two_layers("norm_out", "final_layer.adaLN_modulation", "1", "2"),
    "time_embed.t_embedder": "t_embedder.1",
    "time_embed.norm": "affline_norm",
    "patch_embed.proj": "x_embedder.proj.1",
    "learnable_pos_embed": "extra_pos_embedder",
    "proj_out": "final_layer.linear",
}


class _Family(NamedTuple):
    tables: tuple[Table, ...]  # the first is the one that is written
    swapped: str | None = None  # matches the original names whose two halves are in the other order
    in_comfyui: Table | None = None


_HUNYUAN_SWAPPED = r"final_layer\.adaLN_modulation"  # shift and scale
_FAMILIES = {
    "WanTransformer3DModel": _Family((_WAN, _WAN_IN_FASTVIDEO)),
    "WanVACETransformer3DModel": _Family((_WAN,)),
    "HunyuanVideoTransformer3DModel": _Family((_HUNYUAN,), _HUNYUAN_SWAPPED, _HUNYUAN_IN_COMFYUI),
    "HunyuanVideo15Transformer3DModel": _Family(
        (_HUNYUAN_15, _HUNYUAN_15_UNFUSED), _HUNYUAN_SWAPPED, _HUNYUAN_IN_COMFYUI
    ),
    "LTXVideoTransformer3DModel": _Family((_LTX,)),
    "LTX2VideoTransformer3DModel": _Family((_LTX_2,)),
    "LTX2TextConnectors": _Family((_LTX_2_CONNECTORS,)),
    "MiniMaxH3Transformer3DModel": _Family((_H3,), r"mlp\.fc1"),  # SwiGLU's gate and value
    "CosmosTransformer3DModel": _Family((_COSMOS,)),
}
_AS_IN_DIFFUSERS = _Family(({},))  # CogVideoX was released with diffusers' names
WRAPPERS = "model|base_model|diffusion_model|transformer|unet|net|pipe|dit|module"
_PREFIX = re.compile(rf"(({WRAPPERS})\.)*")
_PYTORCH_WRAPPER = re.compile(r"_(orig_mod|(checkpoint|fsdp)_wrapped_module)[._]")  # at any depth
_NO_EFFECT = re.compile(
    r"\.attn2\.norm_added_q\.weight$"  # Wan image-to-video, from an earlier diffusers
    r"|^rope\.inv_freq$|^pos_embedder\.(seq|dim_\w+_range)$"  # H3 and Cosmos: computed from the config
    r"|^logvar\.|^accum_|\._extra_state$"  # Cosmos: the state of its training
    r"|\.config$|^model_sampling\."  # ComfyUI: which attention kernel to use, and its table of noise levels
)


class Rows(NamedTuple):
    name: str  # of a tensor in diffusers
    start: int
    stop: int


@dataclass(frozen=True)
class Stored:
    """A tensor as a file has it: these rows of diffusers' tensors, one after the other."""

    name: str
    shape: tuple[int, ...]
    rows: tuple[Rows, ...]

    @property
    def targets(self) -> list[str]:
        """Diffusers' names for it: several if it is fused."""
        return list(dict.fromkeys(rows.name for rows in self.rows))

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        """By diffusers' names. Takes anything with the same rows: a scale for each, GGUF's bytes, a LoRA's B."""
        if len(self.rows) == 1:
            return {self.rows[0].name: tensor}
        pieces = dict(zip(self.rows, tensor.split([x.stop - x.start for x in self.rows]), strict=True))
        return {
            name: torch.cat([pieces[rows] for rows in sorted(pieces) if rows.name == name])
            for name in self.targets
        }

    def join(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The inverse of `split`."""
        return torch.cat([tensors[name][start:stop] for name, start, stop in self.rows])


class Names:
    """Every name that a file may have for one transformer's tensors. The transformer may be on the meta device."""

    def __init__(self, transformer: Any) -> None:
        own = {name: tuple(tensor.shape) for name, tensor in transformer.state_dict().items()}
        gates = GATES.shapes(transformer) if refusal(type(transformer).__name__) is None else {}
        self.shapes = own | gates  # by diffusers' names; a file need not have the gates
        self._family = _FAMILIES.get(type(transformer).__name__, _AS_IN_DIFFUSERS)
        self.originals = list(self._stored(self._family.tables[0]))  # with each tensor in exactly one
        others = [stored for table in (*self._family.tables[1:], {}) for stored in self._stored(table)]
        respelled = [replace(stored, name=self.in_comfyui(stored.name)) for stored in self.originals]
        self.known = {stored.name: stored for stored in (*respelled, *self.originals, *others)}

    def find(self, key: str) -> Stored | None:
        """What a file's tensor is, under any prefix and in any spelling, diffusers' own included."""
        return self.known.get(re.sub(r"(?<=_norm)\.scale$", ".weight", without_prefix(key)))

    def in_comfyui(self, original: str) -> str:
        for pattern, replacement in (self._family.in_comfyui or {}).items():
            original = re.sub(pattern, replacement, original)
        return original

    def _stored(self, table: Table) -> Iterator[Stored]:
        patterns = [re.compile(re.escape(ours).replace(r"\*", r"(\w+)") + r"(?=\.|$)") for ours in table]
        templates = [theirs.replace("*", "{}") for theirs in table.values()]
        stacks = defaultdict(list)
        for name in self.shapes:
            for place, pattern in enumerate(patterns):
                if match := pattern.match(name):
                    stacks[templates[place].format(*match.groups()) + name[match.end() :]].append(
                        (place, name)
                    )
                    break
            else:
                stacks[name].append((0, name))
        for original, stack in stacks.items():
            rows = [Rows(name, 0, self.shapes[name][0]) for _, name in sorted(stack)]
            name, _, length = rows[0]
            shape = (sum(x.stop for x in rows), *self.shapes[name][1:])
            if self._family.swapped and re.search(self._family.swapped, original):
                rows = [Rows(name, length // 2, length), Rows(name, 0, length // 2)]
            yield Stored(original, shape, tuple(rows))


def without_prefix(key: str) -> str:
    """Without what ComfyUI, peft or a pipeline puts before a transformer's names, such as `model.diffusion_model.`."""
    return _PREFIX.sub("", _PYTORCH_WRAPPER.sub("", key), count=1)


def has_no_effect(key: str) -> bool:
    """Whether a tensor is one of those in released files that change no video."""
    return _NO_EFFECT.search(without_prefix(key)) is not None
