"""What the machine lacks is one line, and no traceback."""

import os
import subprocess
import sys

import pytest
import torch

from vsa_pipelines import export
from vsa_pipelines.cli import main

EXPORT = ["export", "--adapter", "a", "-o", "b"]


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_the_host_out_of_memory(monkeypatch, capsys, allocate):
    monkeypatch.setattr(export, "export", lambda *_: allocate(2**60))
    assert main(EXPORT) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "ran out of RAM" in line


def test_a_dead_pipe_leaves_nothing_for_python_to_fail_on_as_it_exits(monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    monkeypatch.setattr(export, "export", lambda *_: print("Wrote b", flush=True))
    with os.fdopen(writing, "w") as pipe, monkeypatch.context() as patch:  # closing it flushes it
        patch.setattr("sys.stdout", pipe)
        assert main(EXPORT) == 0


def test_another_runtime_error_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(export, "export", lambda *_: torch.empty(-1))
    with pytest.raises(RuntimeError, match="negative"):
        main(EXPORT)


def test_compiling_with_no_compiler_is_refused_before_loading(vsa, weightless, tmp_path):
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "g++"),)}):
        said = vsa("generate", "a cat", "--model", weightless, "--compile", "on", status=1).err
    assert "needs a C++ compiler" in said.splitlines()[-1]


@pytest.mark.parametrize("status", [0, 1])
def test_the_program_ends_with_its_status_its_output_and_its_exit_handlers(status):
    program = f"""
import atexit
from vsa_pipelines import cli

def main():
    atexit.register(print, "tidied")
    print("made")
    return {status}

cli.main = main
cli.run_program()
"""
    environment = os.environ | {"PYTHONUNBUFFERED": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert (ended.returncode, ended.stdout, ended.stderr) == (status, "made\ntidied\n", "")
