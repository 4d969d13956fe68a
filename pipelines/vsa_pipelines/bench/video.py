"""The transformer's passes for one video of 50 guided steps, and its decoding, at real size with random weights.

`fast` differs from step to step, so all its passes are timed. The other rows time five passes and multiply.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from diffusers import AutoencoderKLWan, DiffusionPipeline
from torch import Tensor

from vsa_backend import apply_vsa
from vsa_backend.config import Step
from vsa_backend.models.patch import patch_of
from vsa_pipelines.bench import blocks
from vsa_pipelines.bench.blocks import Arguments, BlockBenchmark
from vsa_pipelines.bench.measure import Case, check, relative_error
from vsa_pipelines.console import say
from vsa_pipelines.model.caching import taylor_runs
from vsa_pipelines.model.compiling import room_for_graphs
from vsa_pipelines.model.decoding import decode_in_bf16
from vsa_pipelines.model.fp8 import multiplying_obstacle
from vsa_pipelines.model.kinds import KINDS
from vsa_pipelines.model.presets import FAST
from vsa_pipelines.model.speedups import Speedups

_STEPS = [Step(number, 50) for number in range(50)]
_BRANCHES = 2  # passes a step, with guidance
_SAMPLE = [Step(number, 5) for number in range(5)]  # one dense pass and four sparse ones, as in a video
_ALLOWED, _ALLOWED_IN_FAST = 0.05, 0.1  # relative errors; one product in FP8 has about 0.04


class _Pipeline(DiffusionPipeline):
    """A bare transformer would get no steps."""

    def __init__(self, transformer: Any) -> None:
        self.register_modules(transformer=transformer)


@dataclass(frozen=True)
class VideoBenchmark:
    """`grouped` rows have the default sparsity, with the first fifth of the steps dense."""

    name: str
    block: BlockBenchmark
    layers: int
    is_whole: bool = False  # a whole model has its dense layers, is also compiled without FP8, and decodes

    def cases(self, device: torch.device) -> Iterator[Case]:
        stock, inputs = self.block.build(self.layers, device)
        want = _denoise(stock, inputs, _SAMPLE[:1])
        del stock
        row = partial(self._case, device, want)
        yield row("stock", None, Speedups())
        yield row("grouped", {}, Speedups())
        yield row("grouped, int8", {"precision": "int8"}, Speedups())
        if obstacle := multiplying_obstacle(device):
            say(f"The rows in FP8 are left out: {obstacle}.")
        else:
            fast = replace(Speedups.of(FAST.speedups), decodes_fast=False)
            yield row("stock, cache, FP8, compiled", None, fast)
            yield row("fast", {**FAST.attention, **FAST.without_gates}, fast)
        if self.is_whole:
            yield from _decoding_cases(inputs["hidden_states"].float())
            yield row("stock, compiled", None, Speedups(compiles=True))
            yield row("grouped, compiled", {}, Speedups(compiles=True))

    def _case(
        self, device: torch.device, want: Tensor, name: str, attention: Arguments | None, speedups: Speedups
    ) -> Case:
        """Its first pass is checked against `want`, that of the stock model run eagerly."""
        torch.compiler.reset()
        model, inputs = self.block.build(self.layers, device)
        pipe, denoise = _Pipeline(model), partial(_denoise, model, inputs)
        if attention is not None:
            apply_vsa(pipe, **attention if self.is_whole else attention | {"dense_layers": 0})
        speedups.apply(pipe, KINDS["WanPipeline"], device, torch.bfloat16)

        cache = speedups.cache
        passes = _BRANCHES * sum(cache is None or taylor_runs(step, cache.value) for step in _STEPS)
        if attention is not None and cache is not None:  # each step's budget is warmed up
            timed, warm_up, scale = [step for step in _STEPS for _ in range(_BRANCHES)], _STEPS, 1.0
        else:  # a stock model is told no steps, so its cache skips none of these. Skipped passes count as free
            timed, warm_up, scale = _SAMPLE, _SAMPLE[:2], passes / len(_SAMPLE)
        error = relative_error(denoise([Step(*timed[0])]), want)
        notes = check(name, [error], _ALLOWED_IN_FAST if speedups.quantizes else _ALLOWED)
        notes |= {"layers": self.layers, "steps": len(_STEPS), "passes": passes}
        return Case(
            name, partial(denoise, timed), warm_up=partial(denoise, warm_up), scale=scale, notes=notes
        )


@torch.no_grad()
def _denoise(model: Any, inputs: Arguments, steps: Sequence[Step]) -> Tensor:
    """A pass for each entry, told what a pipeline would tell it. Returns the last one's video."""
    with room_for_graphs():
        for step in steps:
            if patch := patch_of(model):
                patch.announce(step)
            video = model(**inputs, return_dict=False)[0]
    return video


def _decoding_cases(latents: Tensor) -> Iterator[Case]:
    """The VAE decodes frame by frame, and its first three have every shape."""
    torch.manual_seed(0)
    vae = AutoencoderKLWan().to(latents.device).requires_grad_(False)
    whole, start = partial(vae.decode, latents), partial(vae.decode, latents[:, :, :3])
    want = start().sample
    yield Case("decoding", whole, warm_up=start)
    decode_in_bf16(vae)
    notes = check("decoding, fast", [relative_error(start().sample, want)], _ALLOWED_IN_FAST)
    yield Case("decoding, fast", whole, warm_up=start, notes=notes)


VIDEOS = (
    VideoBenchmark("Wan-1.3B", blocks.WAN[0], layers=30, is_whole=True),
    VideoBenchmark("Wan-14B", blocks.WAN[1], layers=2),
)
