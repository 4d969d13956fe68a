import json
import math

import accelerate
import pytest
import torch

from tests import FIXTURES
from tests.models import cases
from tests.models.cases import add_indexers, flat, generate, indexer_parameters, make, run, train_indexers
from tests.oracle import relative_error
from tests.tiny import tiny_wan_pipeline
from tests.tiny.parts import seeded
from vsa_backend import apply_vsa, load_vsa, remove_vsa, save_vsa, torch_backend
from vsa_backend.models import gate_parameters, settings_of
from vsa_backend.models.watching import watch_layers
from vsa_backend.models.weights.indexer import Indexer

FIXTURE = FIXTURES / "adapter_v1_indexer"
SIZES = torch.tensor([t * h * w for t in (4, 1) for h in (4, 2) for w in (4, 4, 1)])  # of cases.GRID's tiles


def indexed(case="wan", mode="pooled", **config):
    model, inputs = make(case, **config)
    apply_vsa(model, mode=mode, sparsity=0.7, dense_layers=0)
    cases.train_gates(model)
    train_indexers(model)
    return model, inputs


def scores_by_the_formula(indexer, q_mean, k_mean):
    """As docs/finetuning.md gives it, in float64."""
    to_queries, to_keys, to_weights = (weight.detach().cpu().double() for weight in indexer.parameters())
    q, k = q_mean.cpu().double().transpose(1, 2), k_mean.cpu().double().transpose(1, 2)
    root, log_size = math.sqrt(q.shape[-1]), (SIZES / 64).log().double()

    def project(x, matrix):
        return x @ matrix[:, :-2] + log_size[:, None] * matrix[:, -2:-1] + matrix[:, -1:]

    plain, w = q @ k.mT / root + log_size, project(q, to_weights) / root
    keys = k @ to_keys[:, :-1] + log_size[:, None] * to_keys[:, -1:]
    plain, keys = plain - plain.mean(-1, keepdim=True), keys - keys.mean(-2, keepdim=True)
    total = (1 + w[..., :1]) * plain.relu() + (w[..., 1:2] - 1) * (-plain).relu()
    for head, queries in enumerate(project(q, to_queries).chunk(2, -1), 2):
        total += w[..., head, None] * (queries @ keys.mT).relu() / root
    return total


@pytest.mark.parametrize(
    ("device", "backend", "dim", "slack"),
    [("cpu", "torch", 16, 1e-5), pytest.param("cuda", "triton", 128, 2e-2, marks=pytest.mark.gpu)],
)
def test_the_selection_is_the_best_of_the_documented_scores(device, backend, dim, slack):
    indexer = Indexer(3, dim)
    with seeded(0):
        torch.nn.init.normal_(indexer.to_weights)
        means = torch.randn(2, 2, 12, 3, dim).to(device)
    want = scores_by_the_formula(indexer.to(device), *means)
    assert relative_error(indexer.scores(*means, cases.GRID).cpu(), want) < 1e-5
    kept = indexer(*means, cases.GRID, 4, False, backend).to_mask().cpu()
    assert (kept.sum(-1) == 4).all()
    assert (want.where(kept, math.inf).amin(-1) > want.where(~kept, -math.inf).amax(-1) - slack).all()


def test_auto_is_pooled_where_there_is_an_indexer_and_grouped_ignores_it():
    (model, inputs), (plain, _) = indexed(), make()
    want = run(model, inputs)
    for either in model, plain:
        apply_vsa(either, mode="grouped", sparsity=0.7, dense_layers=0)
    assert torch.equal(run(model, inputs), run(plain, inputs))
    apply_vsa(model, mode="auto")
    assert torch.equal(run(model, inputs), want)
    cases.set_bare_processor(model, sparsity=0.7)
    assert torch.equal(run(model, inputs), want)


@pytest.mark.parametrize("case", cases.FAMILIES)
def test_a_new_indexer_changes_nothing_and_a_trained_one_does(case):
    model, inputs = make(case, batch=1 if case == "cosmos" else 2)
    apply_vsa(model, mode="pooled", sparsity=0.7, dense_layers=0)
    want, random_state = run(model, inputs), torch.get_rng_state()
    add_indexers(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(run(model, inputs), want)
    train_indexers(model)
    assert not torch.equal(run(model, inputs), want)


@pytest.mark.parametrize("mode", ["vsa", "pooled"])
def test_layers_attend_to_the_indexers_choice_and_a_watcher_sees_it(mode, monkeypatch):
    used, seen, sparse = [], [], torch_backend.sparse
    monkeypatch.setattr(
        torch_backend, "sparse", lambda *args: used.append(args[0].selection) or sparse(*args)
    )
    model, inputs = indexed(mode=mode)
    with watch_layers(model, lambda _, view: seen.append(view)):
        run(model, inputs)
    assert len(seen) == 2
    for view, selection in zip(seen, used, strict=True):
        best = scores_by_the_formula(view.attn.vsa_indexer, *view.means).topk(4).indices.sort().values
        assert torch.equal(selection.indices.long(), best)
        assert torch.equal(view.selection(4).indices, selection.indices)
    run(model, inputs)
    assert len(seen) == 2


@pytest.mark.parametrize("mode", ["vsa", "pooled"])
def test_adapters_and_save_pretrained_keep_the_indexers(mode, tmp_path):
    model, inputs = indexed(mode=mode)
    save_vsa(model, tmp_path / "adapter")
    model.save_pretrained(tmp_path / "model")
    adapted, reloaded = make()[0], type(model).from_pretrained(tmp_path / "model")
    load_vsa(adapted, tmp_path / "adapter")
    apply_vsa(reloaded)
    for other in (adapted, reloaded):
        assert settings_of(other) == settings_of(model)
        assert gate_parameters(other).keys() == gate_parameters(model).keys()
        assert torch.equal(flat(indexer_parameters(other)), flat(indexer_parameters(model)))
        assert relative_error(run(other, inputs), run(model, inputs)) < 1e-6


def test_the_stored_adapter_still_opens():
    model, inputs = make(num_layers=1)
    load_vsa(model, FIXTURE)
    assert relative_error(run(model, inputs), run(*indexed(num_layers=1))) < 1e-5


def test_an_adapter_without_indexers_drops_the_last_ones_and_a_damaged_one_changes_nothing(tmp_path):
    plain, _ = make()
    apply_vsa(plain)
    save_vsa(plain, tmp_path)
    model, _ = indexed()
    manifest = tmp_path / "vsa_adapter.json"
    whole = manifest.read_text()
    damaged = json.loads(whole)
    damaged["transformers"]["transformer"]["indexers"] = True
    manifest.write_text(json.dumps(damaged))
    with pytest.raises(ValueError, match=r"lacks blocks\.0\.attn1\.vsa_indexer"):
        load_vsa(model, tmp_path)
    assert indexer_parameters(model)
    manifest.write_text(whole)
    load_vsa(model, tmp_path)
    assert not indexer_parameters(model)


def test_remove_vsa_takes_the_indexers_and_says_so():
    (model, inputs), (stock, _) = indexed(), make()
    with pytest.warns(UserWarning, match="deleted the trained indexers"):
        remove_vsa(model)
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert torch.equal(run(model, inputs), run(stock, inputs))


@pytest.mark.parametrize("offload", ["sequential", "block_level", "leaf_level"])
def test_offloaded_indexers_select_and_late_ones_are_refused(offload, tmp_path):
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, sparsity=0.7, dense_layers=0)
    train_indexers(pipe.transformer)
    save_vsa(pipe, tmp_path)
    want = generate(pipe, steps=2)
    if offload == "sequential":
        accelerate.cpu_offload(pipe.transformer, torch.device("cpu"))
    else:
        cpu = torch.device("cpu")
        pipe.transformer.enable_group_offload(cpu, offload_type=offload, num_blocks_per_group=1)
    assert torch.equal(generate(pipe, steps=2), want)
    with pytest.raises(RuntimeError, match="load_vsa before enable_"):
        load_vsa(pipe, tmp_path)
