"""What each step trains on.

Every random draw follows from the seed, the step and the place in the global batch. So a resumed run needs no
stored random state, and it makes no difference how a batch is split over processes and accumulation.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from accelerate import Accelerator

from vsa_pipelines.data.dataset import Dataset, Example, example_order
from vsa_pipelines.finetune.options import Options

NO_PROMPT = ""


@dataclass(frozen=True)
class Batch:
    latents: torch.Tensor  # [batch, channels, frames, height, width], fp32
    noise: torch.Tensor  # like latents
    sigma: torch.Tensor  # [batch]: 0 is clean, 1 is pure noise
    text: torch.Tensor  # [batch, text_length, dim]

    @cached_property
    def noisy(self) -> torch.Tensor:
        return torch.lerp(self.latents, self.noise, self.sigma.view(-1, 1, 1, 1, 1))


@dataclass(frozen=True)
class _Draw:
    example: Example
    caption: str
    sigma: float
    noise_seed: int


def step_batches(
    dataset: Dataset, options: Options, shift: float, accelerator: Accelerator, first_step: int
) -> Iterator[list[Batch]]:
    """For each step from `first_step` on, this process's batches: one for each accumulation step."""
    share = options.batch_size * options.gradient_accumulation_steps
    order = enumerate(example_order(dataset.examples, share * accelerator.num_processes, options.seed), 1)
    for step, examples in itertools.islice(order, first_step - 1, None):
        random = np.random.default_rng([options.seed, step])
        draws = [_draw(example, random, shift, options.prompt_dropout) for example in examples]
        mine = draws[share * accelerator.process_index :][:share]
        yield [
            _assemble(dataset, mine[start : start + options.batch_size], accelerator.device)
            for start in range(0, share, options.batch_size)
        ]


def _draw(example: Example, random: np.random.Generator, shift: float, prompt_dropout: float) -> _Draw:
    level, drop, choice, noise = random.random(4).tolist()
    caption = NO_PROMPT if drop < prompt_dropout else example.captions[int(choice * len(example.captions))]
    sigma = shift * level / (1 + (shift - 1) * level)  # spread as the model's sampler spreads its steps
    return _Draw(example, caption, sigma, int(noise * 2**53))


def _assemble(dataset: Dataset, draws: list[_Draw], device: torch.device) -> Batch:
    latents = _send(torch.stack([dataset.cache.read(draw.example.latents) for draw in draws]), device)
    text = _send(torch.stack([dataset.texts.embedding(draw.caption) for draw in draws]), device)
    sigma = _send(torch.tensor([draw.sigma for draw in draws]), device)
    noise = torch.empty_like(latents)
    generator = torch.Generator(device)
    for sample, draw in zip(noise, draws, strict=True):
        sample.normal_(generator=generator.manual_seed(draw.noise_seed))
    return Batch(latents, noise, sigma, text)


def _send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory would wait for the GPU to finish the previous step."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
