"""The oracle in the place of a stock model's video attention. The stock processors do all the rest."""

import contextlib
import math
import re
from unittest import mock

import torch
import torch.nn.functional as F

from tests import oracle
from vsa_backend.attention import prepared
from vsa_backend.ops.stages import Inputs, selection_of

VIDEO_LAYER = re.compile(
    r"(blocks|layers|vace_blocks|(single_|visual_)?transformer_blocks)\.\d+\."
    r"(attn1?|self_attn|(video_dec_block\.)?self_attention)"
)


@contextlib.contextmanager
def oracle_attention(model, grid, kept, mode, gates=None, text_first=False, segments=None):
    """`kept` is a mask or a number of tiles, or a list of those by layer; `gates` is from `gate_parameters`."""
    layers = {name: module for name, module in model.named_modules() if VIDEO_LAYER.fullmatch(name)}
    kept = dict(zip(layers, kept if isinstance(kept, list) else [kept] * len(layers), strict=True))
    text_first = text_first or type(model).__name__.startswith("CogVideoX")
    is_cosmos3 = type(model).__name__.startswith("Cosmos3")
    stock_sdpa, entered = F.scaled_dot_product_attention, []

    def sdpa(query, key, value, attn_mask=None, **options):
        if not entered or options.get("is_causal"):
            return stock_sdpa(query, key, value, attn_mask=attn_mask, **options)
        name, states = entered.pop()
        if len(states) > len(query):  # Mochi attends one sample at a time
            entered.append((name, states[len(query) :]))
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        if is_cosmos3:  # its text has keys in front and no queries: any will do
            words = k.shape[1] - q.shape[1]
            q, k, v = (
                torch.cat(x, 1) for x in ((q, q[:, :words]), *((y[:, words:], y[:, :words]) for y in (k, v)))
            )
        text, gate = q.shape[1] - math.prod(grid), None
        if gates:
            weight, bias = (gates.get(f"{name}.to_gate_compress.{part}") for part in ("weight", "bias"))
            gate, missing = F.linear(states[: len(q)], weight, bias), q.shape[1] - states.shape[1]
            gate = F.pad(gate, (0, 0, missing, 0) if text_first else (0, 0, 0, missing)).view_as(q)
        mask = None if attn_mask is None else attn_mask[:, 0, 0].narrow(1, 0 if text_first else -text, text)
        options = {"text_first": text_first, "text_mask": mask}
        if mode == "grouped":
            video = [x.narrow(1, text if text_first else 0, x.shape[1] - text) for x in (q, k, v)]
            x = prepared(Inputs(*video, mode=mode, top_k=kept[name]))
            mask = selection_of(x).to_mask()
            out = oracle.grouped_attention(q, k, v, x.order, mask, key_order=x.key_order, **options)
        else:
            out = oracle.attention(
                q,
                k,
                v,
                grid,
                kept[name],
                gate=gate,
                mode=mode,
                coarse_segments=segments if gates else None,
                **options,
            )
        return out[:, : query.shape[2]].to(query.dtype).transpose(1, 2)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", sdpa))
        for name, layer in layers.items():

            def enter(_, args, kwargs, name=name):
                states = args[1 if is_cosmos3 else 0] if args else kwargs["hidden_states"]
                entered.append((name, states[None] if states.ndim == 2 else states))

            stack.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(
                layer.register_forward_hook(lambda *_: entered.clear())
            )  # a cache may skip it
        yield
