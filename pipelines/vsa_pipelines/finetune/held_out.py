"""How near the sparse model's videos are to dense ones, on prompts that it is not trained on."""

import itertools
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from vsa_backend.models._internal import without_vsa
from vsa_pipelines.comparison.quality import psnr
from vsa_pipelines.data.dataset import Dataset, Example
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.finetune.sampling import conditions_of, sampler_for, takes_part_in_sampling
from vsa_pipelines.finetune.trainer import Trainer
from vsa_pipelines.video import as_frames

FEWEST_VIDEOS, MOST_VIDEOS = 4, 32
_FIRST_SEED = 2**63  # above that of any sample that is trained on


def held_out_examples(dataset: Dataset) -> list[Example]:
    """One for each of validation's prompts that is not also in training."""
    trained = {caption for example in dataset.examples for caption in example.captions}
    by_prompt = {example.captions[0]: example for example in dataset.validation}
    return [example for prompt, example in by_prompt.items() if prompt not in trained]


def video_count(base: BaseModel, options: Options) -> int:
    """A video is made four times in all, and a step takes as long as four passes. So this adds about a tenth."""
    clips = options.steps * options.batch_size * options.gradient_accumulation_steps
    passes = base.video.steps * base.model.passes_a_step(base.video)
    return min(max(clips // (10 * passes), FEWEST_VIDEOS), MOST_VIDEOS)


def sparse_against_dense(
    trainer: Trainer, base: BaseModel, dataset: Dataset, options: Options, count: int
) -> list[float]:
    """The PSNR of each of `count` videos, with seeds of their own. Every process must call this.

    Distilling is judged against its teacher. Other training may change what the model draws, and so is judged against
    the same weights with every tile kept.
    """
    examples = held_out_examples(dataset)
    if not (examples and takes_part_in_sampling(trainer)):
        return []
    copies = {part: models.frozen_copy for part, models in trainer.experts.items() if models.frozen_copy}
    video, found = base.video_as_trained(dataset), []
    with ExitStack() as stack:
        sparse = stack.enter_context(sampler_for(trainer, base, dataset))
        dense = stack.enter_context(sampler_for(trainer, base, dataset, copies)) if copies else sparse
        for seed, example in zip(range(_FIRST_SEED, _FIRST_SEED + count), itertools.cycle(examples)):
            call = example.captions[:1], [seed], "np"
            conditions = conditions_of(base, dataset, example, video)
            with without_vsa(trainer.transformers) if options.loss == "distill" else trainer.at_sparsity(0):
                (reference,) = dense(*call, **conditions)
            (frames,) = sparse(*call, **conditions)
            found.append(psnr(as_frames(reference), as_frames(frames)))
    return found


class Gain(NamedTuple):
    """In dB. The videos before and after have the same prompts and seeds, so the error is that of their differences."""

    before: float
    after: float
    standard_error: float
    videos: int

    @classmethod
    def of(cls, before: Sequence[float], after: Sequence[float]) -> "Gain":
        gains = [late - early for early, late in zip(before, after, strict=True)]
        error = statistics.stdev(gains) / len(gains) ** 0.5
        return cls(statistics.fmean(before), statistics.fmean(after), error, len(gains))

    def __str__(self) -> str:
        gain = self.after - self.before
        if gain > 2 * self.standard_error:
            verdict = "Training brought the sparse videos nearer to the dense ones."
        elif gain < -2 * self.standard_error:
            verdict = "Training gained nothing: the sparse videos are now further from the dense ones."
        else:
            verdict = (
                "Training gained nothing that these videos show: the change is within two standard errors."
            )
        return (
            f"Sparse against dense, in {self.videos} videos of held-out prompts: {self.before:.1f} dB before "
            f"training and {self.after:.1f} dB after ({gain:+.1f} dB, standard error {self.standard_error:.1f}).\n"
            + verdict
        )
