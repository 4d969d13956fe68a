"""All the transformer's passes for one video, and its decoding, at real size with random weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from vsa_backend import apply_vsa
from vsa_backend.models._internal import patch_of
from vsa_pipelines.bench import blocks
from vsa_pipelines.bench.blocks import Arguments, BlockBenchmark
from vsa_pipelines.bench.measure import Case, check, relative_error

_STEPS_FOR_EACH_DENSE = 5


@dataclass(frozen=True)
class VideoBenchmark:
    """Sparse cases are `grouped` at the default sparsity, with the first fifth of the steps dense."""

    name: str
    block: BlockBenchmark
    layers: int
    steps: int = _STEPS_FOR_EACH_DENSE
    passes_a_step: int = 2  # with guidance
    is_whole: bool = False  # a whole model has its first layer dense, and decodes

    def cases(self, device: torch.device) -> Iterator[Case]:
        for compiled in False, True:
            torch.compiler.reset()
            model, inputs = self.block.build(self.layers, device)
            want = _denoise(model, inputs, [True])
            if compiled:
                model.compile_repeated_blocks(fullgraph=True)
            suffix = ", compiled" * compiled
            yield self._case(f"stock{suffix}", model, inputs, want)
            for precision, label in ("native", "grouped"), ("int8", "grouped, int8"):
                torch.compiler.reset()
                apply_vsa(model, mode="grouped", dense_layers=int(self.is_whole), precision=precision)
                yield self._case(label + suffix, model, inputs, want)
        if self.is_whole:
            decode = partial(AutoencoderKLWan().to(device).decode, inputs["hidden_states"].float())
            yield Case("decoding", decode, warm_up=decode)

    def _case(self, name: str, model: Any, inputs: Arguments, want: Tensor) -> Case:
        """Checked on a dense step, against the stock model run eagerly."""
        notes = check(name, [relative_error(_denoise(model, inputs, [True]), want)], 5e-2)
        dense_steps = self.steps // _STEPS_FOR_EACH_DENSE
        passes = [step < dense_steps for step in range(self.steps) for _ in range(self.passes_a_step)]
        return Case(
            name,
            partial(_denoise, model, inputs, passes),
            warm_up=partial(_denoise, model, inputs, [True, False]),
            notes=notes | {"layers": self.layers, "steps": self.steps},
        )


@torch.no_grad()
def _denoise(model: Any, inputs: Arguments, is_dense: list[bool]) -> Tensor:
    """A pass for each entry, told what a pipeline would tell it. Returns the last one's video."""
    for dense_step in is_dense:
        if patch := patch_of(model):
            patch.thread.running.dense_step = dense_step
        video = model(**inputs, return_dict=False)[0]
    return video


VIDEOS = (
    VideoBenchmark("Wan-1.3B", blocks.WAN[0], layers=30, steps=50, is_whole=True),
    VideoBenchmark("Wan-14B", blocks.WAN[1], layers=2),
    VideoBenchmark("MiniMax-H3", blocks.H3, layers=2, passes_a_step=1),
)
