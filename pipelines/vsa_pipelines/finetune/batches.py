"""What each step trains on, and the fixed batches of validation.

Every random draw follows from the seed, the step and the place in the global batch. So a resumed run needs no
stored random state, and it makes no difference how a batch is split over processes and accumulation.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from vsa_pipelines.data.dataset import Dataset, Entry, Example, example_order
from vsa_pipelines.finetune.options import NoiseLevels, NoiseRange, Options
from vsa_pipelines.model.families.training import Training

NO_PROMPT = ""
_VALIDATION_SHARES = (0.125, 0.375, 0.625, 0.875)  # of the range of noise


@dataclass(frozen=True)
class Batch:
    clip: Entry  # each with a batch axis
    noise: Tensor  # like the latents
    sigma: Tensor  # [batch]
    text: dict[str, Tensor]

    @property
    def latents(self) -> Tensor:
        """[batch, channels, frames, height, width], fp32."""
        return self.clip["value"]

    @cached_property
    def noisy(self) -> Tensor:
        return torch.lerp(self.latents, self.noise, self.sigma.view(-1, 1, 1, 1, 1))


BatchByExpert = dict[str, Batch]  # by transformer: the same clips and noise, at a sigma in its range


@dataclass(frozen=True)
class _Draw:
    example: Example
    caption: str
    share: float  # of the range of noise
    noise_seed: int


@dataclass(frozen=True)
class Batches:
    dataset: Dataset
    family: Training
    text_length: int | None
    ranges: Mapping[str, NoiseRange | NoiseLevels]
    device: torch.device

    def steps(
        self, options: Options, first: int, rank: int = 0, processes: int = 1
    ) -> Iterator[list[BatchByExpert]]:
        """For each step from `first` on, this process's batches: one for each accumulation step."""
        size, own = options.batch_size, options.batch_size * options.gradient_accumulation_steps
        order = enumerate(example_order(self.dataset.examples, own * processes, options.seed), 1)
        for step, examples in itertools.islice(order, first - 1, None):
            random = np.random.default_rng([options.seed, step])
            draws = [_draw(example, random, options.prompt_dropout) for example in examples][own * rank :]
            yield [self._assemble(draws[start : start + size]) for start in range(0, own, size)]

    def validation(self) -> Iterator[BatchByExpert]:
        """The same each time, in every run."""
        for seed, (example, share) in enumerate(
            itertools.product(self.dataset.validation, _VALIDATION_SHARES)
        ):
            yield self._assemble([_Draw(example, example.captions[0], share, seed)])

    def _assemble(self, draws: Sequence[_Draw]) -> BatchByExpert:
        entries = [self.dataset.cache.read(draw.example.latents) for draw in draws]
        clip = {name: self._send(torch.stack([entry[name] for entry in entries])) for name in entries[0]}
        text = self.family.text(
            self.dataset.texts.entries([draw.caption for draw in draws]), self.text_length
        )
        text = {name: self._send(tensor) for name, tensor in text.items()}
        noise, generator = torch.empty_like(clip["value"]), torch.Generator(self.device)
        for sample, draw in zip(noise, draws, strict=True):
            sample.normal_(generator=generator.manual_seed(draw.noise_seed))
        return {
            part: Batch(
                clip, noise, self._send(torch.tensor([levels.sigma(draw.share) for draw in draws])), text
            )
            for part, levels in self.ranges.items()
        }

    def _send(self, tensor: Tensor) -> Tensor:
        """A copy from pageable memory would wait for the GPU to finish the previous step."""
        return (
            tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor
        )


def _draw(example: Example, random: np.random.Generator, prompt_dropout: float) -> _Draw:
    share, drop, choice, noise = random.random(4).tolist()
    caption = NO_PROMPT if drop < prompt_dropout else example.captions[int(choice * len(example.captions))]
    return _Draw(example, caption, share, int(noise * 2**53))
