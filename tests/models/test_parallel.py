"""Two CPU ranks on loopback. They start once, and each test looks at a part of what they found."""

import datetime
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig
from torch.distributed.fsdp import fully_shard

from tests.models import cases, intercepted_cases
from tests.models.cases import flat, gradients, inputs_for, loss, make, run
from tests.oracle import relative_error
from vsa_backend import apply_vsa, load_vsa, save_vsa

RANKS = 2
ODD_GRID = (5, 5, 9)
SCENARIOS = {
    "wan": {"case": "wan", "mode": "vsa"},
    "wan, pooled, parallel first": {"case": "wan", "mode": "pooled", "parallel_first": True},
    "wan, a timestep per token": {"case": "wan-ti2v", "mode": "vsa"},
    "wan, odd tokens": {"case": "wan", "mode": "vsa", "grid": ODD_GRID, "ulysses_anything": True},
    "wan, indexers": {"case": "wan", "mode": "pooled", "indexers": True},
    "wan, grouped": {"case": "wan", "mode": "grouped"},
    "wan, grouped, odd tokens": {
        "case": "wan",
        "mode": "grouped",
        "grid": ODD_GRID,
        "ulysses_anything": True,
    },
    "ltx, grouped, parallel first": {"case": "ltx", "mode": "grouped", "parallel_first": True},
    "ltx": {"case": "ltx", "mode": "vsa"},
    "ltx, pooled, parallel first": {"case": "ltx", "mode": "pooled", "parallel_first": True},
}

ODD = {"grid": ODD_GRID, "ulysses_anything": True}
INTERCEPTED_SCENARIOS = {
    "h3, grouped": {"case": "h3", "mode": "grouped"},
    "h3, parallel first, odd tokens": {
        "case": "h3",
        "mode": "vsa",
        "parallel_first": True,
        "grid": (4, 5, 9),
        "ulysses_anything": True,
    },
    "ltx-2, grouped, parallel first": {"case": "ltx-2", "mode": "grouped", "parallel_first": True},
    "ltx-2, a timestep per token, odd tokens": {"case": "ltx-2, gated heads", "mode": "vsa", **ODD},
}


def parallelise(model, **config):
    # diffusers picks a device by the rank modulo the number of accelerators, which is 0 here.
    mesh_shape = (config.get("ring_degree", 1), config.get("ulysses_degree", 1))
    mesh = dist.init_device_mesh("cpu", mesh_shape, mesh_dim_names=("ring", "ulysses"))
    with mock.patch("torch.accelerator.device_count", return_value=RANKS):
        model.enable_parallelism(config=ContextParallelConfig(mesh=mesh, **config))


def gather_uneven(outputs, tensor, group):
    """diffusers gathers shares of unequal length, which NCCL can do and Gloo cannot."""
    outputs[dist.get_rank(group)].copy_(tensor)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)


def errors_against_one_process(case, mode, grid=cases.GRID, parallel_first=False, indexers=False, **config):
    def results(parallel):
        model, inputs = make(case, grid=grid, batch=2, num_attention_heads=4)
        if parallel and parallel_first:
            parallelise(model, ulysses_degree=RANKS, **config)
        apply_vsa(model, mode=mode, sparsity=0.7)
        cases.train_gates(model)
        if indexers:
            cases.train_indexers(model)
        if parallel and not parallel_first:
            parallelise(model, ulysses_degree=RANKS, **config)
        model.enable_gradient_checkpointing()
        loss(model, inputs).backward()
        grads = flat(gradients(model))
        if parallel:
            dist.all_reduce(grads)
        return run(model, inputs), grads

    return list(map(relative_error, results(parallel=True), results(parallel=False)))


def intercepted_errors(case, mode, grid=cases.GRID, parallel_first=False, **config):
    """The error of the output, and that of the gradients or the reason why there are none."""

    def results(parallel):
        model, inputs = intercepted_cases.make(case, grid=grid, batch=2, num_attention_heads=4)
        steps = [lambda: apply_vsa(model, mode=mode, sparsity=0.7)]
        steps += [lambda: parallelise(model, ulysses_degree=RANKS, **config)] * parallel
        for step in reversed(steps) if parallel_first else steps:
            step()
        cases.train_gates(model)
        model.enable_gradient_checkpointing()
        out = [intercepted_cases.run(model, inputs) for _ in range(2)][-1]
        try:
            intercepted_cases.loss(model, inputs).backward()
        except ValueError as error:
            return out, str(error)
        grads = flat(gradients(model))
        if parallel:
            dist.all_reduce(grads)
        return out, grads

    (out, grads), (want, want_grads) = results(parallel=True), results(parallel=False)
    return relative_error(out, want), grads if isinstance(grads, str) else relative_error(grads, want_grads)


def refusal_of_pan2():
    model, inputs = intercepted_cases.make("pan2")
    apply_vsa(model)
    parallelise(model, ulysses_degree=RANKS)
    with pytest.raises(ValueError, match="PAN2") as error:
        run(model, inputs)
    return str(error.value)


def refusal(patch=apply_vsa, grid=cases.GRID, heads=2, **config):
    model, inputs = make(grid=grid, num_attention_heads=heads)
    parallelise(model, **config or {"ulysses_degree": RANKS})
    try:
        patch(model)
        run(model, inputs)
    except ValueError as error:
        return str(error)
    return "no error"


def save_sharded(folder):
    """A plan has to get through FSDP's hooks, too."""
    model, inputs = make()
    apply_vsa(model, mode="vsa", sparsity=0.7)
    cases.train_gates(model)
    cases.add_trained_lora(model)
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    save_vsa(model, folder)
    return run(model, inputs).tolist()


def one_rank(rank, folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group(
        "cpu:gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(seconds=60)
    )
    with mock.patch.object(dist, "all_gather", gather_uneven):
        found = {name: errors_against_one_process(**scenario) for name, scenario in SCENARIOS.items()}
        found |= {name: intercepted_errors(**scenario) for name, scenario in INTERCEPTED_SCENARIOS.items()}
    found["pan2"] = refusal_of_pan2()
    found["ring"] = refusal(ring_degree=RANKS)
    found["heads"] = refusal(heads=3)
    found["tokens"] = refusal(grid=ODD_GRID)
    found["bare"] = refusal(cases.set_bare_processor, grid=(4, 6, 9))
    found["sharded"] = save_sharded(folder / "adapter")
    dist.destroy_process_group()
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(RANKS, mp_context=context) as pool:
        return list(pool.map(one_rank, range(RANKS), [folder] * RANKS))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_two_ranks_give_the_one_process_output_and_gradients(scenario, ranks):
    for found in ranks:
        output_error, gradient_error = found[scenario]
        assert output_error < 1e-5
        assert gradient_error < 1e-4


@pytest.mark.parametrize("scenario", INTERCEPTED_SCENARIOS)
def test_two_ranks_give_h3s_output_and_gradients_and_ltx2s_output(scenario, ranks):
    for found in ranks:
        output_error, gradients_found = found[scenario]
        assert output_error < 1e-5
        assert (
            gradients_found < 1e-4 if scenario.startswith("h3") else "for inference only" in gradients_found
        )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pan2", "leave out enable_parallelism"),
        ("ring", "does not support ring attention"),
        ("heads", "3 heads. Valid degrees: 1, 3"),
        ("tokens", "225 tokens: pass ulysses_anything=True"),
        ("bare", "call apply_vsa(pipe)"),
    ],
)
def test_what_cannot_work_is_refused_on_every_rank(name, message, ranks):
    assert all(message in found[name] for found in ranks)


def test_an_adapter_is_gathered_from_fsdp_shards(ranks, folder):
    model, _ = make()
    load_vsa(model, folder / "adapter")
    assert relative_error(run(model, inputs_for("wan", model)), torch.tensor(ranks[0]["sharded"])) < 1e-5
