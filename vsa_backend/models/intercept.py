"""Running a layer's stock processor, with only its call of scaled_dot_product_attention replaced."""

import copy
import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_backend.models import compat
from vsa_backend.models.families.family import Family
from vsa_backend.models.layer import Forward, PerThread, Processor, text_mask_of
from vsa_backend.models.weights.gates import GATES
from vsa_backend.models.weights.modules import head_shape
from vsa_backend.notices import Notices
from vsa_backend.ops.standard_form import standard_form
from vsa_backend.sdpa.mode import ReplacedSdpa, obstacle


class InterceptingProcessor(Processor):
    """What `apply_vsa` gives the video layers of a family that is not a `FusedFamily`. Made by `intercepting`."""

    _head_dim: int | None = None  # if the layer states it. Otherwise only its q does

    def __init__(self, stock: Any, thread: PerThread, family: Family, notices: Notices) -> None:
        super().__init__(family, notices)
        self.stock, self.thread = stock, thread
        # A copy lets another thread run the stock backend meanwhile. A user's processor may have state, so gets none.
        is_from_diffusers = type(stock).__module__.startswith("diffusers.")
        self._intercepted = compat.calling_sdpa(copy.copy(stock)) if is_from_diffusers else stock

    def __reduce__(self) -> tuple[Any, ...]:
        return intercepting, (self.stock, self.thread, self._family, self._notices), vars(self)

    def read_head_dim(self, attn: Any) -> None:
        """A registered family's layer need not have the attributes that state it."""
        with suppress(TypeError, AttributeError):
            self._head_dim = head_shape(attn)[1]

    def intercept(self, attn: Any, hidden_states: Tensor, *args: Any, **keywords: Any) -> Any:
        forward = self.thread.running.forward
        if forward is None:
            raise RuntimeError(
                f"A block of {self._family.name} ran outside a call of its transformer, so VSA has no settings for "
                "it. Call the transformer, not its forward(), and checkpoint with enable_gradient_checkpointing()"
            )
        forward = forward.in_layer()
        if self._head_dim is not None:
            forward = self._on_this_device(forward, attn, hidden_states, self._head_dim)
        if forward.baseline:
            return compat.inherit_configuration(self.stock, self)(attn, hidden_states, *args, **keywords)
        has_causal_text = self._family.leading_keys == "text"
        states = args[0] if has_causal_text else hidden_states
        states = states[None] if states.ndim == 2 else states  # one packed sequence
        replaced = _LayerSdpa(functools.partial(self._sdpa, attn, states, forward), has_causal_text)
        processor = compat.calling_sdpa(self._intercepted)
        with replaced:
            out = processor(attn, hidden_states, *args, **keywords)
        if replaced.samples == 0 and self._family.attends(keywords):
            raise RuntimeError(
                f"{type(self.stock).__name__} never called scaled_dot_product_attention, so VSA cannot make this "
                f"layer of {self._family.name} sparse. Give the layer its stock processor, then call apply_vsa"
            )
        return out

    def _sdpa(
        self,
        attn: Any,
        states: Tensor,
        forward: Forward,
        first_sample: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """From `query` on, the arguments and the result are PyTorch's: heads come before tokens."""
        family = self._family
        forward = self._on_this_device(forward, attn, query, query.shape[-1])
        if reason := obstacle(query, dropout_p, is_causal) or _other_keys(family, query, key):
            raise ValueError(f"VSA cannot make this layer of {family.name} sparse: {reason}")
        q, k, v = standard_form(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scale)
        if family.leading_keys == "text":
            q, k, v = _with_text_last(q, k, v)
        if not forward.grid:
            tokens = self._count_video_tokens(states.shape[1], q.shape[1])
            forward = forward._replace(grid=(tokens,), tokens=tokens).adapted(q.device)
            if not torch.is_grad_enabled():  # torch.compile allows no side effect in a checkpoint
                self.thread.running.video = forward.grid, q.device
        ulysses, video_tokens = self._ulysses(forward), forward.tokens
        if ulysses is None:
            self._check_lengths(states.shape[1], q.shape[1], video_tokens)
        text_mask = text_mask_of(family, attn_mask, len(q), video_tokens, q.shape[1] - video_tokens)
        tensors = [q, k, v]
        if forward.mode == "vsa":
            tensors.append(self._gate(attn, states[first_sample : first_sample + len(q)], q))
        out = self._attention(family, attn, forward, ulysses, text_mask, tensors)
        return out[:, : query.shape[2]].transpose(1, 2)

    def _count_video_tokens(self, inputs: int, queries: int) -> int:
        """Where the family states no grid, the video is the layer's first input."""
        if self._family.text and inputs == queries:
            raise ValueError(
                f"A layer of {self._family.name} attends over its first input alone, so VSA cannot tell the text "
                "in it from the video. Its Family must have a `grid`, which may return just (video tokens,)"
            )
        return inputs

    def _check_lengths(self, inputs: int, queries: int, video_tokens: int) -> None:
        has_room = queries >= video_tokens if self._family.text else queries == video_tokens
        has_sound = self._family.leading_keys == "text" and inputs > video_tokens
        if not has_room or not (has_sound or inputs in (video_tokens, queries)):
            raise ValueError(
                f"{self._family.name} should have {video_tokens} video tokens, but a layer got {inputs} tokens and "
                f"attends over {queries}. Its Family must give the right `grid`, and `text` if others join them"
            )

    def _gate(self, attn: Any, states: Tensor, q: Tensor) -> Tensor:
        """Shaped like q, with zeros for text that the layer took as a second input."""
        gate, text = getattr(attn, GATES.attribute)(states).to(q.dtype), q.shape[1] - states.shape[1]
        if text > 0:
            gate = F.pad(gate, (0, 0, text, 0) if self._family.text == "first" else (0, 0, 0, text))
        return gate.unflatten(2, q.shape[2:])


def intercepting(stock: Any, thread: PerThread, family: Family, notices: Notices) -> InterceptingProcessor:
    return _with_signature_of(stock.__class__)(stock, thread, family, notices)


@functools.cache
def _with_signature_of(stock_class: Any) -> Any:
    """diffusers' layers drop every keyword that their processor's signature does not name."""

    @functools.wraps(stock_class.__call__)
    def call(self: InterceptingProcessor, *args: Any, **keywords: Any) -> Any:
        return self.intercept(*args, **keywords)

    return type(InterceptingProcessor.__name__, (InterceptingProcessor,), {"__call__": call})


def _with_text_last(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The text's keys join any sound, behind the video. The op wants a query for each, so those are zeros."""
    text = k.shape[1] - q.shape[1]
    return F.pad(q, (0, 0, 0, 0, 0, text)), k.roll(-text, 1), v.roll(-text, 1)


def _other_keys(family: Family, query: Tensor, key: Tensor) -> str | None:
    if family.leading_keys is None and query.shape[2] != key.shape[2]:
        return f"it is not self-attention over one sequence (q is {tuple(query.shape)}, k {tuple(key.shape)})"
    return None


class _LayerSdpa(ReplacedSdpa):
    def __init__(self, attend: Callable[..., Tensor], has_causal_text: bool) -> None:
        super().__init__()
        self.attend, self.has_causal_text = attend, has_causal_text
        self.samples = 0  # attended so far: Mochi makes a call for each

    def sdpa(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.has_causal_text and kwargs.get("is_causal"):
            return F.scaled_dot_product_attention(*args, **kwargs)
        out = self.attend(self.samples, *args, **kwargs)
        self.samples += len(out)
        return out
