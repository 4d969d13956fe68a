"""Reading a training checkpoint: `state.json`, and shards with the trained weights and the optimizer's state.

Under FSDP each process writes its own rows of every tensor. Any number of processes can read them back.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from vsa_pipelines.console import UserError
from vsa_pipelines.files import checksum
from vsa_pipelines.text import read_json_object

FORMAT_VERSION = 1
STATE_FILE = "state.json"


def shard_file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"shard-{rank:05d}.safetensors"


def stored_name(part: str, name: str) -> str:
    """Of a weight of one of the pipeline's transformers."""
    return name if part == "transformer" else f"{part}.{name}"


@contextmanager
def reading_state(checkpoint: Path) -> Iterator[dict[str, Any]]:
    """Yields the content of `state.json`, and turns what a damaged checkpoint raises into one message."""
    content = read_json_object(checkpoint / STATE_FILE)
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise UserError(
            f"{checkpoint} has format version {version!r}, and this release reads {FORMAT_VERSION}. "
            "Resume with the release that wrote it."
        )
    try:
        yield content
    except (KeyError, TypeError, ValueError, FileNotFoundError, SafetensorError) as error:
        raise UserError(
            f"{checkpoint} is damaged ({error}). Move it away, and use the checkpoint before it."
        ) from error


class Shards:
    def __init__(self, files: list[Any]) -> None:
        self._files = files
        self.keys = set(files[0].keys())

    def joined(self, key: str) -> torch.Tensor:
        return torch.cat([file.get_tensor(key) for file in self._files])

    def scalar(self, key: str) -> torch.Tensor:
        return self._files[0].get_tensor(key).clone()


@contextmanager
def reading_shards(checkpoint: Path) -> Iterator[Shards]:
    with reading_state(checkpoint) as content, ExitStack() as stack:
        paths = [shard_file(checkpoint, rank) for rank in range(content["shards"])]
        checksums = content.get("sha256", ())  # the first release has none
        for path, recorded in zip(paths, checksums, strict=False):
            if checksum(path) != recorded:
                raise ValueError(f"{path.name} does not match its checksum")
        yield Shards([stack.enter_context(safe_open(path, "pt")) for path in paths])
