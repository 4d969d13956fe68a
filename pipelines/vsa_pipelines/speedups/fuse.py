"""`--fuse`: Wan's block for inference, with all that lies between two products done in one pass over the tokens.

LoRAs, hooks and processors can change between calls, so each call looks at the block afresh. A part that it does
not know is called as a module, and if that is not enough, the block runs diffusers' forward.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from diffusers.hooks import HookRegistry
from diffusers.hooks.context_parallel import ContextParallelSplitHook
from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor, WanTransformerBlock
from diffusers.models.transformers.transformer_wan_vace import WanVACETransformerBlock
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from vsa_backend import VSAAttnProcessor
from vsa_backend._internal import device_obstacle, fused
from vsa_backend.models._internal import GATES, transformers_of
from vsa_pipelines.speedups.fused_linears import Linears, does_nothing, has_own_forward, is_plain
from vsa_pipelines.speedups.replay import Replayer
from vsa_pipelines.speedups.speedup import Speedup, Target, blocks_of

# Rows of a block's `scale_shift_table`. Each scale follows its shift.
_ATTENTION_SHIFT, _ATTENTION_GATE, _FEED_FORWARD_SHIFT, _FEED_FORWARD_GATE = 0, 2, 3, 5
# torch.compile cannot look these up on the classes.
_STOCK_FORWARD, _STOCK_HINT_FORWARD = WanTransformerBlock.forward, WanVACETransformerBlock.forward

# Makes a part's input in the forms that it wants. Only the part then holds the input, and can free it early.
_Input = Callable[[fused.Forms], fused.Rows]


class Fuse(Speedup):
    values, off, changes_video, alternative = ("on", "off"), "off", False, "compile"

    def obstacle(self, target: Target) -> str | None:
        for transformer in target.transformers.values():
            if not any(type(block) in _FORWARDS for block in blocks_of(transformer)):
                return f"only the blocks of Wan and Wan VACE can be fused, and {type(transformer).__name__} has others"
        lacks_kernels = target.device.type != "cpu" and device_obstacle(target.device)
        return "Triton cannot run here" if lacks_kernels else None

    def why_no_gain(self, target: Target) -> str | None:
        return "compiling was asked for" if target.options.compile == "on" else super().why_no_gain(target)

    def apply(self, pipe: Any, target: Target) -> str | None:
        left = sum(map(fuse_blocks, target.transformers.values()), Counter[str]())
        return "; ".join(f"{count} blocks keep diffusers' forward, as {why}" for why, count in left.items())

    def remove(self, pipe: Any) -> None:
        for transformer in transformers_of(pipe).values():
            unfuse_blocks(transformer)


def fuse_blocks(transformer: Any) -> Counter[str]:
    """Before the hooks of caches and offloading. Returns how many blocks keep diffusers' forward, by reason."""
    left, replayer = Counter[str](), Replayer()
    for block in blocks_of(transformer):
        if type(block) not in _FORWARDS:
            left[f"their class is {type(block).__name__}"] += 1
            continue
        with _without_splitting(block):
            if not hasattr(block, "replayer"):
                if has_own_forward(block):
                    left["a hook or other code has replaced their forward"] += 1
                    continue
                block.forward = partial(_FORWARDS[type(block)], block)
            block.replayer = replayer
        if block._compiled_call_impl is not None:
            left["they are compiled"] += 1
        elif not _has_plain_norms(block):
            left["their norms have hooks or were replaced"] += 1
    return left


def unfuse_blocks(transformer: Any) -> None:
    for block in blocks_of(transformer):
        if not hasattr(block, "replayer"):
            continue
        with _without_splitting(block):
            if getattr(block.forward, "func", None) in _FORWARDS.values():
                del block.forward, block.replayer
            else:  # a later hook holds our forward
                block.replayer = None


@contextmanager
def _without_splitting(block: Any) -> Iterator[None]:
    """Under Ulysses, a hook on the first block gives each rank its tokens. It has to stay outside our forward."""
    hooks = HookRegistry.check_if_exists_or_initialize(block).hooks if has_own_forward(block) else {}
    lifted = {name: hook for name, hook in hooks.items() if type(hook) is ContextParallelSplitHook}
    for name in lifted:
        HookRegistry.check_if_exists_or_initialize(block).remove_hook(name, recurse=False)
    try:
        yield
    finally:
        for name, hook in lifted.items():
            HookRegistry.check_if_exists_or_initialize(block).register_hook(hook, name)


def _block_forward(
    block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
) -> Tensor:
    run = _fused_forward if _can_fuse(block, hidden_states, rotary_emb) else _STOCK_FORWARD
    return run(block, hidden_states, encoder_hidden_states, temb, rotary_emb)


def _hint_block_forward(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    control_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Any,
) -> tuple[Tensor | None, Tensor]:
    x = control_hidden_states
    if not _can_fuse(block, x, rotary_emb):
        return _STOCK_HINT_FORWARD(block, hidden_states, encoder_hidden_states, x, temb, rotary_emb)
    if block.proj_in is not None:
        x = _linear(block.proj_in, x) + hidden_states
    x = _fused_forward(block, x, encoder_hidden_states, temb, rotary_emb)
    return None if block.proj_out is None else _linear(block.proj_out, x), x


_FORWARDS: dict[type, Callable[..., Any]] = {
    WanTransformerBlock: _block_forward,
    WanVACETransformerBlock: _hint_block_forward,
}


def _can_fuse(block: Any, x: Tensor, rotary: Any) -> bool:
    """A CPU runs the kernels' plain definitions. On a GPU without kernels, those would be slower than diffusers."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or block.replayer is None:
        return False
    is_baseline = rotary is not None and getattr(rotary[-1], "baseline", False)
    return (
        not is_baseline
        and type(x) is Tensor
        and (x.is_cpu or fused.has_kernels(x))
        and not torch.is_autocast_enabled(x.device.type)
        and not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
        and block.scale_shift_table.device == x.device
        and _has_plain_norms(block)
    )


def _has_plain_norms(block: Any) -> bool:
    return all(is_plain(norm, FP32LayerNorm) and norm.weight is None for norm in (block.norm1, block.norm3))


class _Residual:
    """The tokens on their way through a block. A part's output is added in the same pass as the next norm.

    The sum after self-attention is never written. Reading its terms again costs no more, and saves a rounding.
    """

    def __init__(self, block: Any, x: Tensor, temb: Tensor) -> None:
        self.sum = fused.Sum(x)
        timestep = temb.contiguous() if temb.ndim == 4 else temb.contiguous().unsqueeze(1)
        table, norm = block.scale_shift_table, block.norm2
        # Offloading by layer brings this norm's weights to the device only for a call of the module.
        affine = (norm.weight, norm.bias) if is_plain(norm, FP32LayerNorm) and norm.bias is not None else ()
        self.vectors = fused.Vectors(table, timestep.expand(*x.shape[:2], *table.shape[1:]), *affine)

    def add_gated(self, update: Tensor, gate: int) -> None:
        self.sum = self.sum._replace(gated=update, gate=gate)

    def add(self, update: Tensor) -> None:
        self.sum = self.sum._replace(plain=update)

    def total(self) -> Tensor:
        self.sum, _ = fused.add_and_norm(self.sum, self.vectors)
        return self.sum.x

    def normed(self, norm: Any, shift: int | None, forms: fused.Forms) -> fused.Rows:
        if shift is None and self.vectors.weight is None:
            return fused.as_rows(norm(self.total().float()).type_as(self.sum.x), forms)
        how, is_full = fused.Norm(forms, norm.eps, shift), self.sum.plain is not None
        self.sum, rows = fused.add_and_norm(self.sum, self.vectors, how, keep=is_full)
        return rows


def _fused_forward(block: Any, x: Tensor, text: Tensor, temb: Tensor, rotary: Any) -> Tensor:
    # `apply_vsa` appends what it tells the layers to the rotary tables.
    tables = [each for each in rotary or () if isinstance(each, Tensor)]
    sent = rotary[len(tables) :] if rotary else ()

    def run(x: Tensor, text: Tensor, temb: Tensor, *tables: Tensor) -> Tensor:
        return _run_parts(block, x, text, temb, (*tables, *sent) or None)

    return block.replayer(block, run, (x, text, temb, *tables), *sent)


def _run_parts(block: Any, x: Tensor, text: Tensor, temb: Tensor, rotary: Any) -> Tensor:
    residual, dtype = _Residual(block, x, temb), x.dtype
    normed = partial(residual.normed, block.norm1, _ATTENTION_SHIFT)
    residual.add_gated(_attention(block.attn1, normed, dtype, None, rotary), _ATTENTION_GATE)
    normed = partial(residual.normed, block.norm2, None)
    residual.add(_attention(block.attn2, normed, dtype, text, None))
    normed = partial(residual.normed, block.norm3, _FEED_FORWARD_SHIFT)
    residual.add_gated(_feed_forward(block.ffn, normed, dtype), _FEED_FORWARD_GATE)
    return residual.total()


def _linear(layer: nn.Module, x: Tensor) -> Tensor:
    return Linears(x.dtype, layer).of(x)[0]


class _Projections:
    """Stands in for layers of an attention module that take the same input. Each hands its output over once."""

    def __init__(self, attn: Any, dtype: torch.dtype, *names: str) -> None:
        self.names = names
        self.linears = Linears(dtype, *[getattr(attn, name) for name in names])
        self.outputs: dict[str, Tensor] = {}

    def compute(self, rows: fused.Rows) -> None:
        self.outputs = dict(zip(self.names, self.linears(rows), strict=True))

    def stand_ins(self) -> dict[str, Any]:
        return {name: partial(self._output, name) for name in self.names}

    def _output(self, name: str, x: Tensor) -> Tensor:
        if not self.outputs:
            self.compute(fused.as_rows(x, self.linears.forms))
        return self.outputs.pop(name)


def _attention(attn: Any, normed: _Input, dtype: torch.dtype, text: Tensor | None, rotary: Any) -> Tensor:
    """The layer's own processor attends, on a shallow copy of the layer whose linear layers are ours."""
    is_known = is_plain(attn, WanAttention) and type(attn.processor) in (VSAAttnProcessor, WanAttnProcessor)
    if not is_known or attn.fused_projections:
        return attn(normed(fused.WIDE).wide, text, None, rotary)

    video = _Projections(attn, dtype, *(("to_q", "to_k", "to_v") if text is None else ("to_q",)))
    is_gated = GATES.attribute in attn._modules
    rows = normed(video.linears.forms._replace(wide=True) if is_gated else video.linears.forms)
    video.compute(rows)
    # Without a gate, the processor needs no more of its input than the number of tokens.
    x = rows.wide if is_gated else rows.wide.new_empty((*rows.wide.shape[:2], 0))
    del rows

    out, dropout = attn.to_out
    layers = video.stand_ins() | {"to_out": (partial(_linear, out), dropout)}
    if text is not None:
        layers |= _Projections(attn, dtype, "to_k", "to_v").stand_ins()
        if attn.add_k_proj is not None:
            layers |= _Projections(attn, dtype, "add_k_proj", "add_v_proj").stand_ins()
    copy = object.__new__(WanAttention)
    copy.__dict__.update(attn.__dict__, **layers)
    return attn.processor(copy, x, text, None, rotary)


def _feed_forward(ffn: Any, normed: _Input, dtype: torch.dtype) -> Tensor:
    if not _is_plain_feed_forward(ffn):
        return ffn(normed(fused.WIDE).wide)
    activation, _, last = ffn.net
    up, down = Linears(dtype, activation.proj), Linears(dtype, last)
    # A hook may have kept the output of a module that was called.
    return down(fused.gelu(up(normed(up.forms))[0], down.forms, in_place=not up.calls_modules))[0]


def _is_plain_feed_forward(ffn: Any) -> bool:
    if not is_plain(ffn, FeedForward) or len(ffn.net) != 3:
        return False
    activation, dropout, _ = ffn.net
    return is_plain(activation, GELU) and activation.approximate == "tanh" and does_nothing(dropout)
