"""`python -m vsa_backend.comfyui PATH`"""

import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

from vsa_backend.comfyui import NODE_CLASS_MAPPINGS

LINE = "from vsa_backend.comfyui import NODE_CLASS_MAPPINGS"


@pytest.fixture
def nodes(tmp_path):
    folder = tmp_path / "my portable" / "ComfyUI" / "custom_nodes"
    folder.mkdir(parents=True)
    return folder


def install(path):
    with mock.patch.object(sys, "argv", ["comfyui", str(path)]):
        runpy.run_module("vsa_backend.comfyui", run_name="__main__")


def assert_installed(nodes):
    (file,) = nodes.iterdir()
    assert runpy.run_path(file)["NODE_CLASS_MAPPINGS"] is NODE_CLASS_MAPPINGS


@pytest.mark.parametrize("path", [".", "..", "../..", "../custom_nodes/"])
def test_each_folder_that_a_user_may_name_gets_the_node(path, nodes, monkeypatch):
    monkeypatch.chdir(nodes)
    install(path)
    assert_installed(nodes)


@pytest.mark.parametrize(
    "earlier", [f"{LINE}\n".encode(), f'"{LINE}" \r\n'.encode(), f"{LINE}\r\n".encode("utf-16")]
)
def test_what_a_shells_echo_wrote_is_replaced(earlier, nodes):
    (nodes / "vsa.py").write_bytes(earlier)
    install(nodes)
    assert_installed(nodes)


def test_a_file_that_is_not_ours_stays(nodes, capsys):
    (nodes / "vsa.py").write_text(theirs := f"{LINE}\nimport more\n")
    with pytest.raises(SystemExit, match="1"):
        install(nodes)
    assert "vsa.py exists and holds something else" in capsys.readouterr().err
    assert (nodes / "vsa.py").read_text() == theirs


@pytest.mark.parametrize(("name", "message"), [(".", "has no custom_nodes"), ("typo", "is not a folder")])
def test_another_folder_is_refused(name, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        install(tmp_path / name)
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_write_that_fails_leaves_the_node_as_it_was(nodes, capsys):
    install(nodes)
    with mock.patch.object(Path, "replace", side_effect=PermissionError("in use")), pytest.raises(SystemExit):
        install(nodes)
    assert "not installed: in use" in capsys.readouterr().err
    assert_installed(nodes)
