from unittest import mock

import pytest
from accelerate.state import AcceleratorState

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
    """The latents of each sample that training makes, but for those of the held-out prompts."""
    seen, call = [], Sampler.__call__

    def recording(sampler, *args, **conditions):
        steps, scheduler = [], sampler._pipe.scheduler
        step = scheduler.step
        with mock.patch.object(scheduler, "step", lambda *a, **k: steps.append(step(*a, **k)) or steps[-1]):
            frames = call(sampler, *args, **conditions)
        if args[1][0] < 2**63:
            seen.append(steps[-1][0])
        return frames

    monkeypatch.setattr(Sampler, "__call__", recording)
    return seen


@pytest.fixture
def trainers(monkeypatch):
    """The trainer of each run, once it has ended."""
    seen, save = [], run.save_result
    monkeypatch.setattr(
        run, "save_result", lambda trainer, *rest: (seen.append(trainer), save(trainer, *rest))
    )
    return seen
