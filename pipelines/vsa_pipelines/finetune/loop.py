"""The steps of a run, and the validation, checkpoints and samples between them."""

from dataclasses import replace
from functools import partial

from vsa_backend import apply_vsa
from vsa_backend.models import settings_of
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.batches import Batches
from vsa_pipelines.finetune.checkpoints import State, save_checkpoint
from vsa_pipelines.finetune.options import Options, TrainingRamp, learning_rate
from vsa_pipelines.finetune.output import Output, save_adapter_files, save_samples
from vsa_pipelines.finetune.progress import Diverged, Progress, tell
from vsa_pipelines.finetune.stopping import StopRequest, exit_for
from vsa_pipelines.finetune.trainer import Trainer
from vsa_pipelines.machine import release_memory


class Loop:
    """Every process makes the same calls."""

    def __init__(
        self, trainer: Trainer, base: BaseModel, batches: Batches, options: Options, start: State
    ) -> None:
        self._trainer, self._base, self._batches = trainer, base, batches
        self._options, self._start = options, start
        self._ramp = TrainingRamp(base.sparsity, start.ramp_steps, base.trained_sparsity(trainer.experts))
        self._progress = Progress(trainer.accelerator, options.output, start.step, options.steps)

    def run(self, stop: StopRequest) -> None:
        options, accelerator, first = self._options, self._trainer.accelerator, self._start.step + 1
        self._set_sparsity(self._ramp.sparsity(min(first, options.steps)))
        batches = self._batches.steps(options, first, accelerator.process_index, accelerator.num_processes)
        with self._progress.bar:
            before = self._before_training(stop) if first == 1 else {}
            for step in range(first, options.steps + 1):
                sparsity, rate = self._ramp.sparsity(step), learning_rate(options, step)
                self._set_sparsity(sparsity)
                result = self._trainer.step(next(batches), rate)
                self._progress.record(step, result, sparsity=sparsity, learning_rate=rate, **before)
                before = {}
                self._after(step, stop)

    def _before_training(self, stop: StopRequest) -> dict[str, float]:
        validation = self._validation("validation_loss_before")
        if self._options.sample_every:
            self._sample(0, stop)
        self._progress.restart_clock()
        return validation

    def _after(self, step: int, stop: StopRequest) -> None:
        options, progress, signal = self._options, self._progress, stop.agreed()
        last = step == options.steps
        validating, sampling, saving = (
            every > 0 and (last or step % every == 0)
            for every in (options.validate_every, options.sample_every, options.checkpoint_every)
        )
        pausing = last or signal or validating or sampling or saving
        if pausing or step == self._start.step + 1 or step % options.log_every == 0:
            progress.flush(
                partial(self._validation, "validation_loss") if validating and not signal else dict
            )
        if not pausing:
            return
        if not self._trainer.weights_are_finite():
            raise Diverged(f"the weights were not finite after step {step}")
        if saving:
            self._save(step)
        if sampling and not signal:
            self._sample(step, stop)
        if (signal := stop.agreed()) and not last:
            if options.checkpoint_every and not saving:
                self._save(step)
            kept = (
                "Continue with --resume"
                if options.checkpoint_every
                else "With --checkpoint-every 0, nothing was saved"
            )
            tell(self._trainer.accelerator, f"Stopped after step {step}. {kept}.")
            self._trainer.accelerator.wait_for_everyone()
            raise exit_for(signal)
        progress.plot()
        progress.restart_clock()

    def _set_sparsity(self, sparsity: float) -> None:
        if any(settings_of(model).sparsity != sparsity for model in self._trainer.transformers.values()):
            apply_vsa(self._trainer.transformers, sparsity=sparsity)

    def _validation(self, name: str) -> dict[str, float]:
        """At the final sparsity, so that a ramp does not hide the trend."""
        if not (self._batches.dataset.validation and self._options.validate_every):
            return {}
        now = settings_of(self._trainer.transformers).sparsity
        self._set_sparsity(self._ramp.target)
        loss = self._trainer.validation_loss(self._batches.validation())
        self._set_sparsity(now)  # type: ignore[arg-type]
        return {name: loss}

    def _save(self, step: int) -> None:
        trainer, options = self._trainer, self._options
        adapter = partial(save_adapter_files, trainer, self._base, self._batches.dataset, options)
        state = replace(self._start, step=step)
        folder, base_name = Output(options).checkpoints, self._base.shareable_name
        save_checkpoint(folder, trainer, state, base_name, options.keep_checkpoints, adapter)

    def _sample(self, step: int, stop: StopRequest) -> None:
        with stop.abandoning(self._trainer.transformers.values()):
            save_samples(self._trainer, self._base, self._batches.dataset, self._options, step)
        release_memory()
