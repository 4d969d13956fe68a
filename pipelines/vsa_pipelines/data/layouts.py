"""Recognising how a data set is laid out, and listing its clips."""

import os
import reprlib
from collections.abc import Iterator
from pathlib import Path

from vsa_pipelines.console import UserError
from vsa_pipelines.data.clips import (
    VIDEO_SUFFIXES,
    Clip,
    FileFinder,
    Row,
    clean_captions,
    folded,
    names_a_video,
)
from vsa_pipelines.data.tables import COLUMNS, TABLE_SUFFIXES, Report, read_table
from vsa_pipelines.text import read_text

FASTVIDEO_MANIFEST = "videos2caption.json"
MANIFESTS = ("metadata.csv", "metadata.tsv", "metadata.json", "metadata.jsonl", FASTVIDEO_MANIFEST)
LESSER_MANIFESTS = ("captions.json", "dataset.json")  # used only where no clip has a caption beside it
VIDEO_LISTS = ("videos.txt", "video.txt")
CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")

_STILL_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif", ".heic", ".jxl")


def find_clips(data: Path, report: Report, encoding: str | None = None) -> list[Clip]:
    """The clips of a folder or manifest, or the prompts of a lone list. `report` hears of each skip."""
    if not data.exists():
        raise UserError(f"{data} does not exist. Give a folder of clips, a manifest or a prompt list.")
    index = _index_of(data) if data.is_dir() else data
    if index is None:
        clips = list(_clips_with_sidecars(data, report, encoding))
        _report_stills(data, report)
    elif index.suffix.lower() not in (*TABLE_SUFFIXES, ".txt"):
        raise UserError(f"{index} is not a manifest ({', '.join(TABLE_SUFFIXES)}, .txt). Give its folder.")
    elif lists := _paired_lists(index):
        clips = list(_locate(read_paired_lists(*lists, encoding), index, report))
    else:
        rows = _read_rows(index, report, encoding)
        clips = (
            list(_locate(rows, index, report)) if any(row.video for row in rows) else _prompts(rows, report)
        )
    if not clips:
        raise UserError(
            f"no clip with a caption in {data}. Put clip.txt beside each clip.mp4, pair videos.txt with "
            "prompts.txt by line, or list files that exist in metadata.csv, .json or .jsonl."
        )
    return clips


def read_prompt_list(path: Path, report: Report, encoding: str | None = None) -> list[Clip]:
    """The prompts of a text file or a table, whatever videos it names."""
    return _prompts(_read_rows(path, report, encoding), report)


def _read_rows(path: Path, report: Report, encoding: str | None) -> list[Row]:
    table = read_table(path, ("video", "prompt"), encoding, report)
    if not table.records:
        raise UserError(f"{path} lists no clips or prompts.")
    rows = [_row(place, cells.get("video", ""), cells.get("prompt", "")) for place, cells in table.records]
    captions = [caption for row in rows for caption in row.captions]
    # Videos in a column of another name must not turn a manifest into a list of prompts.
    misplaced = not any(row.video for row in rows) and any(
        map(names_a_video, [*table.unused.values(), *captions])
    )
    if misplaced or not captions:
        videos, texts = (", ".join(COLUMNS[column]) for column in ("video", "prompt"))
        raise UserError(f"{rows[0].place}: a record needs one of {videos} and one of {texts}.")
    return rows


def _row(place: str, video: object, caption: object) -> Row:
    captions = caption if isinstance(caption, list) else [caption]
    if not isinstance(video, str):
        raise UserError(f"{place}: the video must be a path in quotes, got {reprlib.repr(video)}.")
    if not all(isinstance(text, str) for text in captions):
        raise UserError(f"{place}: the caption must be text or a list of texts, got {reprlib.repr(caption)}.")
    return Row(place, video, clean_captions(*captions))


def _prompts(rows: list[Row], report: Report) -> list[Clip]:
    """The captions of one video are alternatives. Without a video, each is a prompt of its own."""
    clips = []
    for row in rows:
        if not row.captions:
            report(f"skipped {row.place}: it has no prompt")
        elif row.video:
            clips.append(Clip(None, row.captions))
        else:
            clips += [Clip(None, (caption,)) for caption in row.captions]
    return clips


def _only(folder: Path, names: tuple[str, ...]) -> Path | None:
    """The one file in `folder` with any of `names`. The text beside `video.mp4` is a caption, not a list."""
    files = sorted(folder.iterdir())
    sidecars = {folded(path.stem) + ".txt" for path in files if path.suffix.lower() in VIDEO_SUFFIXES}
    found = [path for path in files if folded(path.name) in set(names) - sidecars]
    if len(found) > 1:
        raise UserError(
            f"{folder} holds both {found[0].name} and {found[1].name}. Give one of them as --data."
        )
    return found[0] if found else None


def _index_of(folder: Path) -> Path | None:
    """The file that lists the folder's contents, if there is one."""
    index = _only(folder, MANIFESTS) or _only(folder, VIDEO_LISTS)
    if index is not None:
        return index
    if not any(_files_under(folder, VIDEO_SUFFIXES)):
        return _only(folder, CAPTION_LISTS)
    finder = FileFinder()
    has_sidecars = any(_sidecar(finder, video) for video in _files_under(folder, VIDEO_SUFFIXES))
    return None if has_sidecars else _only(folder, LESSER_MANIFESTS)


def _paired_lists(path: Path) -> tuple[Path, Path] | None:
    """The list of videos and the list of captions, given either."""
    if folded(path.name) in VIDEO_LISTS:
        captions = _only(path.parent, CAPTION_LISTS)
        if captions is None:
            raise UserError(f"{path} needs its captions beside it, in one of {', '.join(CAPTION_LISTS)}.")
        return path, captions
    videos = _only(path.parent, VIDEO_LISTS) if folded(path.name) in CAPTION_LISTS else None
    return (videos, path) if videos else None


def _locate(rows: list[Row], index: Path, report: Report) -> Iterator[Clip]:
    folders = [index.parent, index.parent / "videos"]
    if folded(index.name) == FASTVIDEO_MANIFEST:
        folders.reverse()
    finder = FileFinder()
    for row in rows:
        name = row.video.strip().strip('"')  # Windows' "Copy as path" adds the quotes
        video = next(filter(None, (finder.find(folder, name) for folder in folders)), None)
        if not name:
            report(f"skipped {row.place}: it names no video")
        elif video is None:
            report(f"skipped {row.place}: {name} was not found in {folders[0]}")
        elif not row.captions:
            report(f"skipped {row.place}: {name} has no caption")
        else:
            yield Clip(video, row.captions)


def _files_under(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not _hidden_or_loop(Path(parent, name)))
        for name in sorted(files):
            if name.lower().endswith(suffixes) and not name.startswith("."):
                yield Path(parent, name)


def _hidden_or_loop(folder: Path) -> bool:
    return folder.name.startswith(".") or folder.resolve() in (parent.resolve() for parent in folder.parents)


def _sidecar(finder: FileFinder, file: Path) -> Path | None:
    return finder.find(file.parent, f"{file.stem}.txt") or finder.find(file.parent, f"{file.name}.txt")


def _report_stills(folder: Path, report: Report) -> None:
    """Those with a caption of their own, which a clip's thumbnail does not have."""
    finder = FileFinder()
    of_clips = {_sidecar(finder, video) for video in _files_under(folder, VIDEO_SUFFIXES)} | {None}
    if stills := [
        file for file in _files_under(folder, _STILL_SUFFIXES) if _sidecar(finder, file) not in of_clips
    ]:
        report(
            f"skipped {len(stills)} captioned images, such as {stills[0]}: stills and WebP are not trained on. "
            "Convert an animated one to mp4"
        )


def _clips_with_sidecars(folder: Path, report: Report, encoding: str | None) -> Iterator[Clip]:
    finder = FileFinder()
    for video in _files_under(folder, VIDEO_SUFFIXES):
        sidecar = _sidecar(finder, video)
        if sidecar is None:
            report(f"skipped {video}: there is no {video.stem}.txt beside it")
        elif captions := clean_captions(read_text(sidecar, encoding)):
            yield Clip(video, captions)
        else:
            report(f"skipped {video}: {sidecar.name} is empty")


def _lines(path: Path, text: str) -> dict[int, str]:
    """The lines that are not blank, by line number."""
    numbered = enumerate(text.split("\n"), 1)
    lines = {number: line.strip().lstrip("\ufeff") for number, line in numbered if clean_captions(line)}
    if not lines:
        raise UserError(f"{path} is empty.")
    return lines


def read_paired_lists(video_list: Path, caption_list: Path, encoding: str | None) -> list[Row]:
    """Pair two files by line. A blank line is spacing or a missing entry: whichever makes the files agree."""
    videos, captions = (_lines(path, read_text(path, encoding)) for path in (video_list, caption_list))
    same_length = max(videos) == max(captions)
    if same_length and (videos.keys() <= captions.keys() or captions.keys() <= videos.keys()):
        pairs = [(number, number) for number in sorted(videos.keys() | captions.keys())]
    elif not same_length and len(videos) == len(captions):
        pairs = list(zip(videos, captions, strict=True))
    else:
        raise UserError(
            f"{video_list} has {len(videos)} videos and {caption_list} has {len(captions)} captions, and at "
            f"line {min(videos.keys() ^ captions.keys())} only one of them has an entry. "
            "Put each caption on the same line as its video."
        )
    return [
        Row(f"{video_list}, line {video}", videos.get(video, ""), clean_captions(captions.get(caption, "")))
        for video, caption in pairs
    ]
