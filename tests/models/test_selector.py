"""A user's own rule for choosing tiles, in a model."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from tests.models import cases, intercepted_cases
from tests.models.cases import GRID, flat, generate, gradients, make, output_after_backward, run
from tests.models.reference import oracle_attention
from tests.oracle import relative_error
from tests.tiny import tiny_wan_pipeline
from vsa_backend import apply_vsa, load_vsa, ops, remove_vsa, save_vsa
from vsa_backend.models import gate_parameters, measure_error, settings_of
from vsa_backend.models._internal import describe_call

pytestmark = pytest.mark.filterwarnings("ignore:This video has fewer")


def same_frames(tiles):
    """The first frames of tiles see each other, and the rest see nothing."""
    is_first = tiles.positions[:, 0] == 0
    return ops.Selection.from_mask(is_first[:, None] & is_first)


def best(tiles):
    return ops.topk_select(tiles.scores, tiles.top_k)


@pytest.mark.parametrize(("case", "mode"), [("wan", "pooled"), ("hunyuan", "vsa"), ("mochi", "pooled")])
def test_output_and_checkpointed_gradients_are_the_oracles_under_that_mask(case, mode):
    source = cases if case in cases.CASES else intercepted_cases
    (model, inputs), (stock, _) = (source.make(case, batch=2) for _ in range(2))
    apply_vsa(model, mode=mode, selector=same_frames, dense_layers=0)
    cases.train_gates(model)
    model.enable_gradient_checkpointing()
    got, grads = output_after_backward(model, inputs), gradients(model)
    mask = torch.block_diag(torch.ones(6, 6), torch.zeros(6, 6)).bool()[None, None]
    with oracle_attention(stock, GRID, mask, mode, gate_parameters(model)):
        assert relative_error(got, output_after_backward(stock, inputs)) < 1e-5
    want = gradients(stock)
    assert relative_error(flat({name: grads[name] for name in want}), flat(want)) < 1e-4


@pytest.mark.parametrize("mode", ["pooled", "vsa"])
def test_the_best_scores_are_the_modes_own_choice(mode):
    model, inputs = make(batch=2)
    apply_vsa(model, mode=mode, sparsity=0.7, selector=best)
    chosen = run(model, inputs)
    apply_vsa(model, selector=False)
    assert torch.equal(chosen, run(model, inputs))


def test_it_is_asked_in_sparse_steps_and_layers_and_its_share_is_measured():
    pipe, asked = tiny_wan_pipeline(), []

    def selector(tiles):
        asked.append((tiles.step, tiles.layer, tiles.grid, tiles.top_k, tiles.q.shape[1]))
        return same_frames(tiles)

    apply_vsa(pipe, selector=selector)
    apply_vsa(pipe, sparsity=0.75)
    with measure_error(pipe) as rows:
        generate(pipe, steps=3, guidance_scale=1)
    assert asked == [(step, 1, (5, 5, 6), 2, 8) for step in (1, 2)]
    assert [row.share_kept for row in rows] == [1, 1, 1, 0.25, 1, 0.25]
    assert [row.error > 1e-4 for row in rows] == [row.share_kept < 1 for row in rows]
    assert "mode pooled, the selector's choice of 8 tiles" in describe_call(pipe)


def test_compiled_blocks_follow_the_layer_and_the_step_in_one_graph():
    def selector(tiles):
        places = torch.arange(len(tiles.positions))
        return ops.Selection.from_mask((places[:, None] - places).abs() <= tiles.layer + tiles.step)

    pipe, counter = tiny_wan_pipeline(), CompileCounter()
    apply_vsa(pipe, selector=selector, dense_fraction=0, dense_layers=0)
    want = generate(pipe, steps=3, guidance_scale=1)
    torch.compiler.reset()
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend=counter)
    assert relative_error(generate(pipe, steps=3, guidance_scale=1), want) < 1e-5
    assert counter.frame_count == 1


def test_it_is_not_saved_and_goes_with_remove_vsa(tmp_path):
    (model, inputs), (other, _) = make(), make()
    apply_vsa(model, selector=same_frames)
    with pytest.warns(UserWarning, match="holds no selector"):
        save_vsa(model, tmp_path)
    load_vsa(other, tmp_path)
    assert not torch.equal(run(model, inputs), run(other, inputs))
    remove_vsa(model)
    apply_vsa(model, mode="pooled")
    assert torch.equal(run(model, inputs), run(other, inputs))


def test_what_cannot_work_is_named_and_changes_nothing():
    model, inputs = make()
    apply_vsa(model, selector=lambda tiles: tiles.scores > 0)
    for settings in {"mode": "grouped"}, {"tolerance": 0.1}:
        with pytest.raises(ValueError, match="selector=False"):
            apply_vsa(model, **settings)
    with pytest.raises(TypeError, match="must be a function"):
        apply_vsa(model, selector="window")
    assert settings_of(model).mode == "pooled"
    with pytest.raises(TypeError, match="from_mask makes one"):
        run(model, inputs)
