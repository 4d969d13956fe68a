"""The direct softmax in INT8, which these short rows would not take by themselves."""

from functools import partial

import pytest
import torch

from tests.ops.test_int8 import MODES, TOKENS, WITH_FP8, error
from tests.oracle import relative_error
from vsa_backend import video_sparse_attention
from vsa_backend.ops.backend import implementation
from vsa_backend.problem import SparseProblem
from vsa_backend.selection import equal_rows
from vsa_backend.tiles import Tiling
from vsa_backend.torch_backend.attention import sdpa

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="only Hopper has it"
)

# Each weight is off by 0.055, where in E4M3 it is 0.026. On noise, the whole error then grows from 0.035 to 0.06.
WITH_E5M2 = 0.08


@pytest.fixture(autouse=True)
def no_row_is_short(monkeypatch):
    monkeypatch.setattr("vsa_backend.problem.SHORT_ROW", 0)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_rounds_to_e5m2_and_masked_text_sets_no_offset(run, mode):
    inputs = run.randn(1, TOKENS + 20, 1, 128 if mode == "vsa" else 64, count=3)
    inputs[1][0, TOKENS + 7 :] = 30_000
    text = {"text_tokens": 20, "text_mask": torch.arange(20, device=run.device)[None] < 7}
    assert WITH_FP8 < error(inputs, mode, run.backend, **text) < WITH_E5M2


def test_more_tiles_of_queries_than_of_keys(run):
    q, (k, v) = run.randn(1, TOKENS, 1, 64), run.randn(1, 150, 1, 64, count=2)
    attention = partial(video_sparse_attention, q, k, v, mode="grouped", top_k=2, backend=run.backend)
    assert WITH_FP8 < relative_error(attention(precision="int8"), attention()) < WITH_E5M2


def test_sharp_heads_keep_e4m3(run, monkeypatch):
    q, k, v = run.randn(1, 256, 1, 64, count=3)
    options = {"mode": "grouped", "top_k": 2, "backend": run.backend, "precision": "int8"}
    got = video_sparse_attention(8 * q, k, v, **options)
    monkeypatch.setattr("vsa_backend.problem.SHORT_ROW", 99)
    assert torch.equal(got, video_sparse_attention(8 * q, k, v, **options))


def test_zeros_stay_zeros(run):
    zeros = 0 * run.randn(1, TOKENS, 1, 64)
    options = {"mode": "grouped", "top_k": 2, "backend": run.backend, "precision": "int8"}
    assert not video_sparse_attention(zeros, zeros, zeros, **options).any()


def on_six_tiles(triton, q, k, v):
    """A tile of queries keeps tiles 1 to 5. Its offsets come from its own tile, 0, and from two of the others."""
    kept = torch.arange(1, 6, dtype=torch.int32, device=triton.device)[None, None, None]
    problem = SparseProblem(q, k, v, Tiling((64,)), Tiling((384,)), equal_rows(kept, 6), int8=True)
    return implementation("triton").sparse(problem).out


@pytest.mark.parametrize(
    ("key", "logit", "is_direct"),
    [(330, 0, True), (330, 20, False), (7, 20, False), (7, -100, False)],
    ids=["moderate", "overflow", "offset from a dropped key", "too sharp to try"],
)
def test_extreme_logits_run_online(triton, key, logit, is_direct):
    """One query has that logit on that key. The size of the others' error tells which weights the program took."""
    q, (k, v) = triton.randn(1, 64, 1, 64), triton.randn(1, 384, 1, 64, count=2)
    q[..., 0], k[..., 0] = 0, 0
    q[0, 0, 0, 0], k[0, key, 0, 0] = logit, 8
    if logit == -100:  # k takes more of it, or this channel would leave q's others little of INT8's range
        q[0, :48, 0, 0], k[0, key, 0, 0] = logit / 4, 32
    got, want = on_six_tiles(triton, q, k, v), sdpa(q.double(), k[:, 64:].double(), v[:, 64:].double())
    assert relative_error(got[:, :1], want[:, :1]) < 2 * WITH_E5M2
    least, most = (WITH_FP8, WITH_E5M2) if is_direct else (0, WITH_FP8)
    assert least < relative_error(got[:, 48:], want[:, 48:]) < most


@pytest.mark.gpu
def test_an_infinite_key_is_not_hidden(triton):
    q, (k, v) = triton.randn(1, 64, 1, 64), triton.randn(1, 384, 1, 64, count=2)
    k[0, 332, 0, 0] = torch.inf  # in no sample, of the centre or of the offsets
    assert on_six_tiles(triton, q, k, v).isnan().all()
