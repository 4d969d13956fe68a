"""The prompts to run, and the file that each one's video goes to."""

import argparse
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.clips import clean_captions
from vsa_pipelines.data.layouts import read_prompt_list
from vsa_pipelines.files import check_writable


def clean_prompt(prompt: str) -> str:
    """Cleaned as training captions are, since pasting brings no-break spaces and split accents."""
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise UserError("the prompt is not in the terminal's encoding. Put it in a --prompt-file.") from error
    if not (cleaned := clean_captions(prompt)):
        raise UserError("the prompt is empty. Describe the video, in quotes.")
    return cleaned[0]


def read_prompts(path: Path, encoding: str | None = None) -> list[str]:
    """Of an entry with several captions, the first."""
    return [clip.captions[0] for clip in read_prompt_list(path, say, encoding)]


def given_prompts(args: argparse.Namespace) -> list[str]:
    return read_prompts(args.prompt_file, args.encoding) if args.prompt_file else [clean_prompt(args.prompt)]


def names_a_folder(output: str | None) -> bool:
    return output is None or output.endswith(("/", os.sep)) or Path(output).expanduser().is_dir()


def output_paths(output: str | None, count: int) -> list[Path]:
    """A named file, numbered if there are several videos; in a folder, names that are not yet taken."""
    path = Path(output or ".").expanduser()
    if names_a_folder(output):
        paths = list(itertools.islice(_free_names(path), count))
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


@contextmanager
def claimed_name(folder: Path) -> Iterator[Path]:
    """The next free name, held by an empty file until the video replaces it: another run may be writing here too."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in _free_names(folder):
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    try:
        yield path
    except BaseException:
        path.unlink()
        raise


def _free_names(folder: Path) -> Iterator[Path]:
    names = (folder / f"video-{number:03}.mp4" for number in itertools.count(1))
    return (name for name in names if not os.path.lexists(name))
