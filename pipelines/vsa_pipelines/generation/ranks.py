"""The processes that torchrun starts, in groups. A group splits each of its videos' tokens (Ulysses)."""

import json
import os
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from diffusers import ContextParallelConfig

from vsa_backend.models._internal import allow_parallelism_on_cpu, check_parallelism, transformers_of
from vsa_pipelines.console import UserError, as_user_error
from vsa_pipelines.model.families.model import Model

_PATIENCE = timedelta(hours=2)  # with no step made anywhere. A first download can take that long
_PATIENCE_AFTER_A_FAILURE = timedelta(minutes=1)
_POLLING_SECONDS = 0.1


@dataclass(frozen=True)
class Ranks:
    count: int
    rank: int
    local_rank: int
    per_video: int

    @classmethod
    def from_environment(cls, per_video: int | None) -> "Ranks":
        """Only torchrun's ranks count: a cluster's job array may set WORLD_SIZE for other reasons."""
        count, rank, local_rank = 1, 0, 0
        if "LOCAL_RANK" in os.environ:
            count, rank, local_rank = (int(os.environ[name]) for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"))
        if per_video is not None and (per_video < 1 or count % per_video):
            raise UserError(
                f"--gpus-per-video {per_video} must divide the number of processes, which is {count}. "
                "Start them with torchrun or accelerate launch."
            )
        if count > 1 and not torch.distributed.is_available():
            raise UserError("this build of PyTorch has no torch.distributed. Run the command in one process.")
        return cls(count, rank, local_rank, per_video or count)

    @property
    def groups(self) -> int:
        return self.count // self.per_video

    @property
    def group(self) -> int:
        """Neighbouring ranks, which are on one machine."""
        return self.rank // self.per_video

    @property
    def writes(self) -> bool:
        """The first of each group decodes and writes its videos."""
        return self.rank % self.per_video == 0

    def device(self, wanted: str | None) -> str | None:
        if self.count == 1 or wanted == "cpu":
            return wanted
        if wanted not in (None, "cuda"):
            raise UserError(
                f"under torchrun each process takes a GPU of its own. Leave out --device {wanted}."
            )
        return f"cuda:{self.local_rank}" if wanted or torch.cuda.is_available() else "cpu"

    def check(self, model: Model, tokens: int, device: str | None) -> None:
        if self.per_video == 1:
            return
        if model.pipeline not in model.split_across_gpus:
            raise UserError(
                f"this command cannot split a {model.pipeline} across processes, only Wan (not VACE) "
                "and LTX-Video. Run it without torchrun, or with --gpus-per-video 1."
            )
        with as_user_error():
            config = ContextParallelConfig(ulysses_degree=self.per_video)
            check_parallelism(config, model.transformer.config.num_attention_heads)
        if device == "cpu" and tokens % self.per_video:  # a limit of Gloo's
            raise UserError(
                f"{self.per_video} CPU processes cannot share this video's {tokens} tokens evenly. "
                "Change its size, or the number of processes."
            )

    @contextmanager
    def connected(self, device: torch.device) -> Iterator["World"]:
        if self.count > 1 and device.type == "cuda":
            torch.cuda.set_device(device)
        store = None if self.count == 1 else self._store()
        if self.per_video == 1:
            yield World(self, store, None)
            return
        _meet(store, "planned", self.count, _PATIENCE)
        torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        shape = {"video": self.groups, "ring": 1, "ulysses": self.per_video}
        mesh = torch.distributed.init_device_mesh(device.type, (*shape.values(),), mesh_dim_names=(*shape,))
        # Given the whole mesh, diffusers would wait for every group, even one that has no video.
        yield World(self, store, mesh["ring", "ulysses"])
        # Not after an error, when it might wait for a collective that never ends.
        torch.distributed.destroy_process_group()

    def _store(self) -> Any:
        """The launcher's, which outlives a restart and may serve several commands."""
        store, _, _ = next(torch.distributed.rendezvous("env://", timeout=_PATIENCE))
        attempt = f"vsa/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        return torch.distributed.PrefixStore(f"{attempt}/{(store.add(attempt, 1) - 1) // self.count}", store)


def _meet(store: Any, key: str, count: int, patience: timedelta) -> None:
    """Wait for `count` processes. A collective would give up after NCCL's ten minutes, and a download takes longer."""
    if store.add(key, 1) == count:
        store.set(f"{key}, by all", "")
    try:
        store.wait([f"{key}, by all"], patience)
    except torch.distributed.DistError as error:
        raise UserError("the processes are out of step. Run this again with --resume.") from error


class World:
    """What the processes tell each other. It goes through torch.distributed's store, so no group waits for another."""

    def __init__(self, ranks: Ranks, store: Any, mesh: Any) -> None:
        self.ranks, self._store, self._mesh = ranks, store, mesh
        self._alone = Counter[str]()
        self._meetings = 0

    def add(self, counter: str, amount: int = 0) -> int:
        """Returns the sum over all processes."""
        if self._store is not None:
            return self._store.add(counter, amount)
        self._alone[counter] += amount
        return self._alone[counter]

    def from_first_rank(self, value: Any) -> Any:
        """Its `value`, which JSON must be able to hold. Once in a run."""
        if self._store is None:
            return value
        if self.ranks.rank == 0:
            self._store.set("shared", zlib.compress(json.dumps(value).encode()))
        return json.loads(zlib.decompress(self._store.get("shared")))

    def split(self, pipe: Any, uneven: bool) -> None:
        """From now on, every rank of the group must make the same calls of `pipe`."""
        if self._mesh is None:
            return
        self._meet_group(_PATIENCE)
        for transformer in transformers_of(pipe).values():
            if self._mesh.device_type == "cpu":
                allow_parallelism_on_cpu(transformer)
            config = ContextParallelConfig(
                ulysses_degree=self.ranks.per_video, ulysses_anything=uneven, mesh=self._mesh
            )
            transformer.enable_parallelism(config=config)

    def end_video(self, failed: bool, stop: bool) -> bool:
        """Returns whether any rank of the group wants to `stop`.

        A rank that fails alone leaves its group waiting in a collective, and then the group cannot go on.
        """
        if self._mesh is None:
            return stop
        if self._mesh.device_type == "cuda" and not failed:
            torch.cuda.synchronize()
        stopping = f"group {self.ranks.group} stops at {self._meetings}"
        self.add(stopping, int(stop))
        self._meet_group(_PATIENCE_AFTER_A_FAILURE if failed else _PATIENCE)
        return self.add(stopping) > 0

    def _meet_group(self, patience: timedelta) -> None:
        self._meetings += 1
        _meet(
            self._store, f"group {self.ranks.group}, meeting {self._meetings}", self.ranks.per_video, patience
        )

    def wait_for_all(self, progress: Callable[[], int]) -> None:
        """torchrun stops every process as soon as one ends with an error, so none may end early."""
        self.add("finished", 1)
        latest, since = progress(), time.monotonic()
        while self.add("finished") < self.ranks.count:
            time.sleep(_POLLING_SECONDS)
            if (now := progress()) != latest:
                latest, since = now, time.monotonic()
            elif time.monotonic() - since > _PATIENCE.total_seconds():
                raise UserError("the other processes have stopped working. Run this again with --resume.")

    def leave(self) -> None:
        """The first rank goes last, since the store may live in it."""
        self.add("left", 1)
        while self.ranks.rank == 0 and self.add("left") < self.ranks.count:
            time.sleep(_POLLING_SECONDS)
