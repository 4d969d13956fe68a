"""Splitting one video's tokens across the processes that torchrun starts (Ulysses sequence parallelism)."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig

from vsa_backend.models._internal import allow_parallelism_on_cpu, check_parallelism, transformers_of
from vsa_pipelines.console import UserError, as_user_error
from vsa_pipelines.model.choosing import Model


@dataclass(frozen=True)
class Ranks:
    count: int
    rank: int
    local_rank: int

    @classmethod
    def from_environment(cls) -> "Ranks":
        """Only torchrun's ranks count: a cluster's job array may set WORLD_SIZE for other reasons."""
        if "LOCAL_RANK" not in os.environ:
            return cls(1, 0, 0)
        return cls(*(int(os.environ[name]) for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK")))

    def device(self, wanted: str | None) -> str | None:
        if self.count == 1 or wanted == "cpu":
            return wanted
        if wanted not in (None, "cuda"):
            raise UserError(
                f"under torchrun each process takes a GPU of its own. Leave out --device {wanted}."
            )
        return f"cuda:{self.local_rank}" if wanted or torch.cuda.is_available() else "cpu"

    def check(self, model: Model, device: torch.device) -> None:
        if self.count == 1:
            return
        if not model.kind.splits_across_gpus:
            raise UserError(
                f"this command cannot split a {model.kind.class_name} across processes, only Wan (not VACE) "
                "and LTX-Video. Run it without torchrun."
            )
        with as_user_error():
            check_parallelism(self._config(model), model.source.transformer.config.num_attention_heads)
        if device.type == "cpu" and (tokens := math.prod(model.grid)) % self.count:  # a limit of Gloo's
            raise UserError(
                f"{self.count} CPU processes cannot share this video's {tokens} tokens evenly. "
                "Change its size, or the number of processes."
            )

    @contextmanager
    def sharing(self, pipe: Any, model: Model, device: torch.device) -> Iterator[None]:
        """Inside, every rank must make the same calls of `pipe`."""
        if self.count == 1:
            yield
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            for transformer in transformers_of(pipe).values():
                if device.type == "cpu":
                    allow_parallelism_on_cpu(transformer)
                transformer.enable_parallelism(config=self._config(model))
            yield
        finally:
            dist.destroy_process_group()

    def _config(self, model: Model) -> Any:
        uneven = math.prod(model.grid) % self.count != 0
        return ContextParallelConfig(ulysses_degree=self.count, ulysses_anything=uneven)
