"""The prompts to run, and the file that each one's video goes to."""

import itertools
import os
from pathlib import Path

from vsa_pipelines.console import UserError
from vsa_pipelines.data.clips import clean_captions
from vsa_pipelines.data.layouts import read_lines
from vsa_pipelines.files import check_writable

_TABLES = (".csv", ".tsv", ".json", ".jsonl")


def clean_prompt(prompt: str) -> str:
    """Cleaned as training captions are, since pasting brings no-break spaces and split accents."""
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise UserError("the prompt is not in the terminal's encoding. Put it in a --prompt-file.") from error
    if not (cleaned := clean_captions(prompt)):
        raise UserError("the prompt is empty. Describe the video, in quotes.")
    return cleaned[0]


def read_prompts(path: Path) -> list[str]:
    """One prompt a line, without the blank lines."""
    if path.suffix.lower() in _TABLES:
        raise UserError(f"{path} is a {path.suffix} file. Give plain text with one prompt a line.")
    return [clean_prompt(line) for line in read_lines(path).values()]


def output_paths(output: str | None, count: int) -> list[Path]:
    """A named file, numbered if there are several videos; in a folder, names that are not yet taken."""
    path = Path(output or ".").expanduser()
    if output is None or output.endswith(("/", os.sep)) or path.is_dir():
        names = (path / f"video-{number:03}.mp4" for number in itertools.count(1))
        paths = list(itertools.islice((name for name in names if not name.exists()), count))
    elif path.suffix.lower() != ".mp4":
        raise UserError(
            f"videos are written as mp4: name a file such as out.mp4, or a folder such as {path}/"
        )
    elif count == 1:
        paths = [path]
    else:
        paths = [path.with_stem(f"{path.stem}-{number:03}") for number in range(1, count + 1)]
    check_writable(paths[0].parent)
    if special := [path for path in paths if path.exists() and not path.is_file()]:
        raise UserError(f"{special[0]} exists and is not a file. Choose another output.")
    return paths
