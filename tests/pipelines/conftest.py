from dataclasses import dataclass
from functools import partial

import pytest
import torch
from diffusers import HunyuanVideo15Pipeline, MiniMaxH3ModularPipeline
from matplotlib.figure import Figure
from torch._dynamo.testing import CompileCounter

from tests.pipelines.helpers import save, save_undrawn, without_weights
from tests.shortcuts import each_grouping_once
from tests.tiny import tiny_wan_pipeline
from vsa_pipelines.cli import main
from vsa_pipelines.model.source import ModelSource


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def smaller_pipelines():
    """Sizes that diffusers fixes in a pipeline, where a tiny model's config cannot set them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MiniMaxH3ModularPipeline, "text_encoder_layer", 1)  # for 50
        for name in "vision_num_semantic_tokens", "tokenizer_2_max_length":  # for 729 and 256
            fixed = property(lambda _: 32, lambda *_: None)
            patch.setattr(HunyuanVideo15Pipeline, name, fixed, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_skeletons():
    """Every command builds the VAE and the encoders on the meta device, only to read their sizes."""
    built, build = {}, ModelSource.skeleton

    def skeleton(model, part):
        config = model.folder / part / "config.json"
        if part.startswith("transformer") or not config.is_file():
            return build(model, part)
        key = (*model.parts[part], config.read_bytes())
        if key not in built:
            built[key] = build(model, part)
        return built[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelSource, "skeleton", skeleton)
        yield


@pytest.fixture(scope="package", autouse=True)
def groupings():
    with each_grouping_once():
        yield


@pytest.fixture(autouse=True)
def undrawn_plots(request, monkeypatch):
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(Figure, "savefig", save_undrawn)


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    return save(tiny_wan_pipeline(), tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def weightless(wan):
    """Whatever the command says about this model, it says before any weights load."""
    return without_weights(wan, wan.with_name("weightless"))


@pytest.fixture
def graphs(monkeypatch):
    """A compiler that only counts graphs stands in for Inductor."""
    torch.compiler.reset()
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    yield counter
    torch.compiler.reset()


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


@pytest.fixture(autouse=True)
def nothing_compiles_ahead(monkeypatch):
    """Many tests only pretend to have a GPU, and none should leave threads behind."""
    monkeypatch.setattr("vsa_backend.models.calls.compile_attention_ahead", lambda *_: None)
