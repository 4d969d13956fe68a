"""The attention processor."""

import math
from typing import Any, NamedTuple

from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from vsa_backend.attention import DENSE_WINS_BELOW, attend, key_mask
from vsa_backend.config import read_mode, read_sparsity, resolve_mode
from vsa_backend.models.families import family_of_layer, stock_processor_of
from vsa_backend.models.families.family import Family, Inputs
from vsa_backend.models.gates import GATE
from vsa_backend.models.grid import GridReader, refuse_shard
from vsa_backend.models.indexers import INDEXER, selector_of
from vsa_backend.models.notices import Notices, ShortSequenceWarning
from vsa_backend.models.plan import Plan, detach_plan
from vsa_backend.models.projections import project_gate, project_out, project_qkv, text_mask_of
from vsa_backend.models.ulysses import Ulysses, context_parallel_config
from vsa_backend.models.views import LayerView, Watcher
from vsa_backend.ops.backend import check_backend
from vsa_backend.sparsity import DEFAULT_SPARSITY, kept_tiles
from vsa_backend.tiles import Shape, Tiling

_BARE = (
    "VSAAttnProcessor on its own makes every step and layer sparse. Only apply_vsa(pipe) adds the dense "
    "first steps that stock weights need, and loads a checkpoint's gates."
)
_SHORT = (
    "This video has fewer than {:,} tokens, and at that size dense attention is faster "
    "than VSA. Sparsity pays on longer or larger videos."
)


class _Call(NamedTuple):
    """What one layer runs with in one forward."""

    grid: Shape
    kept: int
    mode: str
    backend: str
    first_head: int = 0  # of those that this rank attends with


class VSAAttnProcessor:
    """Video Sparse Attention for `transformer.set_attn_processor(...)`.

    Cross-attention and text layers that are given this processor behave as stock.

    Args:
        sparsity: The share of key tiles that each query tile drops, at least 0 and below 1.
        mode: "vsa" for weights trained with VSA, "grouped" for stock weights, "pooled", or "auto", which is
            "vsa" where the layer has a gate, "pooled" where it has an indexer, and otherwise "grouped".
        backend: "triton", "torch", or "auto" for Triton wherever its kernels cover the input.
    """

    # diffusers' set_attention_backend and enable_parallelism write these.
    _attention_backend: Any = None
    _parallel_config: Any = None

    # apply_vsa writes these: the layer's family, and which of a plan's tile counts is the layer's.
    _family: Family | None = None
    _slot: int | None = None

    _watcher: Watcher | None = None  # watch_layers writes this

    def __init__(
        self, *, sparsity: float = DEFAULT_SPARSITY, mode: str = "auto", backend: str = "auto"
    ) -> None:
        check_backend(backend)
        self.sparsity = read_sparsity(sparsity)
        self.mode = read_mode(mode)
        self.backend = backend
        self._read_grid = GridReader()
        self._notices = Notices()

    def __repr__(self) -> str:
        return f"VSAAttnProcessor(sparsity={self.sparsity}, mode={self.mode!r}, backend={self.backend!r})"

    def __call__(
        self,
        attn: nn.Module,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,  # diffusers passes it only to a parameter of this name
    ) -> Tensor | tuple[Tensor, Tensor]:
        rotary, plan = detach_plan(image_rotary_emb)
        inputs = Inputs(hidden_states, encoder_hidden_states, attention_mask, rotary)
        family = self._family or family_of_layer(attn, inputs)
        if family is None:
            return self._run_stock(stock_processor_of(attn, inputs), attn, inputs)
        if plan is not None and plan.baseline:
            return self._run_stock(family.stock_processor, attn, inputs)
        return self._run_layer(family, attn, inputs, self._settings(attn, inputs, plan))

    def _run_stock(self, processor_class: type, attn: nn.Module, inputs: Inputs) -> Any:
        processor = processor_class()
        processor._attention_backend = self._attention_backend
        processor._parallel_config = self._parallel_config
        return processor(attn, *inputs)

    def _settings(self, attn: nn.Module, inputs: Inputs, plan: Plan | None) -> _Call:
        if plan is None:
            self._notices.warn(_BARE)
        if plan is None or self._slot is None:  # set by hand, so its own settings are the last word
            mode = resolve_mode(self.mode, gated=hasattr(attn, GATE), indexed=hasattr(attn, INDEXER))
            grid, backend = self._own_grid(inputs, plan, mode), self.backend
            kept = kept_tiles(self.sparsity, Tiling(grid).in_mode(mode).video_tiles)
        else:
            grid, kept, mode, backend = plan.grid, plan.kept[self._slot], plan.mode, plan.backend
        tiles = Tiling(grid).in_mode(mode).video_tiles
        if kept < tiles and math.prod(grid) < DENSE_WINS_BELOW[mode]:
            self._notices.warn(_SHORT.format(DENSE_WINS_BELOW[mode]), ShortSequenceWarning)
        return _Call(grid, tiles if plan is not None and plan.dense_step else kept, mode, backend)

    def _own_grid(self, inputs: Inputs, plan: Plan | None, mode: str) -> Shape:
        if plan is not None and (mode == "grouped" or not Tiling(plan.grid).is_flat):
            return plan.grid
        if mode != "grouped":
            return self._read_grid(inputs.rotary)
        if inputs.rotary is not None:
            refuse_shard(inputs.rotary[0])
        return (inputs.video.shape[1],)

    def _run_layer(self, family: Family, attn: nn.Module, inputs: Inputs, call: _Call) -> Any:
        parallel = context_parallel_config(self)
        ulysses = None if parallel is None else Ulysses(parallel, math.prod(call.grid))
        _check_tokens(call.grid, inputs.video.shape[1], ulysses)
        text_mask = text_mask_of(family, inputs)

        tensors = project_qkv(family, attn, inputs, call.backend)
        if call.mode == "vsa" and hasattr(attn, GATE):
            tensors.append(project_gate(family, attn, inputs))
        if ulysses is None:
            out = self._attend(family, attn, call, text_mask, *tensors)
        else:
            call = call._replace(first_head=ulysses.rank * tensors[0].shape[2] // ulysses.ranks)
            out = ulysses.gather_heads(
                self._attend(family, attn, call, text_mask, *map(ulysses.gather_tokens, tensors))
            )
        return project_out(family, attn, out, inputs.video.shape[1])

    def _attend(
        self,
        family: Family,
        attn: nn.Module,
        call: _Call,
        text_mask: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        gate: Tensor | None = None,
    ) -> Tensor:
        tiling = Tiling(call.grid, q.shape[1] - math.prod(call.grid), family.text == "first").in_mode(
            call.mode
        )
        select = selector_of(attn, call.first_head)
        if self._watcher is not None:  # under autocast, q and k may still be wider than v
            self._watcher(
                LayerView(
                    attn, q.to(v.dtype), k.to(v.dtype), tiling, text_mask, call.mode, call.backend, select
                )
            )
        if call.kept == tiling.video_tiles and gate is None:
            mask = key_mask(tiling, text_mask)
            return dispatch_attention_fn(q, k, v, attn_mask=mask, backend=self._attention_backend)
        return attend(
            q,
            k,
            v,
            None if tiling.is_flat else tiling.grid,
            sparsity=None,
            top_k=call.kept,
            gate=gate,
            mode=call.mode,
            backend=call.backend,
            text_tokens=tiling.text_tokens,
            text_first=tiling.text_first,
            text_mask=text_mask,
            select=select,
        )


def _check_tokens(grid: Shape, tokens: int, ulysses: Ulysses | None) -> None:
    expected = math.prod(grid) if ulysses is None else ulysses.share
    if tokens != expected:
        raise ValueError(
            f"The grid {'x'.join(map(str, grid))} gives this layer {expected} video tokens, but it got "
            f"{tokens}. If the processor was set after enable_parallelism, call apply_vsa(pipe) instead"
        )
