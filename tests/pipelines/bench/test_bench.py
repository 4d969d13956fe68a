"""What `vsa bench` would time, at toy size. Times themselves are not tested."""

import dataclasses
import json
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests import oracle
from tests.oracle import relative_error
from vsa_backend import video_sparse_attention
from vsa_backend.models._internal import describe_call
from vsa_backend.ops import group_tokens
from vsa_pipelines import cli
from vsa_pipelines.bench import blocks, masks, op, peers, report, video
from vsa_pipelines.bench.op import StageBenchmark
from vsa_pipelines.bench.workloads import Workload
from vsa_pipelines.commands import bench
from vsa_pipelines.console import UserError

CPU = torch.device("cpu")
TOY = Workload("toy", (5, 8, 9), heads=2, sparsity=0.7, dim=64)
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine without a GPU")


def run_cases(benchmark):
    with torch.enable_grad():
        return {case.name: case.function(*case.inputs) for case in benchmark.cases(CPU)}


def toy_block(benchmark, config):
    """With 70 video tokens, and at most 64 of each kind of text."""

    def inputs(*arguments):
        given = benchmark.inputs(*arguments)
        texts = [name for name in given if "encoder" in name or name == "image_embeds"]
        return given if benchmark is blocks.H3 else given | {name: given[name][:, :64] for name in texts}

    return dataclasses.replace(benchmark, grid=(2, 5, 7), config=config, inputs=inputs)


def test_the_command_offers_every_suite():
    assert list(bench.SUITES) == list(report.SUITES)


def test_each_op_case_computes_what_its_name_says(monkeypatch):
    for module in op, peers:
        monkeypatch.setattr(module, "find_spec", lambda name: None)
    results = run_cases(op.OpBenchmark(TOY, full=True))
    q, k, v, gate = TOY.inputs(CPU)
    exact = partial(oracle.attention, q, k, v, TOY.grid)
    grouped = video_sparse_attention(q, k, v, mode="grouped")
    assert torch.equal(results.pop("grouping alone"), group_tokens(q, k))
    assert torch.equal(results.pop("grouped"), grouped)
    assert 0 < relative_error(results.pop("grouped, int8"), grouped) < 5e-2
    assert 0 < relative_error(results.pop("vsa, int8"), results["vsa"]) < 5e-2
    assert 0 < relative_error(results.pop("dense, int8"), results["dense"]) < 5e-2
    quarter, sparse = q[:, -q.shape[1] // 4 :], partial(video_sparse_attention, mode="grouped")
    assert torch.equal(results.pop("grouped, a tolerance"), sparse(q, k, v, tolerance=0.5))
    assert torch.equal(results.pop("grouped, head size 96"), sparse(q[..., :96], k[..., :96], v[..., :96]))
    assert torch.equal(results.pop("grouped, a quarter of q"), sparse(quarter, k, v))
    assert relative_error(results.pop("grouped, its share"), results["dense"]) < 0.65
    wanted = {
        "dense, a quarter of q": exact(TOY.tiling.tiles)[:, -quarter.shape[1] :],
        "vsa": exact(TOY.top_k, gate=gate),
        "pooled": exact(TOY.top_k, mode="pooled"),
        "vsa, kernel alone": exact(TOY.top_k),
        "dense": exact(TOY.tiling.tiles),
    }
    assert results.keys() == wanted.keys()
    assert all(relative_error(results[name], want) < 1e-2 for name, want in wanted.items())


def test_comfy_kitchen_is_called_as_diffusers_calls_it_and_checked(monkeypatch):
    calls = []

    def sol_attn(q, k, v, **options):
        calls.append(options)
        return op.sdpa(q, k, v)

    kitchen = SimpleNamespace(
        sol_attn=sol_attn,
        sol_attn_is_available=lambda device, dim: True,
        int8_attention=torch.nn.functional.scaled_dot_product_attention,  # heads first
        int8_attention_is_available=lambda device: True,
    )
    monkeypatch.setitem(sys.modules, "comfy_kitchen", kitchen)
    monkeypatch.setattr(peers, "find_spec", lambda name: True)
    inputs = TOY.inputs(CPU)[:3]
    cases = list(peers.kitchen_cases(*inputs, 0.75))
    assert [case.name for case in cases] == ["Spark", "Sol", "dense, comfy-kitchen int8"]
    assert all(torch.equal(case.function(*case.inputs), op.sdpa(*inputs)) for case in cases)
    assert calls[-2:] == [{"topk_ratio": 0.25, "key_order_from": 0}, {}]

    kitchen.int8_attention = lambda q, k, v: v
    with pytest.raises(UserError, match="comfy-kitchen int8 gave a wrong result"):
        list(peers.kitchen_cases(*inputs, 0.75))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_timed_on_our_masks_at_both_block_sizes(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(
        masks, "masks_of", lambda *sizes, real=masks.masks_of: {"uneven": real(*sizes)["uneven"]}
    )
    names = [case.name for case in masks.MaskBenchmark(TOY).cases(CPU)]  # each checks itself against ours
    assert names[5:] == [
        f"uneven of 128{case}" for case in ("", ", int8", ", from_mask", ", Flex 64", ", Flex 128")
    ]


def test_the_masks_keep_an_eighth_and_flex_attention_gets_whole_blocks_as_full():
    found = masks.masks_of(4, 256)
    assert all(0.11 < mask.float().mean() < 0.14 for mask in found.values())
    assert found["uneven"].sum(-1).float().quantile(torch.tensor([0.5, 0.99])).diff() > 200
    blocks = masks.flex_mask(torch.ones(4, 4).tril().bool()[None, None], 128)
    assert blocks.kv_num_blocks.tolist() == [[[1, 1]]] and blocks.full_kv_num_blocks.tolist() == [[[0, 1]]]


def test_hot_tiles_are_kept_by_every_query_tile():
    hot = dataclasses.replace(TOY, hot_tiles=2)
    kept_by_all = hot.selection(*hot.inputs(CPU)[:2]).to_mask().all(-2)
    assert (kept_by_all.sum(-1) >= 2).all()


def test_a_wrong_result_is_not_timed(monkeypatch):
    right = op.video_sparse_attention

    def wrong(*args, backend="auto", **keywords):
        return right(*args, **keywords) * (1 if backend == "torch" else 1.1)

    monkeypatch.setattr(op, "video_sparse_attention", wrong)
    with pytest.raises(UserError, match="vsa gave a wrong result"):
        run_cases(op.OpBenchmark(TOY))


def test_each_stage_is_paired_with_its_torch_form():
    names = list(run_cases(StageBenchmark(TOY)))
    assert names[1::2] == [f"{name}, torch" for name in names[::2]] != []


@pytest.mark.filterwarnings("ignore:This video has fewer")
@pytest.mark.parametrize(
    "benchmark_", [blocks.WAN[0], *blocks.FAMILIES], ids=lambda benchmark: benchmark.name
)
def test_block_cases(benchmark_):
    narrow = {"num_attention_heads": 1} | ({"cross_attention_dim": 64} if "LTX" in benchmark_.name else {})
    narrow |= {
        "MiniMax-H3": {"hidden_size": 64, "ffn_dim": 64, "time_embed_dim": 8, "time_embed_hidden_dim": 8},
        "LTX-2": {
            "cross_attention_dim": 128,
            "audio_num_attention_heads": 1,
            "audio_cross_attention_dim": 64,
        },
    }.get(benchmark_.name, {})
    results = run_cases(toy_block(benchmark_, benchmark_.config | narrow))
    stock, grouped, pooled, vsa = (out[0] if isinstance(out, tuple) else out for out in results.values())
    assert not torch.equal(stock, grouped)
    assert not torch.equal(grouped, pooled)
    assert not torch.equal(stock, pooled)
    assert not torch.equal(pooled, vsa)


@pytest.mark.filterwarnings("ignore:This video has fewer")
def test_video_cases(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    narrow = partial(video.AutoencoderKLWan, base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    monkeypatch.setattr(video, "AutoencoderKLWan", narrow)
    block = toy_block(blocks.WAN[0], {"num_attention_heads": 1, "ffn_dim": 16, "text_dim": 8})
    cases, results = {}, {}
    for case in video.VideoBenchmark("toy", block, layers=3, is_whole=True).cases(CPU):
        cases[case.name], results[case.name] = case, case.function()
    decoded, fast = (results.pop(name).sample for name in ("decoding", "decoding, fast"))
    assert decoded.shape == (1, 3, 5, 80, 112) and not torch.equal(decoded, fast)
    for name in "stock", "grouped":
        assert torch.equal(results.pop(f"{name}, compiled"), results[name])
    assert torch.equal(
        results.pop("fast, stock attention"), results["stock, cache, FP8, compiled"]
    )  # no CPU fuses
    assert len({out.double().sum().item() for out in results.values()}) == 5
    assert "46 of 100 passes run" in describe_call(cases["fast"].function.func)
    assert [cases[name].scale for name in ("stock", "stock, cache, FP8, compiled", "fast")] == [20, 46 / 5, 1]


def test_an_unknown_workload_is_named(capsys):
    assert cli.main(["bench", "--workload", "4k"]) == 1
    assert "no workload is called 4k. Choose from paper, 480p" in capsys.readouterr().err


@no_gpu
def test_without_a_gpu(capsys):
    assert cli.main(["bench"]) == 1
    assert "need a GPU" in capsys.readouterr().err
    assert cli.main(["info"]) == 0
    assert "torch backend. The Triton kernels need an NVIDIA GPU" in capsys.readouterr().out


@pytest.mark.gpu
def test_on_a_gpu(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(report.SUITES, "op", [op.OpBenchmark(TOY)])
    assert cli.main(["bench", "--suite", "op", "-o", str(tmp_path / "bench.json")]) == 0
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert [row["case"] for row in rows if row["with_backward_ms"] > 0] == ["vsa", "dense"]
    assert cli.main(["info"]) == 0
    assert "triton backend" in capsys.readouterr().out
