"""All the transformer's passes for one video, and its decoding, at real size with random weights."""

from collections.abc import Iterator
from dataclasses import dataclass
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

_STEPS = 5  # the fewest of which a fifth is a whole step
_DENSE, _SPARSE = Step(0, _STEPS), Step(1, _STEPS)


class _Pipeline(DiffusionPipeline):
    """A bare transformer would get no dense steps."""

    def __init__(self, transformer: Any) -> None:
        self.register_modules(transformer=transformer)


@dataclass(frozen=True)
class VideoBenchmark:
    """Sparse cases are `grouped` at the default sparsity, with the first fifth of the steps dense."""

    name: str
    block: BlockBenchmark
    layers: int
    steps: int = _STEPS
    passes_a_step: int = 2  # with guidance
    is_whole: bool = False  # a whole model has its first layer dense, and decodes

    def cases(self, device: torch.device) -> Iterator[Case]:
        for compiled in False, True:
            torch.compiler.reset()
            model, inputs = self.block.build(self.layers, device)
            want = _denoise(model, inputs, [_DENSE])
            if compiled:
                model.compile_repeated_blocks(fullgraph=True)
            suffix = ", compiled" * compiled
            yield self._case(f"stock{suffix}", model, inputs, want)
            for precision, label in ("native", "grouped"), ("int8", "grouped, int8"):
                torch.compiler.reset()
                apply_vsa(
                    _Pipeline(model), mode="grouped", dense_layers=int(self.is_whole), precision=precision
                )
                yield self._case(label + suffix, model, inputs, want)
        if self.is_whole:
            decode = partial(AutoencoderKLWan().to(device).decode, inputs["hidden_states"].float())
            yield Case("decoding", decode, warm_up=decode)

    def _case(self, name: str, model: Any, inputs: Arguments, want: Tensor) -> Case:
        """Checked on a dense step, against the stock model run eagerly."""
        notes = check(name, [relative_error(_denoise(model, inputs, [_DENSE]), want)], 5e-2)
        passes = [Step(step, self.steps) for step in range(self.steps) for _ in range(self.passes_a_step)]
        return Case(
            name,
            partial(_denoise, model, inputs, passes),
            warm_up=partial(_denoise, model, inputs, [_DENSE, _SPARSE]),
            notes=notes | {"layers": self.layers, "steps": self.steps},
        )


@torch.no_grad()
def _denoise(model: Any, inputs: Arguments, steps: list[Step]) -> Tensor:
    """A pass for each entry, told what a pipeline would tell it. Returns the last one's video."""
    for step in steps:
        if patch := patch_of(model):
            patch.announce(step)
        video = model(**inputs, return_dict=False)[0]
    return video


VIDEOS = (
    VideoBenchmark("Wan-1.3B", blocks.WAN[0], layers=30, steps=50, is_whole=True),
    VideoBenchmark("Wan-14B", blocks.WAN[1], layers=2),
    VideoBenchmark("MiniMax-H3", blocks.H3, layers=2, passes_a_step=1),
)
