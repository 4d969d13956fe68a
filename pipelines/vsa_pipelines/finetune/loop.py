"""The steps of a run, and the validation, checkpoints and samples between them."""

from dataclasses import replace
from functools import partial

from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.batches import Batches
from vsa_pipelines.finetune.checkpoints import State, save_checkpoint
from vsa_pipelines.finetune.held_out import Gain, held_out_examples, sparse_against_dense, video_count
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
        self._trainer.set_sparsity(self._ramp.sparsity(min(first, options.steps)))
        batches = self._batches.steps(options, first, accelerator.process_index, accelerator.num_processes)
        with self._progress.bar:
            before = self._before_training(stop) if first == 1 else {}
            for step in range(first, options.steps + 1):
                sparsity, rate = self._ramp.sparsity(step), learning_rate(options, step)
                self._trainer.set_sparsity(sparsity)
                result = self._trainer.step(next(batches), rate)
                self._progress.record(step, result, sparsity=sparsity, learning_rate=rate, **before)
                before = {}
                self._after(step, stop)

    def _before_training(self, stop: StopRequest) -> dict[str, float]:
        validation = self._validation("validation_loss_before")
        if self._options.sample_every:
            self._sample(0, stop)
        if self._options.validate_every and held_out_examples(self._batches.dataset):
            count = video_count(self._base, self._options)
            tell(
                self._trainer.accelerator,
                f"Comparing {count} sparse videos with dense ones, now and at the end.",
            )
            self._start = replace(self._start, psnr_before=self._against_dense(count, stop))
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

    def _validation(self, name: str) -> dict[str, float]:
        """At the final sparsity, so that a ramp does not hide the trend."""
        if not (self._batches.dataset.validation and self._options.validate_every):
            return {}
        with self._trainer.at_sparsity(self._ramp.target):
            return {name: self._trainer.validation_loss(self._batches.validation())}

    def report_gain(self, stop: StopRequest) -> None:
        """After the result is saved, so that stopping this loses nothing."""
        accelerator, before = self._trainer.accelerator, self._start.psnr_before
        if not self._options.validate_every:
            return
        if not held_out_examples(self._batches.dataset):
            tell(
                accelerator,
                "No prompt was held out, so sparse was not compared with dense. --validation-clips holds some out.",
            )
        elif not before:
            tell(
                accelerator,
                "Sparse is not compared with dense, since this run has no figures from its start.",
            )
        elif after := self._against_dense(len(before), stop):
            gain = Gain.of(before, after)
            tell(accelerator, str(gain))
            self._progress.add_to_last_row(
                psnr_before=gain.before, psnr=gain.after, psnr_gain_error=gain.standard_error
            )

    def _against_dense(self, count: int, stop: StopRequest) -> list[float]:
        """At the final sparsity. Empty if a signal cuts it short."""
        trainer, found = self._trainer, []
        with trainer.at_sparsity(self._ramp.target), stop.abandoning(trainer.transformers.values()):
            found = sparse_against_dense(trainer, self._base, self._batches.dataset, self._options, count)
        release_memory()
        return found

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
