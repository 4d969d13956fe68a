"""The transformer's passes for one video of 50 guided steps, and its decoding, at real size with random weights.

`fast` differs from step to step, so all its passes are timed. The other rows time five passes and multiply.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import AutoencoderKLWan, DiffusionPipeline
from torch import Tensor

from vsa_backend import remove_vsa
from vsa_backend.config import Step
from vsa_pipelines.bench import blocks
from vsa_pipelines.bench.blocks import Arguments, BlockBenchmark
from vsa_pipelines.bench.measure import Case, check, relative_error
from vsa_pipelines.console import say
from vsa_pipelines.presets import FAST
from vsa_pipelines.speedups.applying import apply_preset
from vsa_pipelines.speedups.cache import Cache, taylor_runs
from vsa_pipelines.speedups.decode import fuse_decoder
from vsa_pipelines.speedups.quantize import multiplying_obstacle

_STEPS = 50
_BRANCHES = 2  # passes a step, with guidance
_SAMPLE = 5  # one dense pass and four sparse ones, as in a video
_ALLOWED, _ALLOWED_IN_FAST = 0.05, 0.1  # relative errors; one product in FP8 has about 0.04


class _Pipeline(DiffusionPipeline):
    """A denoising loop with nothing in it but the transformer."""

    scheduler = None

    def __init__(self, transformer: Any) -> None:
        self.register_modules(transformer=transformer)
        self.set_progress_bar_config(disable=True)

    @torch.no_grad()
    def __call__(self, inputs: Arguments, steps: int, branches: int = 1, stop: int | None = None) -> Tensor:
        """The last pass's video, after all the steps or the first `stop`."""
        with self.progress_bar(total=steps) as bar:
            for _ in range(stop or steps):
                videos = [self.transformer(**inputs, return_dict=False)[0] for _ in range(branches)]
                bar.update()
        return videos[-1]


@dataclass(frozen=True)
class VideoBenchmark:
    """`grouped` rows have the default sparsity, with the first fifth of the steps dense."""

    name: str
    block: BlockBenchmark
    layers: int
    is_whole: bool = False  # a whole model has its dense layers, is also compiled without FP8, and decodes

    def cases(self, device: torch.device) -> Iterator[Case]:
        stock, inputs = self.block.build(self.layers, device)
        want = _Pipeline(stock)(inputs, 1)
        del stock
        row = partial(self._case, device, want)
        yield row("stock", is_sparse=False)
        yield row("grouped")
        yield row("grouped, int8", precision="int8")
        if obstacle := multiplying_obstacle(device):
            say(f"The rows in FP8 are left out: {obstacle}.")
        else:
            # As options, so that one which cannot work is an error, and is not left out of the time.
            speedups: Arguments = {"cache": FAST.request.speedups.cache, "quantize": "fp8"}
            yield row("stock, cache, FP8, compiled", is_sparse=False, compile=True, **speedups)
            yield row("fast, stock attention", is_sparse=False, preset="fast", decode="native", **speedups)
            yield row("fast", preset="fast", decode="native", **speedups)
        if self.is_whole:
            yield from _decoding_cases(inputs["hidden_states"].float())
            yield row("stock, compiled", is_sparse=False, compile=True)
            yield row("grouped, compiled", compile=True)

    def _case(
        self,
        device: torch.device,
        want: Tensor,
        name: str,
        is_sparse: bool = True,
        preset: str | None = None,
        **options: Any,
    ) -> Case:
        """`options` are `apply_preset`'s. The first pass is checked against `want`, that of the stock model."""
        torch.compiler.reset()
        model, inputs = self.block.build(self.layers, device)
        pipe, dense_layers = _Pipeline(model), None if self.is_whole else 0
        chosen = apply_preset(pipe, preset, **options, dense_layers=dense_layers, device=device).chosen
        if not is_sparse:
            remove_vsa(pipe)
        cache, steps = chosen.get("cache"), [Step(number, _STEPS) for number in range(_STEPS)]
        passes = _BRANCHES * sum(
            not isinstance(cache, Cache) or taylor_runs(step, cache.limit) for step in steps
        )
        if is_sparse and cache is not None:  # each step's budget is warmed up
            total, scale = _STEPS, 1.0
            timed, warm_up = partial(pipe, inputs, total, _BRANCHES), partial(pipe, inputs, total)
        else:  # a stock model is told no steps, so its cache skips none of these. Skipped passes count as free
            total, scale = _SAMPLE, passes / _SAMPLE
            timed, warm_up = partial(pipe, inputs, total), partial(pipe, inputs, total, stop=2)
        error = relative_error(pipe(inputs, total, stop=1), want)
        notes = check(name, [error], _ALLOWED_IN_FAST if "quantize" in chosen else _ALLOWED)
        notes |= {"layers": self.layers, "steps": _STEPS, "passes": passes}
        return Case(name, timed, warm_up=warm_up, scale=scale, notes=notes)


def _decoding_cases(latents: Tensor) -> Iterator[Case]:
    """The VAE decodes frame by frame, and its first three have every shape."""
    torch.manual_seed(0)
    vae = AutoencoderKLWan().to(latents.device).requires_grad_(False)
    whole, start = partial(vae.decode, latents), partial(vae.decode, latents[:, :, :3])
    want = start().sample
    yield Case("decoding", whole, warm_up=start)
    fuse_decoder(SimpleNamespace(vae=vae))
    notes = check("decoding, fast", [relative_error(start().sample, want)], _ALLOWED_IN_FAST)
    yield Case("decoding, fast", whole, warm_up=start, notes=notes)


VIDEOS = (
    VideoBenchmark("Wan-1.3B", blocks.WAN[0], layers=30, is_whole=True),
    VideoBenchmark("Wan-14B", blocks.WAN[1], layers=2),
)
