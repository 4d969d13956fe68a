import os
import sys

import pytest
from accelerate.state import AcceleratorState

from tests import ROOT
from tests.pipelines.finetune.runs import Runs, write_data, write_model
from vsa_pipelines.finetune import run
from vsa_pipelines.finetune.sampling import Sampler


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A model, four clips and their cache. Tests that change any of them work on a copy."""
    folder = tmp_path_factory.mktemp("finetune")
    write_model(folder / "model")
    write_data(folder / "data")
    return folder


@pytest.fixture
def runs(shared, tmp_path, capsys):
    yield Runs(shared, tmp_path, capsys)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def sampled(monkeypatch):
    """The latents of each sample that training makes."""
    seen, call = [], Sampler.__call__

    def recording(self, prompts, seeds, output_type, **conditions):
        seen.append(call(self, prompts, seeds, "latent", **conditions))
        return call(self, prompts, seeds, output_type, **conditions)

    monkeypatch.setattr(Sampler, "__call__", recording)
    return seen


@pytest.fixture(autouse=True)
def children_find_the_code(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [ROOT, ROOT / "pipelines", *sys.path])))


@pytest.fixture
def trainers(monkeypatch):
    """The trainer of each run, once it has ended."""
    seen, save = [], run.save_result
    monkeypatch.setattr(
        run, "save_result", lambda trainer, *rest: (seen.append(trainer), save(trainer, *rest))
    )
    return seen
