"""Filling the cache. Each encoder is loaded only if it has work, and is freed before the next."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from tqdm import tqdm

from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.clips import Clip
from vsa_pipelines.data.dataset import Cache, Dataset, Example, Texts, check_free_space, digest, fingerprint
from vsa_pipelines.data.decode import decode_clips
from vsa_pipelines.files import check_writable
from vsa_pipelines.finetune.base_model import BaseModel, Sampler
from vsa_pipelines.finetune.batches import NO_PROMPT
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.finetune.parallel import activation_dtype
from vsa_pipelines.machine import release_memory

_PIXELS_AT_ONCE = 1 << 25  # one clip of 480x832x81, or many small ones
_CAPTIONS_AT_ONCE = 8

Task = TypeVar("Task")
Entries = Iterator[tuple[str, torch.Tensor]]


class Caching:
    """Every process must make the same calls. They share the work, and all end with the whole data set."""

    def __init__(self, base: BaseModel, options: Options, accelerator: Accelerator) -> None:
        self._base = base
        self._options = options
        self._accelerator = accelerator
        self._dtype = activation_dtype(accelerator)
        self._cache = Cache(options.cache_dir or options.output / "cache")
        pixels = base.settings.height * base.settings.width * base.settings.num_frames
        self._clips_at_once = max(1, _PIXELS_AT_ONCE // pixels)

    def dataset(self, clips: list[Clip]) -> Dataset:
        videos = [(clip.video, clip.captions) for clip in clips if clip.video]
        if videos:
            examples = self._videos(videos)
            texts = self._texts(caption for example in examples for caption in example.captions)
        else:
            texts = self._texts(clip.captions[0] for clip in clips)
            examples = self._samples([clip.captions[0] for clip in clips], texts)
        return Dataset(self._cache, examples, texts)

    def _videos(self, videos: list[tuple[Path, tuple[str, ...]]]) -> list[Example]:
        recipe = digest("video", self._fingerprint("vae"), repr(self._base.clip_format))
        keys = [digest(recipe, path.name, _fingerprint_if_readable(path)) for path, _ in videos]
        tasks = {key: path for key, (path, _) in zip(keys, videos, strict=True)}
        self._fill("latents", tasks, 4 * math.prod(self._base.latent_shape), self._encode_videos)
        examples = [
            Example(key, shape, captions)
            for key, (_, captions) in zip(keys, videos, strict=True)
            if (shape := self._cache.shape(key))
        ]
        if not examples:
            raise UserError(f"no usable clip: all {len(videos)} were skipped, for the reasons above.")
        return examples

    def _texts(self, captions: Iterable[str]) -> Texts:
        settings = self._base.settings
        recipe = digest("text", self._fingerprint("text_encoder", "tokenizer"), str(self._dtype))
        others = (NO_PROMPT, settings.negative_prompt or "", *self._options.sample_prompts)
        keys = {text: digest(recipe, settings.text_length, text) for text in (*captions, *others)}
        size = self._dtype.itemsize * self._base.source.transformer.config.text_dim  # of one token
        # A token takes at least one character, and a caption ends with one more.
        tokens = sum(min(len(text) + 2, settings.text_length) for text in keys)
        tasks = {key: text for text, key in keys.items()}
        self._fill("captions", tasks, size * tokens // len(keys), self._encode_captions)
        if not all(map(self._cache.shape, tasks)):
            raise UserError(
                f"{self._cache.folder} is incomplete. Every process must see the same --cache-dir."
            )
        return Texts(self._cache, keys, settings.text_length)

    def _samples(self, prompts: list[str], texts: Texts) -> list[Example]:
        settings = self._base.settings.stated() | {"sparsity": None}  # the samples are dense
        recipe = digest("sample", self._fingerprint("transformer", "scheduler"), settings)
        drawn = [prompt for _ in range(self._options.samples_per_prompt) for prompt in prompts]
        tasks = {
            digest(recipe, texts.keys[prompt], seed): (prompt, seed)
            for seed, prompt in enumerate(drawn, self._options.seed)
        }
        shape = self._base.latent_shape
        self._fill("the model's samples", tasks, 4 * math.prod(shape), partial(self._generate, texts))
        return [Example(key, shape, (prompt,)) for key, (prompt, _) in tasks.items()]

    def _fill(
        self, name: str, tasks: dict[str, Task], size: int, make: Callable[[dict[str, Task]], Entries]
    ) -> None:
        """Write the entries that are missing, of at most `size` bytes each."""
        accelerator = self._accelerator
        missing = [key for key in tasks if not self._cache.shape(key)]
        if missing:
            check_writable(self._cache.folder)
        fix = "Free some space or choose another --cache-dir."
        check_free_space(self._cache.folder, size * len(missing), f"caching {name} needs", fix)
        accelerator.wait_for_everyone()  # nobody writes until all agree on what is missing
        mine = {key: tasks[key] for key in missing[accelerator.process_index :: accelerator.num_processes]}
        if mine:
            hidden = not accelerator.is_main_process
            for key, value in tqdm(
                make(mine), f"caching {name}", len(mine), leave=False, disable=hidden or None
            ):
                if not value.isfinite().all():
                    raise UserError(f"{mine[key]} was encoded as NaN or infinity. Check the model's weights.")
                self._cache.write(key, value)
            release_memory()
        accelerator.wait_for_everyone()

    def _encode_videos(self, tasks: dict[str, Path]) -> Entries:
        keys, vae = list(tasks), None
        decoded = decode_clips(list(tasks.values()), self._base.clip_format, say)
        for _, alike in itertools.groupby(decoded, lambda item: item[1].frames.shape):
            for group in _groups(alike, self._clips_at_once):
                vae = vae or self._base.load("vae").to(self._accelerator.device)
                latents = encode_videos(vae, torch.from_numpy(np.stack([clip.frames for _, clip in group])))
                yield from zip([keys[index] for index, _ in group], latents.cpu(), strict=True)

    def _encode_captions(self, tasks: dict[str, str]) -> Entries:
        dtype = torch.float32 if self._dtype == torch.float32 else torch.bfloat16  # T5 overflows in fp16
        encoder = self._base.load("text_encoder", dtype).to(self._accelerator.device)
        pipe = self._base.pipeline(tokenizer=self._base.load("tokenizer"), text_encoder=encoder)
        length, cut = self._base.settings.text_length, 0
        for keys in _groups(tasks, _CAPTIONS_AT_ONCE):
            embeddings = encode_captions(pipe, [tasks[key] for key in keys], length)
            cut += sum(len(embedding) == length for embedding in embeddings)
            yield from zip(keys, embeddings, strict=True)
        if cut:
            say(
                f"{cut} of {len(tasks)} captions fill all {length} tokens (--text-length): any more is cut off"
            )

    def _generate(self, texts: Texts, tasks: dict[str, tuple[str, int]]) -> Entries:
        device = self._accelerator.device
        sampler = Sampler(self._base, self._base.load("transformer", self._dtype).to(device), texts, device)
        for keys in _groups(tasks, self._clips_at_once):
            prompts, seeds = zip(*(tasks[key] for key in keys), strict=True)
            yield from zip(keys, sampler(prompts, seeds, "latent").float().cpu(), strict=True)

    def _fingerprint(self, *parts: str) -> list[Any]:
        return [fingerprint(self._base.folder / part) for part in parts]


def _fingerprint_if_readable(video: Path) -> Any:
    try:
        return fingerprint(video)
    except OSError:
        return str(video)  # decoding will fail too, and report it


def _groups(items: Iterable[Task], size: int) -> Iterator[Sequence[Task]]:
    remaining = iter(items)
    while group := list(itertools.islice(remaining, size)):
        yield group


@torch.no_grad()
def encode_videos(vae: Any, frames: torch.Tensor) -> torch.Tensor:
    """Bytes [batch, frames, height, width, 3] to the normalised latents that the transformer sees."""
    pixels = frames.to(vae.device).permute(0, 4, 1, 2, 3).to(vae.dtype) / 127.5 - 1
    latents = vae.encode(pixels).latent_dist.mode().float()
    mean = latents.new_tensor(vae.config.latents_mean).view(-1, 1, 1, 1)
    std = latents.new_tensor(vae.config.latents_std).view(-1, 1, 1, 1)
    return (latents - mean) / std


@torch.no_grad()
def encode_captions(pipe: Any, captions: list[str], text_length: int) -> list[torch.Tensor]:
    """[tokens, dim] for each caption, without the zero rows that pad it to `text_length`."""
    padded, _ = pipe.encode_prompt(
        captions, do_classifier_free_guidance=False, max_sequence_length=text_length
    )
    return [rows[: int(rows.any(dim=1).nonzero().max()) + 1] for rows in padded.cpu()]
