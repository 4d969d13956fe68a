import pytest
import torch

from tests import tiny
from tests.models import cases
from tests.models.cases import CASES, FAMILIES, GRID, flat, gradients, make, output_after_backward, run
from tests.models.reference import oracle_attention
from tests.oracle import relative_error
from vsa_backend import apply_vsa, remove_vsa
from vsa_backend.models import dense_baseline, gate_parameters

TOP_K = {"grouped": 2, "pooled": 4, "vsa": 4}  # at sparsity 0.7, of 5 grouped tiles or 12 cubes


@pytest.mark.parametrize("case", CASES)
def test_sparsity_zero_is_stock_and_removal_restores_it(case):
    model, inputs = make(case, batch=2)
    stock = run(model, inputs)
    for mode in ("grouped", "pooled", "vsa"):
        apply_vsa(model, sparsity=0, mode=mode)
        assert relative_error(run(model, inputs), stock) < 1e-5

    apply_vsa(model, sparsity=0.7)
    assert relative_error(run(model, inputs), stock) > 1e-4
    with dense_baseline(model):
        assert torch.equal(run(model, inputs), stock)
    remove_vsa(model)
    assert torch.equal(run(model, inputs), stock)


# `pooled` reads the same grid as `vsa`, so one case for each place of the text is enough for it.
@pytest.mark.parametrize(
    ("case", "mode"),
    [(case, mode) for case in CASES for mode in ("grouped", "vsa")]
    + [(case, "pooled") for case in ("wan", "hunyuan", "cogvideox-5b")],
)
def test_output_and_gradients_match_the_oracle(case, mode):
    (model, inputs), (stock, _) = make(case, batch=cases.batch_for(case, mode)), make(case)
    apply_vsa(model, sparsity=0.7, mode=mode, dense_layers=0)
    cases.train_gates(model)
    model.enable_gradient_checkpointing()
    out = output_after_backward(model, inputs)

    gates = {name: gate.detach().requires_grad_() for name, gate in gate_parameters(model).items()}
    with oracle_attention(stock, GRID, TOP_K[mode], mode, gates):
        assert relative_error(out, output_after_backward(stock, inputs)) < 1e-5

    got, want = gradients(model), gradients(stock) | {name: gate.grad for name, gate in gates.items()}
    assert got.keys() == want.keys()
    assert relative_error(flat(got), flat(want)) < 1e-4
    for name in got:
        if "to_q.weight" in name or name in gates:
            assert 0 < relative_error(got[name], want[name]) < 1e-3, name


@pytest.mark.parametrize(
    ("case", "mode"),
    [(case, "auto") for case in CASES if case != "cosmos"]
    + [(case, "pooled") for case in CASES if case not in ("cogvideox-2b", "cosmos")],
)
def test_the_one_liner_equals_apply_vsa(case, mode):
    (model, inputs), (applied, _) = make(case), make(case)
    stock = run(model, inputs)
    cases.set_bare_processor(model, sparsity=0.7, mode=mode)
    apply_vsa(applied, sparsity=0.7, mode=mode, dense_layers=0)
    assert torch.equal(run(model, inputs), run(applied, inputs))

    remove_vsa(model)
    assert torch.equal(run(model, inputs), stock)


def test_the_one_liner_points_to_apply_vsa_where_there_are_no_tables():
    model, inputs = make("cogvideox-2b")
    cases.set_bare_processor(model, mode="pooled")
    with pytest.raises(ValueError, match="call apply_vsa"):
        run(model, inputs)


@pytest.mark.parametrize("sparsity", [0, 0.7])
@pytest.mark.parametrize("case", ["hunyuan", "hunyuan-1.5"])
def test_text_padding_reaches_no_sample(case, sparsity):
    model, inputs = make(case, batch=2)
    apply_vsa(model, sparsity=sparsity, dense_layers=0)
    inputs["encoder_hidden_states"][inputs["encoder_attention_mask"] == 0] = 1e3
    together = run(model, inputs)
    for sample, valid in enumerate(cases.VALID_TEXT):
        solo = {name: value[sample : sample + 1] for name, value in inputs.items()}
        solo |= {name: solo[name][:, :valid] for name in ("encoder_hidden_states", "encoder_attention_mask")}
        assert relative_error(together[sample], run(model, solo)[0]) < 1e-5


def test_ltx_positions_given_token_by_token():
    model, inputs = make("ltx")
    apply_vsa(model, sparsity=0.7, mode="pooled", dense_layers=0)
    want = run(model, inputs)
    scale = torch.tensor(inputs["rope_interpolation_scale"])
    coords = (torch.cartesian_prod(*map(torch.arange, GRID)) * scale).T[None]
    inputs |= {"num_frames": None, "height": None, "width": None}
    assert relative_error(run(model, inputs | {"video_coords": coords}), want) < 1e-3

    with pytest.raises(ValueError, match=r"do not form a .* grid"):
        run(model, inputs | {"video_coords": coords.roll(54 * 2 + 7, -1)})

    (stock, _), inputs = make("ltx"), inputs | {"video_coords": coords.roll(54 * 2 + 7, -1)}
    apply_vsa(model, mode="grouped")  # which needs no grid
    with oracle_attention(stock, GRID, TOP_K["grouped"], "grouped"):
        assert relative_error(run(model, inputs), run(stock, inputs)) < 1e-5


@pytest.mark.parametrize(
    ("build", "forwards", "options"),
    [
        (tiny.tiny_wan_i2v_pipeline, 2, {"image": torch.rand(1, 3, 80, 96), "max_sequence_length": 512}),
        (tiny.tiny_wan_vace_pipeline, 2, {}),
        (lambda: tiny.tiny_wan_pipeline(expand_timesteps=True), 2, {}),
        (tiny.tiny_hunyuan_pipeline, 1, {}),
        (tiny.tiny_hunyuan15_pipeline, 2, {"max_sequence_length": None}),
        (tiny.tiny_cogvideox_pipeline, 1, {}),
        (tiny.tiny_ltx_pipeline, 1, {"height": 192, "width": 160}),
    ],
    ids=["wan-i2v", "wan-vace", "wan-ti2v", "hunyuan", "hunyuan-1.5", "cogvideox", "ltx"],
)
def test_every_pipeline_keeps_its_first_steps_dense(build, forwards, options, sparse_calls):
    pipe = build()
    if hasattr(pipe, "vision_num_semantic_tokens"):  # HunyuanVideo 1.5 pads its text to 2,000 tokens
        pipe.vision_num_semantic_tokens = pipe.tokenizer_max_length = pipe.tokenizer_2_max_length = 4
    apply_vsa(pipe, dense_fraction=0.5)
    totals = []
    pipe.transformer.register_forward_hook(lambda *_: totals.append(len(sparse_calls)))
    assert cases.generate(pipe, steps=3, **options).isfinite().all()
    assert [total > 0 for total in totals] == [False] * 2 * forwards + [True] * forwards


@pytest.mark.gpu
@pytest.mark.parametrize("mode", TOP_K)
@pytest.mark.parametrize("case", FAMILIES)
def test_each_family_runs_on_the_kernels(case, mode):
    check_against_float32(case, mode, "cuda", "triton")


def test_a_model_runs_through_the_processor_and_the_kernels_in_the_interpreter():
    """With a GPU they run there instead. The interpreter has no bfloat16."""
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def results(dtype, backend):
        config = {"attention_head_dim": 64, "num_attention_heads": 1, "num_layers": 1}
        model, inputs = make("wan", grid=(2, 3, 7), device=device, dtype=dtype, **config)
        apply_vsa(model, sparsity=0.5, mode="vsa", backend=backend)
        cases.train_gates(model)
        return output_after_backward(model, inputs), flat(gradients(model))

    assert max(map(relative_error, results(torch.float16, "triton"), results(torch.float32, "torch"))) < 5e-3


def test_bfloat16_is_as_close_as_stock():
    check_against_float32("hunyuan", "vsa", "cpu", "torch")


def check_against_float32(case, mode, device, backend):
    """The yardstick is the stock model's own bfloat16 error, with room for near-tied tiles to swap."""

    def results(dtype, backend):
        model, inputs = make(case, batch=2, device=device, dtype=dtype, attention_head_dim=64)
        if backend is not None:
            apply_vsa(model, sparsity=0.7, mode=mode, dense_layers=0, backend=backend)
            cases.train_gates(model)
        return output_after_backward(model, inputs), flat(gradients(model))

    stock_errors = map(relative_error, results(torch.bfloat16, None), results(torch.float32, None))
    errors = map(relative_error, results(torch.bfloat16, backend), results(torch.float32, "torch"))
    for error, stock_error in zip(errors, stock_errors, strict=True):
        assert error < 2 * stock_error + 2e-2


@pytest.mark.parametrize("case", ["wan", "hunyuan", "cogvideox-5b"])
@pytest.mark.parametrize("sparsity", [0, 0.7])
def test_int8_reaches_sparse_and_dense_layers_until_turned_off(case, sparsity):
    model, inputs = make(case, batch=2)
    apply_vsa(model, sparsity=sparsity, dense_layers=0, mode="pooled")
    want = run(model, inputs)
    apply_vsa(model, precision="int8")
    assert 1e-6 < relative_error(run(model, inputs), want) < 1e-2
    with pytest.raises(RuntimeError, match="no gradients"):
        model(**inputs)
    apply_vsa(model, precision="native")
    assert torch.equal(run(model, inputs), want)
