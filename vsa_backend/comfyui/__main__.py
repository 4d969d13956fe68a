"""`python -m vsa_backend.comfyui PATH` writes the file by which ComfyUI finds the node."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

_FILE = "vsa.py"
_IMPORT = b"from vsa_backend.comfyui import NODE_CLASS_MAPPINGS"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m vsa_backend.comfyui",
        description="Add the VideoSparseAttention node to ComfyUI. Run this with the Python that runs ComfyUI.",
    )
    parser.add_argument(
        "path",
        type=Path,
        help="ComfyUI's folder, its custom_nodes, or the outer folder of the portable build",
    )
    path = parser.parse_args(argv).path.expanduser()
    try:
        file = _custom_nodes(path) / _FILE
        _install(file)
    except OSError as error:
        parser.exit(1, f"error: the node was not installed: {error}\n")
    print(f"Wrote {file}. Restart ComfyUI, and find VideoSparseAttention under advanced/model.")


def _custom_nodes(path: Path) -> Path:
    for folder in path / "custom_nodes", path / "ComfyUI" / "custom_nodes":
        if folder.is_dir():
            return folder
    if path.is_dir() and "custom_nodes" in (path.name, path.resolve().name):
        return path
    problem = "has no custom_nodes folder" if path.is_dir() else "is not a folder"
    raise FileNotFoundError(f"{path} {problem}. Give ComfyUI's folder, the one that holds custom_nodes")


def _install(file: Path) -> None:
    if file.exists() and not _is_ours(file):
        raise FileExistsError(f"{file} exists and holds something else. Rename it, and run this again")
    temporary = file.with_name(f".{file.name}.{os.getpid()}.tmp")
    try:
        temporary.write_bytes(_IMPORT + b"\n")
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)


def _is_ours(file: Path) -> bool:
    """Also as a shell's `echo` writes the line: cmd.exe keeps the quotes, and PowerShell writes UTF-16."""
    around = b'\xff\xfe\xef\xbb\xbf" \r\n'  # byte order marks, quotes and white space
    return file.is_file() and file.read_bytes().replace(b"\0", b"").strip(around) == _IMPORT


if __name__ == "__main__":
    main()
