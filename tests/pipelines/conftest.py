from dataclasses import dataclass

import pytest

from tests.pipelines.helpers import save, without_weights
from tests.tiny import tiny_wan_pipeline
from vsa_pipelines.cli import main


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    return save(tiny_wan_pipeline(), tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def weightless(wan):
    """Whatever the command says about this model, it says before any weights load."""
    return without_weights(wan, wan.with_name("weightless"))


@pytest.fixture
def vsa(capsys, tmp_path, monkeypatch):
    """Runs the command in `tmp_path`, on the CPU unless told otherwise."""
    monkeypatch.chdir(tmp_path)

    def run(command, *args, status=0):
        capsys.readouterr()
        try:
            returned = main([command, "--device", "cpu", *map(str, args)])
        except SystemExit as stop:
            returned = stop.code
        finished = Finished(returned, *capsys.readouterr())
        assert finished.status == status, finished.err
        return finished

    return run
