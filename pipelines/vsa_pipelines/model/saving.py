"""Writing a pipeline whose transformers have changed, and the model card that goes with a result."""

import hashlib
import json
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from safetensors import SafetensorError

from vsa_backend.models._internal import fasth3
from vsa_pipelines.console import UserError, printable
from vsa_pipelines.model.families.model import Model
from vsa_pipelines.model.source import INDEX_FILE, MODULAR_INDEX_FILE, ModelSource
from vsa_pipelines.model.weights.provenance import BASE_FINGERPRINT, BASE_MODEL, shareable
from vsa_pipelines.presets import write_defaults
from vsa_pipelines.request import Request

CARD_FILE = "README.md"

# In the configs that diffusers and transformers save: where the part was loaded from, unless that is a Hub ID.
_LOCAL_ORIGIN = re.compile(rb'(name_or_path":\s*)"(?!\w[\w.-]*/\w[\w.-]*")(?:[^"\\]|\\.)+"')


@contextmanager
def writing_weights(folder: Path, destination: Path, advice: str) -> Iterator[None]:
    """Around writing to `folder` what will be renamed to `destination`, which a failure names.

    Afterwards gives the files the umask's mode, which safetensors ignores.
    """
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write to {destination} ({error}). {advice}") from error
    for file in folder.rglob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)


def write_pipeline(
    folder: Path, source: ModelSource, original: Path, transformers: Mapping[str, Any], defaults: Request
) -> None:
    """The other parts are copied from `original`, the source's folder of weights."""
    for part in source.parts:
        if part in transformers:
            transformers[part].save_pretrained(folder / part)
        elif (original / part).is_dir():
            (folder / part).mkdir(parents=True)
            for file in filter(Path.is_file, (original / part).iterdir()):
                shutil.copyfile(file, folder / part / file.name)
    for name in INDEX_FILE, MODULAR_INDEX_FILE, fasth3.RECIPE_FILE:
        if (original / name).is_file():
            shutil.copyfile(original / name, folder / name)
    _hide_local_folders(folder, shareable(source)[BASE_MODEL])
    write_defaults(folder, defaults)


def _hide_local_folders(pipeline: Path, name: str) -> None:
    quoted = json.dumps(name).encode()
    for config in [*pipeline.glob("*.json"), *pipeline.glob("*/*config.json")]:
        config.write_bytes(_LOCAL_ORIGIN.sub(lambda found: found[1] + quoted, config.read_bytes()))


def write_card(
    folder: Path, source: Model, facts: Mapping[str, Any], *, is_adapter: bool, files: str = ""
) -> None:
    """No caption and no local path goes in. `files` are the options that name what else an adapter needs."""
    named = shareable(source)
    base = named[BASE_MODEL]
    if BASE_FINGERPRINT in named:
        facts = {**facts, "base model's fingerprint": named[BASE_FINGERPRINT]}
    header = ModelCardData(
        base_model=base if source.on_hub else None,
        library_name="diffusers",
        pipeline_tag="image-to-video" if source.needs_image else "text-to-video",
        tags=["video-sparse-attention", "vsa-backend"],
    )
    image = ["--image", "IMAGE"] if source.needs_image else []
    what = "An adapter for sparse attention" if is_adapter else "A video model for sparse attention"
    model = [base, "--adapter", "THIS_ADAPTER"] if is_adapter else ["THIS_MODEL"]
    command = shlex.join(["vsa", "generate", "PROMPT", "--model", *model, *image]) + f" {files}".rstrip()
    rows = "".join(f"| {name} | {value} |\n" for name, value in facts.items())
    text = (
        f"---\n{header.to_yaml()}\n---\n\n# {what}\n\nMade with vsa-backend. The base model's licence applies.\n\n"
        f"    {' '.join(printable(command).splitlines())}\n\n| setting | value |\n| --- | --- |\n{rows}\n"
    ).encode()
    (folder / CARD_FILE).write_bytes(text + _checksum_line(text))


def is_unedited_card(path: Path) -> bool:
    *lines, last = path.read_bytes().splitlines(keepends=True) or [b""]
    return last == _checksum_line(b"".join(lines))


def _checksum_line(text: bytes) -> bytes:
    return f"<!-- Left alone once it is edited: {hashlib.sha256(text).hexdigest()[:12]} -->\n".encode()
