import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.models import cases
from tests.models.cases import flat, generate, gradients, loss, make, run
from tests.oracle import relative_error
from tests.tiny import tiny_wan_pipeline
from vsa_backend import apply_vsa


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def compile_whole(pipe, **options):
    pipe.transformer = torch.compile(pipe.transformer, fullgraph=True, **options)


def compile_blocks(pipe, **options):
    pipe.transformer.compile_repeated_blocks(fullgraph=True, **options)


# One graph for dense steps and one for sparse ones. Blocks: that pair for the first layer, and for the rest.
@pytest.mark.parametrize(
    ("compile_model", "layers", "graphs"), [(compile_whole, 1, 2), (compile_blocks, 6, 4)]
)
def test_no_graph_breaks_and_no_recompile_per_step_or_layer(compile_model, layers, graphs):
    pipe, counter = tiny_wan_pipeline(num_layers=layers), CompileCounterWithBackend("eager")
    apply_vsa(pipe, sparsity=0.7, dense_fraction=0.4, dense_layers=min(1, layers - 1))
    want = generate(pipe)
    compile_model(pipe, backend=counter)
    for _ in range(2):
        assert relative_error(generate(pipe), want) < 1e-5
    assert counter.frame_count <= graphs


def test_settings_and_sizes_can_change_after_compiling():
    pipe, eager = tiny_wan_pipeline(num_layers=1), tiny_wan_pipeline(num_layers=1)
    compile_whole(pipe, backend="eager")
    for sparsity, width in [(0.7, 96), (0.5, 144)]:
        for either in (pipe, eager):
            apply_vsa(either, mode="vsa", sparsity=sparsity)
        assert (
            relative_error(generate(pipe, steps=1, width=width), generate(eager, steps=1, width=width)) < 1e-5
        )


@pytest.mark.parametrize("case", ["hunyuan", "cogvideox-2b", "cogvideox-5b", "ltx", "cosmos"])
def test_the_other_families_compile_whole(case):
    model, inputs = make(case, num_layers=1)
    apply_vsa(model, sparsity=0.7, dense_layers=0)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert relative_error(run(compiled, inputs), run(model, inputs)) < 1e-5


@pytest.mark.parametrize(("mode", "fullgraph"), [("auto", True), ("pooled", False)])
def test_the_one_liner_compiles_whole_unless_it_reads_a_grid(mode, fullgraph):
    model, inputs = make(num_layers=1)
    cases.set_bare_processor(model, sparsity=0.7, mode=mode)
    compiled = torch.compile(model, backend="eager", fullgraph=fullgraph)
    assert relative_error(run(compiled, inputs), run(model, inputs)) < 1e-5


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
        for sparsity in (0.3, 0.5, 0.7):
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
    assert counter.frame_count == 2  # the first sparsity, then any


@pytest.mark.gpu
def test_a_compiled_pipeline_runs_on_the_kernels():
    pipe = tiny_wan_pipeline(attention_head_dim=64, num_layers=1).to("cuda", torch.bfloat16)
    apply_vsa(pipe, sparsity=0.7, dense_layers=0, backend="triton")
    want = generate(pipe)
    compile_whole(pipe)
    assert relative_error(generate(pipe), want) < 3e-2
