"""Filling the cache. Each encoder is loaded only if it has work, and is freed before the next."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from tqdm import tqdm

from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.clips import Clip, on_one_line
from vsa_pipelines.data.dataset import Cache, Dataset, Entry, Example, Texts, digest
from vsa_pipelines.data.decode import decode_clips, has_lost_its_start, is_read_as_before
from vsa_pipelines.files import check_free_space, check_writable, fingerprint
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.batches import NO_PROMPT
from vsa_pipelines.finetune.earlier import EarlierEntries, stamp
from vsa_pipelines.finetune.offloading import place
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.finetune.parallel import activation_dtype
from vsa_pipelines.finetune.sampling import Sampler
from vsa_pipelines.machine import release_memory
from vsa_pipelines.model.weights.provenance import parts_fingerprint
from vsa_pipelines.model.weights.user_files import without_names
from vsa_pipelines.speedups.memory import TILED_DECODE_BYTES, pass_bytes

_PIXELS_AT_ONCE = 1 << 25  # one clip of 480x832x81, or many small ones
_MOST_CLIPS_AT_ONCE = 32
_CAPTIONS_AT_ONCE = 8
_CLIP_PARTS, _TEXT_PARTS = ("vae", "image_"), ("text_encoder", "tokenizer")
_SAMPLE_PARTS = ("transformer", "scheduler")
_READING = 3  # in a clip's key, so that frames which were read in an earlier way are not taken for current

Task = TypeVar("Task")
Entries = Iterator[tuple[str, Entry]]


class Caching:
    """Every process must make the same calls. They share the work, and all end with the whole data set."""

    def __init__(self, base: BaseModel, options: Options, accelerator: Accelerator) -> None:
        self._base = base
        self._options = options
        self._accelerator = accelerator
        self._dtype = activation_dtype(accelerator)
        self._cache = Cache(options.cache_dir or options.output / "cache")
        self._earlier = EarlierEntries(self._cache)
        pixels = base.video.height * base.video.width * base.video.num_frames
        self._clips_at_once = max(1, min(_PIXELS_AT_ONCE // pixels, _MOST_CLIPS_AT_ONCE))

    def dataset(self, clips: list[Clip], validation: list[Clip]) -> Dataset:
        """Each list is of videos or of prompts."""
        groups = [clips, validation]
        encoded = [self._videos(group) if group and group[0].video else [] for group in groups]
        prompts = [[clip.captions[0] for clip in group if not clip.video] for group in groups]
        captions = (caption for example in itertools.chain(*encoded) for caption in example.captions)
        texts = self._texts(itertools.chain(captions, *prompts))
        examples, held_out = (
            self._samples(own, texts) if own else videos for videos, own in zip(encoded, prompts, strict=True)
        )
        return Dataset(self._cache, examples, texts, held_out)

    def _videos(self, clips: list[Clip]) -> list[Example]:
        family, videos = self._base.family, [(clip.video, clip.captions) for clip in clips if clip.video]
        contents = {path: _if_readable(fingerprint, path) for path, _ in videos}
        keys = self._clip_keys(contents)
        tasks = {key: path for path, key in keys.items()}
        size = 4 * math.prod(self._base.latent_shape) * (3 if family.starts_from_image else 1)
        self._fill("latents", tasks, size, self._encode_videos)
        examples = [
            Example(keys[path], shape, captions, path, contents[path])
            for path, captions in videos
            if (shape := self._cache.shape(keys[path]))
        ]
        if not examples:
            raise UserError(f"no usable clip: all {len(videos)} were skipped, for the reasons above.")
        return examples

    def _clip_keys(self, contents: dict[Path, str]) -> dict[Path, str]:
        """An earlier release's entry serves only if its clip is still read in the same way."""
        recipe, earlier_recipe = (
            digest(self._base.family.name, parts, repr(self._base.clip_format))
            for parts in self._identify(*_CLIP_PARTS)
        )
        cache, outdated = self._cache, []

        def earlier_key(path: Path) -> str | None:
            older = digest(earlier_recipe, path.name, _if_readable(stamp, path))
            newer = digest(older, 2)  # from release 0.3 on
            if cache.shape(newer) and not has_lost_its_start(path):
                return newer
            if cache.shape(older) and is_read_as_before(path, cache.is_from_first_release(older)):
                return older
            if cache.shape(newer) or cache.shape(older):
                outdated.append(path.name)
            return None

        keys = {
            path: self._earlier.find(digest(recipe, content, _READING), partial(earlier_key, path))
            for path, content in contents.items()
        }
        if outdated and self._accelerator.is_main_process:
            say(
                "cached by an earlier release that did not read them as players do, and so "
                f"encoded again: {len(outdated)} of {len(keys)} clips, such as {outdated[0]}"
            )
        return keys

    def _texts(self, captions: Iterable[str]) -> Texts:
        video = self._base.video
        others = (NO_PROMPT, video.negative_prompt or "", *self._options.sample_prompts)
        keys = {text: self._find(*self._text_keys(text)) for text in (*captions, *others)}
        width = self._base.model.transformer.config[self._base.family.text_width]
        size = self._dtype.itemsize * width  # of one token
        # A token takes at least one character, and a caption ends with one more.
        tokens = sum(min(len(text) + 2, video.text_length or len(text) + 2) for text in keys)
        tasks = {key: text for text, key in keys.items()}
        self._fill("captions", tasks, size * tokens // len(keys), self._encode_captions)
        if not all(map(self._cache.shape, tasks)):
            raise UserError(
                f"{self._cache.folder} is incomplete. Every process must see the same --cache-dir."
            )
        return Texts(self._cache, keys)

    @cached_property
    def _text_recipes(self) -> list[str]:
        return [digest("text", parts, str(self._dtype)) for parts in self._identify(*_TEXT_PARTS)]

    def _text_keys(self, text: str) -> list[str]:
        """Today's, and that of earlier releases."""
        text = text if self._base.family.reads_spacing else on_one_line(text)
        return [digest(recipe, self._base.video.text_length, text) for recipe in self._text_recipes]

    def _samples(self, prompts: list[str], texts: Texts) -> list[Example]:
        settings = self._base.video.stated() | {"sparsity": None}  # the samples are dense
        if not settings.get("negative_prompt", True):
            del settings["negative_prompt"]  # an empty one is none
        settings |= without_names(self._base.files.described)
        recipes = [digest("sample", parts, settings) for parts in self._identify(*_SAMPLE_PARTS)]
        drawn = [prompt for _ in range(self._options.samples_per_prompt) for prompt in prompts]
        tasks = {}
        for seed, prompt in enumerate(drawn, self._options.seed):
            pairs = zip(recipes, self._text_keys(prompt), strict=True)
            tasks[self._find(*(digest(recipe, text, seed) for recipe, text in pairs))] = prompt, seed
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
        if accelerator.is_main_process:
            self._earlier.save()
        mine = {key: tasks[key] for key in missing[accelerator.process_index :: accelerator.num_processes]}
        if mine:
            hidden = not accelerator.is_main_process
            for key, entry in tqdm(
                make(mine), f"caching {name}", len(mine), leave=False, disable=hidden or None
            ):
                if not all(tensor.isfinite().all() for tensor in entry.values()):
                    raise UserError(f"{mine[key]} was encoded as NaN or infinity. Check the model's weights.")
                self._cache.write(key, entry)
            release_memory()
        accelerator.wait_for_everyone()

    @torch.no_grad()
    def _encode_videos(self, tasks: dict[str, Path]) -> Entries:
        keys, pipe = list(tasks), None
        decoded = decode_clips(list(tasks.values()), self._base.clip_format, say)
        for _, alike in itertools.groupby(decoded, lambda item: item[1].frames.shape):
            for group in _groups(alike, self._clips_at_once):
                pipe = pipe or self._encoders(_CLIP_PARTS)
                frames = torch.from_numpy(np.stack([clip.frames for _, clip in group]))
                batch = self._base.family.encode_clips(pipe, frames)
                for row, (index, _) in enumerate(group):
                    yield keys[index], {name: tensor[row] for name, tensor in batch.items()}

    @torch.no_grad()
    def _encode_captions(self, tasks: dict[str, str]) -> Entries:
        pipe, length, cut = self._encoders(_TEXT_PARTS), self._base.video.text_length, 0
        for keys in _groups(tasks, _CAPTIONS_AT_ONCE):
            entries = self._base.family.encode_captions(pipe, [tasks[key] for key in keys], length)
            cut += sum(len(entry["value"]) == length for entry in entries)
            yield from zip(keys, entries, strict=True)
        if cut:
            say(
                f"{cut} of {len(tasks)} captions fill all {length} tokens (--text-length): any more is cut off"
            )

    def _encoders(self, parts: Sequence[str]) -> Any:
        dtype = torch.float32 if self._dtype == torch.float32 else torch.bfloat16  # T5 overflows in fp16
        loaded = self._base.load_parts(dtype, *parts)
        place(loaded, self._accelerator.device, self._options.offload, TILED_DECODE_BYTES)
        return self._base.pipeline(loaded)

    def _generate(self, texts: Texts, tasks: dict[str, tuple[str, int]]) -> Entries:
        base, device = self._base, self._accelerator.device
        transformers = base.load_transformers(dict.fromkeys(base.model.transformer_parts, self._dtype))
        work = pass_bytes(base.model.transformer, base.hidden_elements())
        place(transformers, device, self._options.offload, work)
        sampler = Sampler(base, transformers, texts, base.video, device, self._dtype)
        # One at a time: the noise that a scheduler adds would depend on the other seeds of a batch.
        for key, (prompt, seed) in tasks.items():
            yield key, {"value": sampler([prompt], [seed], "latent")[0].float()}

    def _identify(self, *prefixes: str) -> tuple[str, list[Any]]:
        """These parts of the model as today's keys have them, and as those of earlier releases do."""
        folders = [self._base.folder / part for part in self._base.parts_named(*prefixes)]
        return parts_fingerprint(folders), list(map(stamp, folders))

    def _find(self, key: str, earlier_key: str) -> str:
        return self._earlier.find(key, lambda: earlier_key)


def _if_readable(identify: Callable[[Path], Any], video: Path) -> Any:
    try:
        return identify(video)
    except OSError:
        return str(video)  # decoding will fail too, and report it


def _groups(items: Iterable[Task], size: int) -> Iterator[Sequence[Task]]:
    remaining = iter(items)
    while group := list(itertools.islice(remaining, size)):
        yield group
