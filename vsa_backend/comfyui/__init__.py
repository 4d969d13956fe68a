"""A ComfyUI node that runs a model's long self-attention in `grouped` mode (docs/comfyui.md).

ComfyUI is under the GPL, and nothing of it is imported here. It finds the node by its attributes, and offers every
call of attention to the function under `_OVERRIDE` in the model's "transformer_options".
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vsa_backend.attention import DENSE_WINS_BELOW, attend
from vsa_backend.config import (
    STOCK_DENSE_FRACTION,
    STOCK_DENSE_LAYERS,
    Settings,
    Step,
    budget_for,
    checked_settings,
    resolve_settings,
)
from vsa_backend.fallback import dense_warning, slow_reason_for
from vsa_backend.notices import Notices
from vsa_backend.ops.backend import BACKENDS, check_backend
from vsa_backend.ops.stages import Inputs
from vsa_backend.ops.standard_form import standard_form
from vsa_backend.precision import PRECISIONS
from vsa_backend.selection import DEFAULT_SPARSITY
from vsa_backend.tiles import Tiling

__all__ = ["NODE_CLASS_MAPPINGS"]

logger = logging.getLogger(__name__)

_OVERRIDE = "optimized_attention_override"
_FORWARD = "vsa_forward"


class VideoSparseAttention:
    """Saved workflows hold this node's name, and its inputs' names and order: add new inputs last."""

    CATEGORY = "advanced/model"
    DESCRIPTION = (
        "Makes long videos faster: each tile of similar tokens attends only to the tiles that matter to it."
    )
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        def widget(kind: Any, default: Any, tooltip: str, **limits: float) -> tuple[Any, dict[str, Any]]:
            return kind, {"default": default, "tooltip": tooltip, **limits}

        inputs = {
            "model": ("MODEL",),
            "sparsity": widget(
                "STRING", str(DEFAULT_SPARSITY), "The share of tiles dropped, or a ramp over the steps: 0.6:0.95"
            ),
            "tolerance": widget(
                "STRING", "", "If given, replaces the sparsity: each head's relative error, as 0.05 or 0.03:0.1"
            ),
            "dense_fraction": widget(
                "FLOAT", STOCK_DENSE_FRACTION, "The share of each sampler's steps, from its first, kept dense",
                min=0, max=1, step=0.01,
            ),
            "dense_layers": widget("INT", STOCK_DENSE_LAYERS, "How many first layers stay dense", min=0, max=1000),
            "precision": widget(list(PRECISIONS), "native", "int8 runs sparse attention in INT8 and FP8"),
            "backend": widget(list(BACKENDS), "auto", "auto is Triton, or dense on a GPU that cannot run it"),
            "min_tokens": widget(
                "INT", DENSE_WINS_BELOW["grouped"], "Shorter videos stay dense, which is faster for them",
                min=1, max=2**24,
            ),
        }  # fmt: skip
        return {"required": inputs}

    def patch(
        self, model: Any, *, sparsity: str, tolerance: str, min_tokens: int, **others: Any
    ) -> tuple[Any]:
        amount = _number_or_text(tolerance)
        either = {"sparsity": _number_or_text(sparsity)} if amount == "" else {"tolerance": amount}
        settings = resolve_settings(
            checked_settings(**either, **others), gated=False, indexed=False, stepped=True
        )
        check_backend(settings.backend)
        if _has_gates(getattr(model, "model", None)):
            logger.warning(
                "VideoSparseAttention: this checkpoint was trained with VSA, and the node uses neither its gates nor "
                "its tiles. To run it as it was trained, use `vsa generate` or apply_vsa."
            )

        model = model.clone()
        options = model.model_options.setdefault("transformer_options", {})
        earlier = options.get(_OVERRIDE)
        if isinstance(earlier, _Override):  # it would make our dense steps sparse
            earlier = earlier.earlier
        override = options[_OVERRIDE] = _Override(settings, min_tokens, earlier)
        # TorchCompileModel drops its graphs' guards on these options, so a graph from an earlier run would skip us.
        # So would that of a sampler without this node, which may run between now and our first forward.
        torch.compiler.reset()
        options.setdefault("wrappers", {}).setdefault("apply_model", {})[__name__] = [override.around_forward]
        return (model,)


NODE_CLASS_MAPPINGS = {"VideoSparseAttention": VideoSparseAttention}


def _has_gates(model: object) -> bool:
    """ComfyUI keeps H3's. It drops Wan's as it loads them, and logs those itself as "unet unexpected"."""
    layers = model.modules() if isinstance(model, torch.nn.Module) else ()
    return any(getattr(layer, "to_gate_compress", None) is not None for layer in layers)


def _number_or_text(value: str) -> float | str:
    """These inputs are text, so that they can hold a ramp."""
    with suppress(ValueError):
        return float(value)
    return value.strip()


@dataclass(eq=False)
class _Override:
    settings: Settings
    min_tokens: int
    earlier: Callable[..., Tensor] | None  # another node's override
    logged: set[str] = field(default_factory=set)
    notices: Notices = field(default_factory=Notices)
    has_run: bool = False

    def around_forward(self, forward: Callable[..., Tensor], *args: Any, **keywords: Any) -> Tensor:
        if not self.has_run:
            self.has_run = True
            torch.compiler.reset()
        return forward(*args, **keywords)

    @torch.compiler.disable  # or a compiled model would be compiled again for each step and layer
    def __call__(self, func: Callable[..., Tensor], *args: Any, **keywords: Any) -> Tensor:
        """`func` is ComfyUI's own attention, and the rest are its arguments."""
        out = self._sparse(*args, **keywords)
        if isinstance(out, Tensor):
            return out
        self._log_once(f"dense {out}")
        return func(*args, **keywords) if self.earlier is None else self.earlier(func, *args, **keywords)

    def _sparse(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,  # asks for sums in fp32, which ours always are
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        *,
        transformer_options: dict[str, Any],
        scale: float | None = None,
        low_precision_attention: bool = True,
        **_: Any,
    ) -> Tensor | str:
        """The result, or why the call stays dense.

        Tensors are [batch, tokens, heads * head_dim], or [batch, heads, tokens, head_dim] where a reshape is skipped.
        """
        settings, options, tokens = self.settings, transformer_options, q.shape[-2]
        keys = k.shape[-2]
        # With a guide mask, LTX attends in parts: some of the queries to all keys. The last part has no mask.
        masked = f"on {keys:,} tokens, as the call has a mask"
        if keys > tokens and (mask is not None or f"dense {masked}" in self.logged):
            return masked
        if keys != tokens:
            return "in cross-attention"
        tiling = Tiling((tokens - (text := _tokens_before_video(options, tokens)),), text, True)
        if tokens - text < self.min_tokens:
            return f"on {tokens - text:,} video tokens, as min_tokens is {self.min_tokens:,}"
        if mask is not None:
            return masked
        if k.shape != v.shape:
            return f"on {tokens:,} tokens, as k and v differ in shape"

        layer, step = _layer_and_step(options)
        if step is None:
            self._log_once(
                "no step is dense and a ramp is at its end, as the sampler does not tell its sigmas"
            )
        budget = budget_for(settings, layer, step)
        top_k = budget.top_k(tiling.video_tiles)
        if top_k == tiling.video_tiles:
            return self._why_every_tile_is_kept(layer, step)

        head_dim = q.shape[-1] if skip_reshape else q.shape[-1] // heads
        if reason := slow_reason_for(settings.backend, "grouped", q, head_dim):
            self.notices.warn(dense_warning(reason))
            return f"on {tokens:,} tokens, as the Triton kernels cannot run"

        q, k, v = (x.transpose(1, 2) if skip_reshape else x.unflatten(2, (-1, head_dim)) for x in (q, k, v))
        q, k, v = standard_form(q, k, v, scale)
        int8 = settings.precision == "int8" and low_precision_attention
        inputs = Inputs(
            q=q, k=k, v=v, text_tokens=text, text_first=True, mode="grouped", top_k=top_k,
            tolerance=budget.tolerance, int8=int8, backend=settings.backend,
        )  # fmt: skip
        out = attend(inputs).out
        amount = f"tolerance {settings.tolerance}" if settings.tolerance else f"sparsity {settings.sparsity}"
        beside = f", beside {text:,} dense tokens of text, audio and references" if text else ""
        self._log_once(f"sparse on {tokens - text:,} tokens at {amount}{' in INT8' if int8 else ''}{beside}")
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)

    def _why_every_tile_is_kept(self, layer: int, step: Step | None) -> str:
        if step is not None and self.settings.is_dense_step(step):
            return f"in the first {self.settings.dense_steps(step.total)} of {step.total} steps"
        if layer < self.settings.dense_layers:
            return f"in the first layers, as dense_layers is {self.settings.dense_layers}"
        return f"where sparsity {self.settings.sparsity} keeps every tile"

    def _log_once(self, message: str) -> None:
        if message not in self.logged:
            self.logged.add(message)
            logger.info("VideoSparseAttention: %s", message)


def _tokens_before_video(options: dict[str, Any], tokens: int) -> int:
    """Text, audio and references, where the model tells its layout."""
    if (layout := options.get("minimax_h3_layout")) is not None:
        start, stop = next((start, stop) for start, stop, kind in layout.segments if kind == "video")
        return start if stop == tokens else tokens  # H3's other calls refine the text alone
    start, stop = options.get("img_slice", (0, tokens))
    return start if stop == tokens else 0


@dataclass
class _Forward:
    """Kept in the options, which ComfyUI makes anew for each forward. Reading the step waits for the GPU."""

    sigmas: Tensor | None
    step: Step | None
    calls: int = 0


def _layer_and_step(options: dict[str, Any]) -> tuple[int, Step | None]:
    """Some models give no "block_index", so their layers are told by counting the calls of a forward."""
    forward, sigmas = options.get(_FORWARD), options.get("sigmas")
    if forward is None or forward.sigmas is not sigmas:
        forward = options[_FORWARD] = _Forward(sigmas, _step(sigmas, options.get("sample_sigmas")))
    forward.calls += 1
    return options.get("block_index", forward.calls - 1), forward.step


def _step(sigmas: Tensor | None, schedule: Tensor | None) -> Step | None:
    """Some samplers also call the model between two sigmas. That is part of the step that has begun."""
    if sigmas is None or schedule is None:
        return None
    sigma = float(sigmas.max()) * (1 - 1e-5)  # a sampler that computes a sigma may round it up
    return Step(sum(start >= sigma for start in schedule[1:-1].tolist()), len(schedule) - 1)
