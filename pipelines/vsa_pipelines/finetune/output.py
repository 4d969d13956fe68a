"""The `--output` folder: who may write there, and the result and samples that a run leaves in it."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from vsa_backend import apply_vsa
from vsa_backend.models import settings_of
from vsa_backend.models._internal import adapters, write_adapter_of
from vsa_pipelines.console import UserError
from vsa_pipelines.data.dataset import Dataset
from vsa_pipelines.files import (
    PARTIAL_PREFIX,
    check_free_space,
    check_not_inputs,
    check_writable,
    remove_abandoned,
    remove_path,
    write_json,
)
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.checkpoints import remove_checkpoint
from vsa_pipelines.finetune.metrics import METRICS_FILE, PLOT_FILE, holds_our_metrics
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.finetune.parallel import gather_weights, is_sharded
from vsa_pipelines.finetune.record import CHECKPOINTS, list_checkpoints, read_record, write_record
from vsa_pipelines.finetune.sampling import conditions_of, sampler_for, shown_example, takes_part_in_sampling
from vsa_pipelines.finetune.trainer import Trainer, trained_weights, use_mode
from vsa_pipelines.model.saving import (
    CARD_FILE,
    is_unedited_card,
    write_card,
    write_pipeline,
    writing_weights,
)
from vsa_pipelines.model.source import INDEX_FILE
from vsa_pipelines.model.weights.checkpoint import shard_file
from vsa_pipelines.model.weights.provenance import BASE_FINGERPRINT
from vsa_pipelines.model.weights.user_files import as_command_line
from vsa_pipelines.presets import DEFAULTS_FILE, read_defaults, write_defaults
from vsa_pipelines.request import Request, as_options
from vsa_pipelines.text import read_json_object
from vsa_pipelines.video import write_video

_SAMPLE = re.compile(r"step-[0-9]{6,}-[0-9]+\.mp4")


class Output:
    def __init__(self, options: Options) -> None:
        self.folder = options.output
        self.checkpoints = self.folder / CHECKPOINTS
        self.samples = self.folder / "samples"
        self.staged = self.folder / f"{PARTIAL_PREFIX}result"
        self._options = options

    def check(self, base: BaseModel, videos: list[Path]) -> Path | None:
        """Raise if the run would replace something unasked. Returns the checkpoint to resume from."""
        options = self._options
        check_writable(self.folder)
        self._check_inputs_are_spared(base, videos)
        checkpoints = list_checkpoints(self.checkpoints)
        if foreign := self._not_ours(checkpoints):
            raise UserError(
                f"{foreign[0]} was not written by `vsa finetune`. Move it, or choose another --output."
            )
        if options.resume and checkpoints:
            return checkpoints[-1]
        if base.adapter is not None and base.adapter.resolve() == self.folder.resolve():
            raise UserError(f"--output {self.folder} is the --adapter itself. Choose another folder.")
        is_model, is_adapter = (self.folder / INDEX_FILE).exists(), (self.folder / adapters.MANIFEST).exists()
        if is_adapter if options.train == "full" else is_model:
            raise UserError(
                f"{self.folder} holds {'a whole model' if is_model else 'an adapter'}, which --train "
                f"{options.train} does not replace. Choose another --output."
            )
        parts = [self.folder / part for part in base.model.parts if (self.folder / part).exists()]
        if options.train == "full" and parts and not is_model:
            raise UserError(f"the result would replace {parts[0]}. Move it, or choose another --output.")
        names = (DEFAULTS_FILE, INDEX_FILE, adapters.MANIFEST, adapters.WEIGHTS_PATTERN)
        taken = any(any(self.folder.glob(name)) for name in names)
        if (checkpoints or taken) and not options.overwrite:
            ways = "--resume to continue it, or --overwrite" if checkpoints else "--overwrite"
            raise UserError(
                f"{self.folder} holds an earlier {'run' if checkpoints else 'result, and no checkpoint'}. "
                f"Choose another --output, or add {ways} to replace it."
            )
        return None

    def _check_inputs_are_spared(self, base: BaseModel, videos: list[Path]) -> None:
        folder, model = self.folder.resolve(), base.model.folder.resolve()
        parts = [(model / part).resolve() for part in base.model.parts]  # any may be a link into the output
        if folder == model or any(folder.is_relative_to(part) for part in parts):
            raise UserError(f"--output {self.folder} is the model itself. Choose another folder.")
        if base.adapter is not None and base.adapter.resolve().parent == self.checkpoints.resolve():
            raise UserError(
                f"--adapter is a checkpoint of {self.folder}. Choose another --output, or --resume alone."
            )
        replaced = self._sample_files()
        if self._options.train == "full":
            replaced += [file for part in base.model.parts for file in (folder / part).glob("*")]
        own = [file.path for files in base.files.by_option.values() for file in files]
        check_not_inputs(
            [*replaced, *self.folder.glob(adapters.WEIGHTS_PATTERN)],
            [*videos, *own, *(file for part in parts for file in part.glob("*"))],
        )

    def _not_ours(self, checkpoints: list[Path]) -> list[Path]:
        """What has the name of one of a run's files, and came from elsewhere."""
        metrics = self.folder / METRICS_FILE
        found = [] if holds_our_metrics(self.folder) else [metrics]
        found += [checkpoint for checkpoint in checkpoints if not shard_file(checkpoint, 0).exists()]
        if not (read_record(self.folder) or metrics.exists() or checkpoints):  # no run has been here
            found += [*self._sample_files(), *self.folder.glob(PLOT_FILE)]
        return found

    def _sample_files(self) -> list[Path]:
        return [path for path in self.samples.glob("step-*") if _SAMPLE.fullmatch(path.name)]

    def record(self, base: BaseModel) -> None:
        """The command's options for `--resume`, and where a local model and the user's files lie for `--adapter`."""
        fingerprint, arguments = base.shareable_name.get(BASE_FINGERPRINT), dict(self._options.arguments)
        places = {fingerprint: base.model.absolute_name} if fingerprint else {}
        for option, files in base.files.by_option.items():
            pairs = zip(files, base.files.described[option], strict=True)
            places |= {described["fingerprint"]: str(file.path.absolute()) for file, described in pairs}
            if arguments.get(option):  # and not the adapter's
                arguments[option] = [file.absolute_text for file in files]
        write_record(self.folder, arguments, places)

    def holds_a_run(self) -> bool:
        """A checkpoint or a result."""
        results = (self.folder / name for name in (INDEX_FILE, adapters.MANIFEST))
        return bool(list_checkpoints(self.checkpoints)) or any(map(Path.exists, results))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other runs out, and clear away what a killed one left half written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout as error:
            raise UserError(f"another run is writing to {self.folder}. Choose another --output.") from error
        try:
            self._remove_partials()
            yield
        finally:
            self._remove_partials()
            lock.release()

    def _remove_partials(self) -> None:
        """Only a run's own: `vsa generate` or `vsa export` may be writing to the folder too."""
        remove_abandoned(self.samples)
        patterns = [f"{PARTIAL_PREFIX}*.{suffix}" for suffix in ("json", "jsonl", "png")]
        patterns += [self.staged.name, ".vsa_adapter-*", f"{CHECKPOINTS}/{PARTIAL_PREFIX}*"]
        patterns += [] if self._options.cache_dir else [f"cache/{PARTIAL_PREFIX}*"]
        for partial in [path for pattern in patterns for path in self.folder.glob(pattern)]:
            remove_path(partial)

    def forget_earlier_run(self) -> None:
        """Its result stays until the new one is ready."""
        for checkpoint in list_checkpoints(self.checkpoints):
            remove_checkpoint(checkpoint)
        for sample in self._sample_files():
            sample.unlink()
        (self.folder / PLOT_FILE).unlink(missing_ok=True)

    def move_result_in(self) -> None:
        """From `staged`, by renames alone. The file that makes it a result is the last."""
        card = self.folder / CARD_FILE
        if card.exists() and not is_unedited_card(card):
            (self.staged / CARD_FILE).unlink()
        names = sorted(
            (path.name for path in self.staged.iterdir()),
            key=lambda name: name in (INDEX_FILE, adapters.MANIFEST),
        )
        for name in names:
            if (self.folder / name).is_dir():
                (self.folder / name).rename(self.staged / f"old-{name}")
            (self.staged / name).replace(self.folder / name)
        for earlier in self.folder.glob(adapters.WEIGHTS_PATTERN):
            if earlier.name not in names:
                earlier.unlink()


def check_room(trainer: Trainer, base: BaseModel, options: Options, done: int) -> None:
    """For the result and the checkpoints to come, which hold an adapter, the weights and AdamW's two moments."""
    to_write = math.ceil((options.steps - done) / options.checkpoint_every) if options.checkpoint_every else 0
    existing = len(list_checkpoints(Output(options).checkpoints))
    checkpoints = min(to_write, max(1, options.keep_checkpoints + 1 - existing))
    full = options.train == "full"
    copies = 1 + (3 if full else 4) * checkpoints
    needed = copies * sum(4 * weight.numel() for weight in trainer.weights.values())
    if full:
        needed += base.model.bytes_without(base.folder, trainer.experts)
    fix = "Free some space, or lower --keep-checkpoints."
    check_free_space(options.output, needed, "the checkpoints and the result need", fix)


def save_adapter_files(
    trainer: Trainer, base: BaseModel, dataset: Dataset, options: Options, folder: Path
) -> None:
    """Every process must call this. With `--train full` there are only the defaults to write."""
    accelerator, full = trainer.accelerator, options.train == "full"
    if not full and (accelerator.is_main_process or is_sharded(accelerator)):
        write_adapter_of(trainer.transformers, folder, only_ours=True)
    if accelerator.is_main_process:
        write_defaults(folder, _trained_with(trainer, base, dataset))
        if not full:
            manifest = folder / adapters.MANIFEST
            files = {"format_version": adapters.VERSION_WITH_FILES, adapters.TRAINED_ON: base.files.described}
            made_from = base.shareable_name | (files if base.files.described else {})
            write_json(manifest, read_json_object(manifest) | made_from)


def _trained_with(trainer: Trainer, base: BaseModel, dataset: Dataset) -> Request:
    """What differs from the model's own settings, or may."""
    video = base.video_as_trained(dataset)
    stated = {name: getattr(video, name) for name in ("height", "width", "num_frames", "fps", "text_length")}
    stated |= base.stated_sampling | {
        "sparsity": settings_of(trainer.transformers).sparsity,
        "negative_prompt": base.wanted.negative_prompt,
    }
    return (read_defaults(base.adapter) if base.adapter else Request()).with_values(**stated)


def save_result(trainer: Trainer, base: BaseModel, dataset: Dataset, options: Options) -> None:
    """Every process must call this. Nothing of an earlier result is touched until this one is whole."""
    output, is_main, full = Output(options), trainer.accelerator.is_main_process, options.train == "full"
    advice = "Any earlier result is intact. Make room, and add --resume."
    with writing_weights(output.staged, output.folder, advice):
        if full:
            transformers = {part: _unsharded(trainer, base, part, options) for part in trainer.experts}
            if is_main:
                defaults = Request.of(**base.video_as_trained(dataset).stated(), sparsity=base.sparsity)
                write_pipeline(output.staged, base.model, base.folder, transformers, defaults)
        else:
            save_adapter_files(trainer, base, dataset, options, output.staged)
        if is_main:
            _write_card(output.staged, trainer, base, dataset, options)
        trainer.accelerator.wait_for_everyone()  # until the files are written
    trainer.accelerator.wait_for_everyone()  # until their modes are set
    if is_main:
        output.move_result_in()


def _write_card(folder: Path, trainer: Trainer, base: BaseModel, dataset: Dataset, options: Options) -> None:
    video = base.video_as_trained(dataset)
    facts = {
        "mode": trainer.mode,
        "sparsity": base.sparsity,
        "trained": f"{options.train}, for {options.steps} steps with the {options.loss} loss",
        "data": f"{len(dataset.examples)} clips",
        "size": f"{video.height}x{video.width}, {video.num_frames} frames at {video.fps:g} fps",
    }
    if base.stated_sampling:
        facts["sampling"] = as_options(base.stated_sampling)
    files = as_command_line(base.files.described)
    write_card(folder, base.model, facts, is_adapter=options.train != "full", files=files)


def _unsharded(trainer: Trainer, base: BaseModel, part: str, options: Options) -> Any:
    """A fully trained transformer. Under FSDP it is a plain copy, in the main process only."""
    trained = trainer.transformers[part]
    if not is_sharded(trainer.accelerator):
        return trained
    weights = gather_weights(trainer.accelerator, trained_weights(trained))
    if not trainer.accelerator.is_main_process:
        return None
    transformer = base.load_transformers({part: torch.float32}, widen=True)[part]
    use_mode(transformer, options.mode)
    apply_vsa(transformer, sparsity=settings_of(trained).sparsity, dense_fraction=base.dense_fraction)
    transformer.load_state_dict(transformer.state_dict() | weights, assign=True)
    return transformer


def save_samples(trainer: Trainer, base: BaseModel, dataset: Dataset, options: Options, step: int) -> None:
    """Every process must call this. The seed is the same at each step, so that samples can be compared."""
    accelerator = trainer.accelerator
    if not takes_part_in_sampling(trainer):
        return
    video = base.video_as_trained(dataset)
    example = shown_example(base, dataset, video)
    conditions = conditions_of(base, dataset, example, video)
    with sampler_for(trainer, base, dataset) as sampler:
        for number, prompt in enumerate(options.sample_prompts or example.captions[:1], 1):
            form = "np" if accelerator.is_main_process else "latent"
            (frames,) = sampler([prompt], [options.seed], form, **conditions)
            if accelerator.is_main_process:
                write_video(frames, Output(options).samples / f"step-{step:06d}-{number}.mp4", video.fps)
