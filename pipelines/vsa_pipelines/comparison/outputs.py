"""Keeping `vsa compare` and `vsa tune` from replacing a file that is not theirs."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from vsa_pipelines.console import UserError, say
from vsa_pipelines.containers import read_metadata
from vsa_pipelines.files import check_not_inputs
from vsa_pipelines.generation.inputs import files_read
from vsa_pipelines.model.resolve import Job
from vsa_pipelines.text import read_json_object

# The metadata by which a later run knows its own plots and video.
PLOT_MARK = {"Software": "vsa-backend"}
VIDEO_MARK = {"title": "vsa compare"}


def check_outputs(job: Job, prompt_file: Path | None, named: Sequence[Path], derived: Sequence[Path]) -> None:
    """Before any work. The user chose the `named` files, and the command chose the `derived` ones."""
    inputs = files_read(job) + ([prompt_file.expanduser()] if prompt_file else [])
    check_not_inputs([*named, *derived], inputs)
    for path in derived:
        if path.exists() and not _is_ours(path):
            raise UserError(
                f"{path} is in the way, and is not known to be an earlier result of this command. "
                "Move it, or choose another --output."
            )
    if taken := [str(path) for path in (*named, *derived) if path.exists()]:
        say(f"Will replace {', '.join(taken)}")


def _is_ours(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            return {"format_version", "dense", "runs"} <= read_json_object(path).keys()
        if path.suffix == ".mp4":
            return VIDEO_MARK.items() <= (read_metadata(path) or {}).items()
        with Image.open(path) as image:
            return PLOT_MARK.items() <= image.info.items()
    except (OSError, UserError, Image.DecompressionBombError):
        return False
