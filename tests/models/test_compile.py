from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend

from tests.models import cases, intercepted_cases
from tests.models.cases import flat, generate, gradients, loss, make, run
from tests.oracle import relative_error
from tests.tiny import tiny_wan_pipeline
from vsa_backend import Ramp, apply_vsa
from vsa_backend.models import dense_baseline, measure_error


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def test_a_whole_model_has_a_graph_for_dense_steps_and_one_for_sparse_and_follows_changes():
    pipe, eager = tiny_wan_pipeline(num_layers=1), tiny_wan_pipeline(num_layers=1)
    counter = CompileCounter()
    pipe.transformer = torch.compile(pipe.transformer, fullgraph=True, backend=counter)

    def check(size, **settings):
        for either in (pipe, eager):
            apply_vsa(either, dense_layers=0, **settings)
        assert relative_error(generate(pipe, **size), generate(eager, **size)) < 1e-5

    for _ in range(2):
        check({"guidance_scale": 1}, sparsity=0.7, dense_fraction=0.4, mode="pooled")
    assert counter.frame_count == 2
    check({"steps": 1, "width": 144}, sparsity=0.5, dense_fraction=0, mode="vsa")


def serve(pipe, compile_blocks):
    """Changes the shape, the size, the batch and the LoRA. Returns the videos, and the graphs after each."""
    counter, videos, graphs = CompileCounter(), [], []
    torch.compiler.reset()
    compile_blocks(pipe.transformer, fullgraph=True, backend=counter)
    for options in ({}, {"height": 96, "width": 80}, {"width": 112}, {"num_frames": 33}, {"lora": True}):
        if options.pop("lora", False):
            cases.add_trained_lora(pipe.transformer, target_modules=["to_q"])
            options["num_videos_per_prompt"] = 2
        videos.append(generate(pipe, steps=3, guidance_scale=1, **options))
        graphs.append(counter.frame_count)
    return videos, graphs


def compile_forwards(transformer, **options):
    for block in transformer.blocks:
        block.forward = partial(torch.compile(type(block).forward, **options), block)


def compile_repeated_blocks(transformer, **options):
    transformer.compile_repeated_blocks(**options)


@pytest.fixture(scope="module")
def stock_graphs():
    return serve(tiny_wan_pipeline(num_layers=1), compile_repeated_blocks)[1]


@pytest.mark.parametrize(
    ("settings", "compile_blocks"),
    [
        ({"mode": "pooled"}, compile_repeated_blocks),
        ({"sparsity": Ramp(0.4, 0.9), "dense_fraction": 0.01, "precision": "int8"}, compile_forwards),
    ],
)
def test_blocks_have_two_graphs_for_each_of_stock_and_room_for_them(stock_graphs, settings, compile_blocks):
    pipe, eager = tiny_wan_pipeline(num_layers=3), tiny_wan_pipeline(num_layers=3)
    for either in (pipe, eager):
        apply_vsa(either, **settings)
    with torch.compiler.config.patch(recompile_limit=stock_graphs[-1]):  # just enough for stock
        videos, graphs = serve(pipe, compile_blocks)
        assert torch.compiler.config.recompile_limit == stock_graphs[-1]
    assert graphs == [2 * count for count in stock_graphs]
    torch.testing.assert_close(videos, serve(eager, lambda *_, **__: None)[0])


def test_ctrl_c_leaves_the_users_recompile_limit():
    def interrupt(*_):
        raise KeyboardInterrupt

    pipe, limit = tiny_wan_pipeline(num_layers=1), torch.compiler.config.recompile_limit
    apply_vsa(pipe)
    pipe.transformer.blocks[0].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        generate(pipe)
    assert torch.compiler.config.recompile_limit == limit


@pytest.mark.parametrize(
    ("settings", "whole"),
    [({"sparsity": Ramp(0.3, 0.85), "mode": "pooled"}, True), ({"tolerance": Ramp(0.01, 0.5)}, False)],
)
def test_one_graph_serves_every_step_of_a_ramp_while_its_error_is_measured(settings, whole):
    def measured():
        with measure_error(pipe) as rows:
            return generate(pipe, steps=3), torch.tensor(rows)

    pipe, counter = tiny_wan_pipeline(num_layers=2 - whole), CompileCounterWithBackend("aot_eager")
    apply_vsa(pipe, dense_layers=0, **settings)
    want = measured()
    if whole:
        pipe.transformer = torch.compile(pipe.transformer, fullgraph=True, backend=counter)
    else:
        pipe.transformer.compile_repeated_blocks(fullgraph=True, backend=counter)
    torch.testing.assert_close(measured(), want)
    assert counter.frame_count == 1


@pytest.mark.parametrize("case", ["hunyuan", "cogvideox-2b", "cogvideox-5b", "ltx", "cosmos"])
def test_the_other_families_compile_whole(case):
    model, inputs = make(case, num_layers=1)
    apply_vsa(
        model,
        dense_layers=0,
        **{"tolerance": 0.1, "precision": "int8"} if case == "hunyuan" else {"sparsity": 0.7},
    )
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert relative_error(run(compiled, inputs), run(model, inputs)) < 1e-5


def test_the_one_liner_compiles_whole_unless_it_reads_a_grid():
    model, inputs = make(num_layers=1)
    attn, arguments = (
        model.blocks[0].attn1,
        (torch.randn(1, 270, 32), None, None, model.rope(inputs["hidden_states"])),
    )
    whole, in_parts = (torch.compile(attn, backend="eager", fullgraph=whole) for whole in (True, False))
    with torch.no_grad():
        cases.set_bare_processor(model, sparsity=0.7)
        assert relative_error(whole(*arguments), attn(*arguments)) < 1e-5
        cases.set_bare_processor(model, sparsity=0.7, mode="pooled")
        with pytest.raises(torch._dynamo.exc.Unsupported, match="the grid is read from tensor values"):
            whole(*arguments)
        torch.compiler.reset()
        assert relative_error(in_parts(*arguments), attn(*arguments)) < 1e-5


@pytest.mark.parametrize(
    ("device", "backend", "dtype", "tolerance"),
    [
        ("cpu", "aot_eager", torch.float32, 1e-5),
        pytest.param("cuda", "inductor", torch.bfloat16, 3e-2, marks=pytest.mark.gpu),
    ],
)
def test_compiled_blocks_train_with_checkpointing_and_a_sparsity_ramp(device, backend, dtype, tolerance):
    def train():
        total = 0
        for sparsity in (0.3, 0.5, 0.75):
            apply_vsa(model, sparsity=sparsity)
            total += loss(model, inputs)
        total.backward()
        return total, flat(gradients(model))

    model, inputs = make(device=device, dtype=dtype, attention_head_dim=64)
    apply_vsa(model, mode="vsa")
    cases.train_gates(model)
    model.enable_gradient_checkpointing()
    want = train()
    counter = CompileCounterWithBackend(backend)
    model.compile_repeated_blocks(fullgraph=True, backend=counter)
    assert max(map(relative_error, train(), want)) < tolerance
    assert counter.frame_count == 1


def test_compiled_indexers_share_one_graph_for_any_sparsity_and_a_dense_layer_keeps_its_own():
    (model, inputs), (eager, _), counter = make(), make(), CompileCounter()
    for block in model.blocks:
        block.attn1.compile(fullgraph=True, backend=counter)
    for sparsity in (0.7, 0.5, 0.3):
        for either in (model, eager):
            cases.train_indexers(either)
            apply_vsa(either, sparsity=sparsity)
        assert relative_error(run(model, inputs), run(eager, inputs)) < 1e-5
    assert counter.frame_count == 2


@pytest.mark.parametrize(("case", "mode"), [("h3", "vsa"), ("ltx-2", "grouped")])
def test_blocks_with_stock_layers_are_one_whole_graph_in_every_layer_and_thread(case, mode):
    (model, inputs), run, graphs = intercepted_cases.make(case, num_layers=3), intercepted_cases.run, []
    stock = run(model, inputs)
    apply_vsa(model, sparsity=0.7, mode=mode, dense_layers=0)
    cases.train_gates(model)
    want = run(model, inputs)
    model.compile_repeated_blocks(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        assert relative_error(run(model, inputs), want) < 1e-5

    if case == "h3":  # the baseline costs another graph, and is the same for every family
        with dense_baseline(model), ThreadPoolExecutor(1) as another_thread:
            assert relative_error(run(model, inputs), stock) < 1e-5
            assert relative_error(another_thread.submit(run, model, inputs).result(), want) < 1e-5
    assert sum("ops.vsa" in graph.code for graph in graphs) == 1


def test_compiled_blocks_train_with_stock_layers_under_checkpointing():
    model, inputs = intercepted_cases.make("h3", num_layers=1)
    apply_vsa(model, tolerance=0.1, dense_layers=0)
    intercepted_cases.loss(model, inputs).backward()
    want = flat(gradients(model))
    model.enable_gradient_checkpointing()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    intercepted_cases.loss(model, inputs).backward()
    assert relative_error(flat(gradients(model)), want) < 1e-5


@pytest.mark.parametrize("case", ["ltx-2", "helios"])
def test_a_model_with_stock_layers_compiles_whole(case):
    (model, inputs), run = intercepted_cases.make(case, num_layers=1), intercepted_cases.run
    apply_vsa(model, sparsity=0.7, dense_layers=0)
    want = run(model, inputs)
    assert relative_error(run(torch.compile(model, fullgraph=True, backend="eager"), inputs), want) < 1e-5


@pytest.mark.gpu
def test_a_compiled_pipeline_runs_on_the_kernels():
    pipe = tiny_wan_pipeline(attention_head_dim=64, num_layers=1).to("cuda", torch.bfloat16)
    apply_vsa(pipe, sparsity=0.7, dense_layers=0, backend="triton")
    want = generate(pipe)
    pipe.transformer = torch.compile(pipe.transformer, fullgraph=True)
    assert relative_error(generate(pipe), want) < 3e-2
