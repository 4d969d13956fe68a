"""The pipeline being fine-tuned. Its parts load one at a time, so each can be freed after its job."""

import inspect
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import torch

from vsa_backend._internal import DEFAULT_SPARSITY
from vsa_backend.models._internal import FEW_STEPS, GATES, Components, adapters
from vsa_pipelines.console import UserError
from vsa_pipelines.data.dataset import Dataset, Example
from vsa_pipelines.data.decode import ClipFormat, Size, make_buckets
from vsa_pipelines.finetune.options import NoiseLevels, NoiseRange
from vsa_pipelines.model.calling import with_defaults
from vsa_pipelines.model.load import load_part, load_transformers
from vsa_pipelines.model.resolve import find_model
from vsa_pipelines.model.source import EXPERTS
from vsa_pipelines.model.weights.adapters import contents_of, holds_whole_weights
from vsa_pipelines.model.weights.contents import Contents, folder_contents
from vsa_pipelines.model.weights.loras import parts_given_gates
from vsa_pipelines.model.weights.provenance import shareable
from vsa_pipelines.model.weights.reading import transformer_contents
from vsa_pipelines.model.weights.user_files import find_files
from vsa_pipelines.presets import Preset, read_defaults
from vsa_pipelines.request import Request, Video
from vsa_pipelines.speedups.speedup import attention_width

TIMESTEPS = 1000


class BaseModel:
    def __init__(self, request: Request, buckets: bool) -> None:
        """Reads no weights but the adapter's. `request` overrides the settings that `vsa generate` would use."""
        draft = find_model(request, Preset())
        self.model, self.adapter, self.wanted = draft.model, draft.adapter, request.video
        if request.weights.adapter and (self.adapter is None or holds_whole_weights(self.adapter)):
            raise UserError(
                f"--adapter {request.weights.adapter} holds a whole model. Give a pipeline as --model; `vsa export` "
                "makes one from a checkpoint."
            )
        self.family = self.model.training()
        self.family.check(self.model.transformer.config, draft.video)
        self.adapter_parts: dict[str, adapters.Fitted] = (
            contents_of(self.adapter, self.model) if self.adapter else {}
        )
        self.files = find_files(request.weights, self.model, self.adapter)
        self.video: Any = draft.video
        sampling = (read_defaults(self.adapter).video if self.adapter else Video()).overridden_by(self.wanted)
        # Whether the user has said how the result will be sampled, now or for the adapter.
        self.has_recipe = bool(sampling.steps or sampling.sampler)
        self.has_few_step_recipe = self.has_recipe and (draft.video.steps or 0) < FEW_STEPS
        self.is_few_step = self.has_few_step_recipe or self.video.sampler == "fastwan"
        stated = draft.attention.sparsity
        self.sparsity = stated if isinstance(stated, float) else self._sparsity_of_adapter()

        height, width, num_frames = draft.video.size
        self.model.geometry.check(height, width, num_frames)
        multiples = self.model.geometry.multiples[1:]
        sizes = make_buckets((height, width), multiples) if buckets else ((height, width),)
        self.clip_format = ClipFormat(sizes, num_frames, float(draft.video.rate), self.wanted.fps is not None)

    def _sparsity_of_adapter(self) -> float:
        stored = (fitted.settings.get("sparsity") for fitted in self.adapter_parts.values())
        return next((sparsity for sparsity in stored if isinstance(sparsity, float)), DEFAULT_SPARSITY)

    def trained_sparsity(self, parts: Collection[str]) -> float:
        """That which the adapter's gates are used to, or 0 if any of these transformers has none."""
        have_gates = bool(self.adapter_parts) and all(self.adapter_parts[part].uses_gates for part in parts)
        return self._sparsity_of_adapter() if have_gates else 0.0

    @cached_property
    def folder(self) -> Path:
        return self.model.weights_folder(without=self.files.transformers)

    @cached_property
    def contents(self) -> dict[str, Contents]:
        """As `files.contents`, now that the weights of a model from the Hub are here too."""
        return transformer_contents(self.model, self.files.transformers, self.folder)

    @cached_property
    def shareable_name(self) -> dict[str, str]:
        return shareable(self.model)

    @property
    def stated_sampling(self) -> dict[str, Any]:
        """What of the sampler's settings the result must carry, since the model's own may differ."""
        if not self.has_recipe:
            return Video(guidance=self.wanted.guidance).stated()
        names = "steps", "sampler", "guidance", "guidance_2", "flow_shift"
        return {name: value for name, value in self.video.stated().items() if name in names}

    @property
    def dense_fraction(self) -> int | None:
        """That of the result, or None for the default. A few steps are all trained for, and none is left dense."""
        return 0 if self.has_few_step_recipe else None

    def has_gates(self) -> bool:
        """Whether the weights, or a LoRA of the user's, were trained with VSA."""
        own = [part for part in self.model.transformer_parts if part not in self.contents]
        contents = [
            *self.contents.values(),
            *(folder_contents(self.model, self.folder, part) for part in own),
        ]
        names = (weight.place.targets[0] for found in contents if found for weight in found.weights)
        return any(map(GATES.owns, names)) or any(
            parts_given_gates(lora, self.files.skeletons) for lora in self.files.loras
        )

    @property
    def schedulers_shift(self) -> float:
        """That in the model's folder, which its settings may replace for sampling."""
        config = self.model.scheduler_config
        return float(config.get("flow_shift") or config.get("shift") or 1)

    def noise_ranges(self, shift: float | str, expert: str) -> dict[str, NoiseRange | NoiseLevels]:
        """Of each transformer that is trained."""
        boundary, parts = self.model.index.get("boundary_ratio"), self.model.transformer_parts
        if boundary is None or len(parts) == 1:
            if expert != "both":
                raise UserError(
                    f"--expert names one of Wan 2.2's two, and {self.model.name} has one transformer."
                )
            return {parts[0]: self._noise(shift)}
        bounds = {"high": {"low": boundary}, "low": {"high": boundary}}
        return {
            EXPERTS[name]: self._noise(shift, **own)
            for name, own in bounds.items()
            if expert in (name, "both")
        }

    def _noise(
        self, shift: float | str, low: float = 0.0, high: float = math.inf
    ) -> NoiseRange | NoiseLevels:
        if not isinstance(shift, str):
            return NoiseRange(shift, low=low, high=min(high, 1))
        timesteps = self.family.timesteps(self.model.scheduler(self.video), self.video.steps).tolist()
        if own := [step / TIMESTEPS for step in timesteps if low * TIMESTEPS <= step < high * TIMESTEPS]:
            return NoiseLevels(own)
        raise UserError(
            f"these {len(timesteps)} steps never reach one of the two experts. Train the other with --expert, or "
            "change --flow-shift."
        )

    def hidden_elements(self, batch_size: int = 1) -> int:
        """In the hidden states of the largest bucket."""
        return batch_size * math.prod(self.model.grid(self.video)) * attention_width(self.model.transformer)

    @property
    def latent_shape(self) -> tuple[int, int, int, int]:
        """Of the largest bucket."""
        frames, rows, columns = self.model.geometry.compression
        return (
            self.model.transformer.config.out_channels,
            (self.video.num_frames - 1) // frames + 1,
            self.video.height // rows,
            self.video.width // columns,
        )

    def size_of(self, example: Example) -> Size:
        _, rows, columns = self.model.geometry.compression
        return example.shape[2] * rows, example.shape[3] * columns

    def sizes(self, dataset: Dataset) -> Counter[Size]:
        """How many clips there are of each size in pixels."""
        return Counter(map(self.size_of, dataset.examples))

    def video_as_trained(self, dataset: Dataset) -> Any:
        """The size is the one asked for, else that of most clips."""
        if self.wanted.height or self.wanted.width:
            return self.video
        (height, width), _ = self.sizes(dataset).most_common(1)[0]
        return replace(self.video, height=height, width=width)

    def parts_named(self, *prefixes: str) -> list[str]:
        """In the order of the prefixes."""
        return [part for prefix in prefixes for part in sorted(self.model.parts) if part.startswith(prefix)]

    def load(self, part: str, dtype: torch.dtype = torch.float32) -> Any:
        """On the CPU. A part that the family keeps in float32 stays so."""
        return load_part(self.model, self.folder, part, self.model.dtype_of(part, dtype))

    def load_parts(self, dtype: torch.dtype, *prefixes: str) -> dict[str, Any]:
        return {part: self.load(part, dtype) for part in self.parts_named(*prefixes)}

    def load_transformers(self, dtypes: Mapping[str, torch.dtype], widen: bool = False) -> Components:
        """With the user's files, on the CPU."""
        return load_transformers(self.model, self.folder, self.files, dtypes, widen=widen)

    def pipeline(self, parts: dict[str, Any], video: Video | None = None) -> Any:
        """Of only these parts. Pipelines read their VAE's config, so its skeleton may stand in."""
        stock = getattr(diffusers, self.model.pipeline)
        arguments = {
            name: None if isinstance(value, list) else value
            for name, value in self.model.index.items()
            if name in inspect.signature(stock).parameters
        }
        pipe = with_defaults(self.model, video or self.video)(
            **arguments | {"vae": self.model.skeletons["vae"]} | parts
        )
        pipe.set_progress_bar_config(disable=True)
        return pipe
