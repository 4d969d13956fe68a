"""What a run is asked to do, and the sparsity and learning rate of each step. Steps count from 1.

The `vsa finetune` command describes each option.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from vsa_pipelines.request import Request

LEVELS = "levels"  # in place of a shift: the noise levels that the sampler visits
_LEARNING_RATES = {"full": 1e-6, "indexer": 3e-3}


@dataclass(frozen=True)
class Options:
    output: Path
    arguments: Mapping[str, Any] = field(default_factory=dict)  # the command line, recorded for --resume
    request: Request = field(default_factory=Request)  # the weights, the video, its sampling and the sparsity

    steps: int = 1000
    train: str = "lora"
    loss: str = "flow"  # "auto" is a resumed run's own, else that which suits the model
    mode: str | None = None  # None is that which suits the adapter and the recipe
    expert: str = "both"
    # None is a resumed run's own, else that of sampling, or its LEVELS.
    flow_shift: float | str | None = None
    lora_rank: int = 32
    lora_alpha: int | None = None
    ramp_fraction: float = 0.3
    prompt_dropout: float = 0.1
    seed: int = 0

    buckets: bool = True
    samples_per_prompt: int = 1
    cache_dir: Path | None = None
    validation_clips: int | None = None
    validate_every: int = 100

    learning_rate: float | None = None
    lr_scheduler: str = "constant"
    lr_warmup_steps: int = 0
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    batch_size: int = 1
    gradient_accumulation_steps: int = 1
    gradient_checkpointing: bool = True
    mixed_precision: str | None = None
    device: str | None = None
    offload: str = "auto"

    checkpoint_every: int = 250
    keep_checkpoints: int = 2
    resume: bool = False
    overwrite: bool = False
    log_every: int = 10
    report_to: Sequence[str] = ()
    sample_every: int = 250
    sample_prompts: Sequence[str] = ()

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate or _LEARNING_RATES.get(self.train, 1e-4)


@dataclass(frozen=True)
class NoiseRange:
    """Sigma is 0 for a clean video and 1 for pure noise. A shift above 1 favours noisy steps, as samplers do."""

    shift: float
    low: float = 0.0
    high: float = 1.0

    def sigma(self, share: float) -> float:
        """The one that this share of the draws stay below."""
        low, high = (_shifted(sigma, 1 / self.shift) for sigma in (self.low, self.high))
        return _shifted(low + share * (high - low), self.shift)


@dataclass(frozen=True)
class NoiseLevels:
    """A distilled model only ever meets the few sigmas of its sampler."""

    sigmas: Sequence[float]

    def sigma(self, share: float) -> float:
        return sorted(self.sigmas)[int(share * len(self.sigmas))]


def _shifted(level: float, shift: float) -> float:
    return shift * level / (1 + (shift - 1) * level)


_INCREMENT = Fraction("0.03")  # FastVideo's


@dataclass(frozen=True)
class TrainingRamp:
    """Sparsity climbs from `start` during the first `steps` steps, and is exactly `target` from then on."""

    target: float
    steps: int
    start: float = 0.0

    def sparsity(self, step: int) -> float:
        if step > self.steps:
            return self.target
        start = Fraction(str(self.start))
        levels = math.ceil((Fraction(str(self.target)) - start) / _INCREMENT)
        return float(start + levels * (step - 1) // self.steps * _INCREMENT)


def ramp_steps(options: Options) -> int:
    """The last step is always at the target. Only a model that learns to use gates has to get used to it."""
    if options.train == "indexer" or options.mode == "grouped":
        return 0
    return min(int(Fraction(str(options.ramp_fraction)) * options.steps), options.steps - 1)


def learning_rate(options: Options, step: int) -> float:
    warmup = options.lr_warmup_steps
    if step <= warmup:
        return options.peak_learning_rate * step / warmup
    if options.lr_scheduler == "cosine":
        progress = (step - 1 - warmup) / (options.steps - warmup)
        return options.peak_learning_rate * (1 + math.cos(math.pi * progress)) / 2
    return options.peak_learning_rate
