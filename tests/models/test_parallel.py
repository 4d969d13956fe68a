"""Two CPU ranks on loopback. They start once, and each test looks at a part of what they found."""

import datetime
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig
from torch.distributed.fsdp import fully_shard

from tests.models import cases, intercepted_cases
from tests.models.cases import flat, gradients, inputs_for, make, output_after_backward, run
from tests.oracle import relative_error
from vsa_backend import apply_vsa, load_vsa, save_vsa
from vsa_backend.models import measure_error

# Autograd starts its threads at the first backward, one for each device, and a process that has any cannot fork.
# After torch.compile has run it may count a GPU that is not there, so that backward is made here, before any test.
torch.ones((), requires_grad=True).backward()

RANKS = 2
ODD_GRID = (5, 5, 9)
ODD = {"grid": ODD_GRID, "ulysses_anything": True}
SCENARIOS = {
    "wan": {"case": "wan", "mode": "vsa"},
    "wan, pooled, parallel first": {"case": "wan", "mode": "pooled", "parallel_first": True},
    "wan, a timestep per token": {"case": "wan-ti2v", "mode": "vsa"},
    "wan, odd tokens": {"case": "wan", "mode": "vsa", **ODD},
    "wan, indexers": {"case": "wan", "mode": "pooled", "indexers": True},
    "wan, grouped": {"case": "wan", "mode": "grouped"},
    "wan, grouped, odd tokens": {"case": "wan", "mode": "grouped", **ODD},
    "ltx, grouped, parallel first": {"case": "ltx", "mode": "grouped", "parallel_first": True},
    "ltx": {"case": "ltx", "mode": "vsa"},
    "ltx, pooled, parallel first": {"case": "ltx", "mode": "pooled", "parallel_first": True},
    "h3, a tolerance": {"case": "h3", "mode": "grouped", "tolerance": 0.1},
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


def results(
    parallel, case, mode, grid=cases.GRID, parallel_first=False, indexers=False, tolerance=None, **config
):
    """The output, with a tolerance's measured errors, and the gradients or the reason why there are none."""
    source = cases if case in cases.CASES else intercepted_cases
    model, inputs = source.make(case, grid=grid, batch=cases.batch_for(case, mode), num_attention_heads=4)
    if parallel and parallel_first:
        parallelise(model, ulysses_degree=RANKS, **config)
    apply_vsa(model, mode=mode, sparsity=None if tolerance else 0.7, tolerance=tolerance)
    cases.train_gates(model)
    if indexers:
        cases.train_indexers(model)
    if parallel and not parallel_first:
        parallelise(model, ulysses_degree=RANKS, **config)
    model.enable_gradient_checkpointing()
    if (
        source is intercepted_cases
    ):  # these families mend diffusers' plan in each forward, so look at the second
        with measure_error(model) as rows:
            source.run(model, inputs)
    try:
        out = output_after_backward(model, inputs)
    except ValueError as error:
        return source.run(model, inputs), str(error)
    grads = flat(gradients(model))
    if parallel:
        dist.all_reduce(grads)
    return (torch.cat([out, torch.tensor([row[1:] for row in rows]).flatten()]) if tolerance else out), grads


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
    return run(model, inputs)


def one_rank(rank, folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group(
        "cpu:gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(seconds=60)
    )
    with mock.patch.object(dist, "all_gather", gather_uneven):
        found = {name: results(True, **scenario) for name, scenario in SCENARIOS.items()}
    found["pan2"] = refusal_of_pan2()
    found["ring"] = refusal(ring_degree=RANKS)
    found["heads"] = refusal(heads=3)
    found["tokens"] = refusal(grid=ODD_GRID)
    found["bare"] = refusal(cases.set_bare_processor, grid=(4, 6, 9))
    found["sharded"] = save_sharded(folder / "adapter")
    dist.destroy_process_group()
    torch.save(found, folder / f"{rank}.pt")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    """A fork saves each rank its imports, but is safe only on Linux, and before CUDA has started."""
    can_fork = sys.platform == "linux" and not torch.cuda.is_available()
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("fork" if can_fork else "spawn")) as pool:
        list(pool.map(one_rank, range(RANKS), [folder] * RANKS))
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_two_ranks_give_the_one_process_output_and_gradients(scenario, ranks):
    want, want_grads = results(False, **SCENARIOS[scenario])
    for out, grads in (found[scenario] for found in ranks):
        assert relative_error(out, want) < 1e-5
        if scenario.startswith("ltx-2"):
            assert "for inference only" in grads
        else:
            assert relative_error(grads, want_grads) < 1e-4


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
    assert relative_error(run(model, inputs_for("wan", model)), ranks[0]["sharded"]) < 1e-5
