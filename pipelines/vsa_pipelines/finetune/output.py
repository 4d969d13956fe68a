"""The `--output` folder: who may write there, and the result and samples that a run leaves in it."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vsa_backend import apply_vsa, save_vsa
from vsa_backend.models import settings_of
from vsa_backend.models._internal import MANIFEST
from vsa_pipelines.console import UserError
from vsa_pipelines.data.dataset import Dataset, check_free_space
from vsa_pipelines.files import PARTIAL_PREFIX, check_writable, remove_path
from vsa_pipelines.finetune.base_model import PARTS, BaseModel, Sampler
from vsa_pipelines.finetune.checkpoints import list_checkpoints, remove_checkpoint
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.finetune.parallel import gather_weights, is_sharded
from vsa_pipelines.finetune.trainer import Trainer
from vsa_pipelines.model.defaults import DEFAULTS_FILE, Defaults, write_defaults
from vsa_pipelines.model.source import INDEX_FILE
from vsa_pipelines.video import write_video

COPIED_PARTS = tuple(part for part in PARTS if part != "transformer")


class Output:
    def __init__(self, options: Options) -> None:
        self.folder = options.output
        self.checkpoints = self.folder / "checkpoints"
        self.metrics = self.folder / "metrics.jsonl"
        self.samples = self.folder / "samples"
        self._options = options

    def check(self, model_folder: Path) -> Path | None:
        """Raise if the run would replace something unasked. Returns the checkpoint to resume from."""
        options = self._options
        check_writable(self.folder)
        if self.folder.resolve() == model_folder.resolve():
            raise UserError(f"--output {self.folder} is the model itself. Choose another folder.")
        checkpoints = list_checkpoints(self.checkpoints)
        if options.resume and checkpoints:
            return checkpoints[-1]
        is_model, is_adapter = (self.folder / INDEX_FILE).exists(), (self.folder / MANIFEST).exists()
        if is_adapter if options.train == "full" else is_model:
            raise UserError(
                f"{self.folder} holds {'a whole model' if is_model else 'an adapter'}, which --train "
                f"{options.train} does not replace. Choose another --output."
            )
        taken = any((self.folder / name).exists() for name in (*PARTS, DEFAULTS_FILE, INDEX_FILE, MANIFEST))
        if (checkpoints or taken) and not options.overwrite:
            ways = "--resume to continue it, or --overwrite" if checkpoints else "--overwrite"
            raise UserError(
                f"{self.folder} holds an earlier {'run' if checkpoints else 'result, and no checkpoint'}. "
                f"Choose another --output, or add {ways} to replace it."
            )
        return None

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
            for folder in (self.folder, self.checkpoints):
                for partial in folder.glob(f"{PARTIAL_PREFIX}*"):
                    remove_path(partial)
            yield
        finally:
            lock.release()

    def forget_earlier_run(self) -> None:
        """Its result stays until the new one is ready."""
        for checkpoint in list_checkpoints(self.checkpoints):
            remove_checkpoint(checkpoint)
        for sample in self.samples.glob("step-*.mp4"):
            sample.unlink()

    def save_model(self, transformer: Any, model_folder: Path, settings: Defaults) -> None:
        """A whole pipeline. It is written under a temporary name, and its index is the last to move in."""
        staged = self.folder / f"{PARTIAL_PREFIX}model"
        transformer.save_pretrained(staged / "transformer")
        for part in COPIED_PARTS:
            shutil.copytree(model_folder / part, staged / part, copy_function=shutil.copyfile)
        shutil.copyfile(model_folder / INDEX_FILE, staged / INDEX_FILE)
        write_defaults(staged, settings)
        for name in (*PARTS, DEFAULTS_FILE, INDEX_FILE):
            if (self.folder / name).is_dir():
                (self.folder / name).rename(staged / f"old-{name}")
            (staged / name).replace(self.folder / name)
        shutil.rmtree(staged)


def check_room(trainer: Trainer, base: BaseModel, options: Options, done: int) -> None:
    """For the result and the checkpoints to come, which hold AdamW's two moments beside each weight."""
    to_write = math.ceil((options.steps - done) / options.checkpoint_every) if options.checkpoint_every else 0
    existing = len(list_checkpoints(Output(options).checkpoints))
    checkpoints = min(to_write, max(1, options.keep_checkpoints + 1 - existing))
    needed = sum(4 * weight.numel() for weight in trainer.weights.values()) * (1 + 3 * checkpoints)
    if options.train == "full":
        needed += sum(file.stat().st_size for part in COPIED_PARTS for file in (base.folder / part).iterdir())
    fix = "Free some space, or lower --keep-checkpoints."
    check_free_space(options.output, needed, "the checkpoints and the result need", fix)


def save_result(trainer: Trainer, base: BaseModel, dataset: Dataset, options: Options) -> None:
    """Every process must call this."""
    accelerator, transformer = trainer.accelerator, trainer.models.transformer
    trained_with = _trained_with(base, dataset, options, settings_of(transformer).sparsity)
    if options.train == "full":
        transformer = _unsharded(trainer, base) if is_sharded(accelerator) else transformer
        if accelerator.is_main_process:
            Output(options).save_model(transformer, base.folder, base.settings.overridden_by(trained_with))
        return
    if accelerator.is_main_process:
        write_defaults(options.output, trained_with)  # first, so that no adapter is ever without them
    if accelerator.is_main_process or is_sharded(accelerator):
        save_vsa(transformer, options.output, overwrite=True)


def _trained_with(base: BaseModel, dataset: Dataset, options: Options, sparsity: Any) -> Defaults:
    """The size is the one asked for, else that of most clips."""
    settings = base.settings
    asked = options.settings.height or options.settings.width
    height, width = (settings.height, settings.width) if asked else base.sizes(dataset).most_common(1)[0][0]
    return Defaults(
        height=height,
        width=width,
        num_frames=settings.num_frames,
        fps=settings.fps,
        text_length=settings.text_length,
        sparsity=sparsity,
    )


def _unsharded(trainer: Trainer, base: BaseModel) -> Any:
    """A plain copy of a fully trained transformer, in the main process only."""
    weights = gather_weights(trainer.accelerator, trainer.weights)
    if not trainer.accelerator.is_main_process:
        return None
    transformer = base.load("transformer")
    apply_vsa(
        transformer, mode="vsa", sparsity=settings_of(trainer.models.transformer).sparsity, dense_layers=0
    )
    transformer.load_state_dict(transformer.state_dict() | weights, assign=True)
    return transformer


def save_samples(trainer: Trainer, base: BaseModel, dataset: Dataset, options: Options, step: int) -> None:
    """Every process must call this. The seed is the same at each step, so that samples can be compared."""
    accelerator = trainer.accelerator
    if not (accelerator.is_main_process or is_sharded(accelerator)):
        return
    sampler = Sampler(base, trainer.models.transformer, dataset.texts, accelerator.device)
    for number, prompt in enumerate(options.sample_prompts or dataset.examples[0].captions[:1], 1):
        (video,) = sampler([prompt], [options.seed], "np" if accelerator.is_main_process else "latent")
        if accelerator.is_main_process:
            write_video(video, Output(options).samples / f"step-{step:06d}-{number}.mp4", base.settings.fps)
