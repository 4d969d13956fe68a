"""Streamed blocks, against the same pipeline with all its weights in place. These use a GPU if there is one."""

import copy
from functools import partial

import gguf
import pytest
import torch
from diffusers.quantizers.gguf.utils import GGUFParameter
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from torch._dynamo.testing import CompileCounter

from tests import tiny
from tests.pipelines.speedups.helpers import SHORT, latents
from vsa_backend import apply_vsa
from vsa_backend.models._internal import execution_device, offloading_of
from vsa_pipelines import apply_preset
from vsa_pipelines.model.weights.lora_differences import LoraDifferences
from vsa_pipelines.speedups import copying, memory, streaming
from vsa_pipelines.speedups.speedup import blocks_of

pytestmark = pytest.mark.filterwarnings("ignore:This video has fewer")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LAYERS = 5
video = partial(latents, steps=2, guidance_scale=1, **SHORT)


def pair(make=tiny.tiny_wan_pipeline, layers=LAYERS, config=None, **speedups):
    """A pipeline on the device, and the same one streamed."""
    pipes = [make(num_layers=layers, **config or {}) for _ in range(2)]
    for pipe in pipes:
        apply_preset(pipe, None, sparsity=0, device=DEVICE, **speedups)
    streaming.stream(pipes[1].components, DEVICE)
    return pipes[0].to(DEVICE), pipes[1]


@pytest.fixture
def room_for(monkeypatch):
    """Call it with the number of blocks that fit."""

    def set_room(blocks):
        keep = blocks_to_keep
        monkeypatch.setattr(streaming, "blocks_to_keep", lambda total, _: keep(total, blocks))

    blocks_to_keep = streaming.blocks_to_keep
    return set_room


@pytest.fixture
def copied(monkeypatch):
    """The first weight of every copy that was started, with the copy."""
    log, start = [], copying.Copier.start

    def logged(copier, weights):
        log.append((weights[0], start(copier, weights)))
        return log[-1][1]

    monkeypatch.setattr(copying.Copier, "start", logged)
    return log


def copies_of(transformer, copied):
    firsts = [next(block.parameters()) for block in blocks_of(transformer)]
    return [sum(weight is first for weight, _ in copied) for first in firsts]


@given(st.lists(st.tuples(st.sampled_from(["bfloat16", "float32", "uint8"]), st.integers(0, 700))))
def test_copies_are_whole_wherever_the_ring_cuts_them(kinds):
    weights = [(torch.rand(size, 1) * 200).to(getattr(torch, dtype)) for dtype, size in kinds]
    weights += [torch.rand(3, 5).T, torch.tensor(2.0)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copying, "_SLOT_BYTES", 1000)
        copies = copying.Copier(DEVICE).start(weights).ready()
    for weight, got in zip(weights, copies, strict=True):
        assert (got.dtype, got.device.type) == (weight.dtype, DEVICE.type)
        assert torch.equal(got.cpu(), weight)


def test_a_gguf_weight_keeps_its_kind():
    kind = gguf.GGMLQuantizationType.Q8_0
    weight = GGUFParameter(torch.randint(256, (4, 34), dtype=torch.uint8), quant_type=kind)
    (got,) = copying.Copier(DEVICE).start([weight]).ready()
    assert (got.quant_type, got.quant_shape) == (kind, (4, 32))
    assert got.data_ptr() != weight.data_ptr() and torch.equal(got.as_tensor().cpu(), weight.as_tensor())


@pytest.mark.gpu
@torch.no_grad()
def test_no_buffer_is_read_early_or_written_while_it_is_read():
    """Slow and quick blocks take turns, so that each stream has to wait for the other."""

    class Block(torch.nn.Linear):
        def forward(self, sums):
            torch.cuda._sleep(len(sums) % 3 * 20_000_000)
            return [*sums, self.weight.sum(dtype=torch.float64)]

    model = torch.nn.ModuleList(Block(8192, 5000, device="meta").to_empty(device="cpu") for _ in range(9))
    for number, block in enumerate(model):
        block.weight.fill_(number)
    streaming.stream({"transformer": model}, DEVICE)
    sums = []
    for block in [*model, *model]:
        sums = block(sums)
    assert [float(each) for each in sums] == [number * 8192 * 5000 for number in range(9)] * 2


@given(st.integers(1, 12), st.integers(-2, 14), st.data())
def test_the_schedule(blocks, fitting, data):
    kept = streaming.blocks_to_keep(blocks, fitting)
    assert kept <= set(range(blocks))
    assert len(kept) == (blocks if fitting >= blocks else max(fitting - streaming.BUFFERS, 0))
    starts = [*sorted(kept), blocks]
    gaps = [end - start for start, end in zip(starts, starts[1:], strict=False)]  # noqa: RUF007
    assert not gaps or max(gaps) - min(gaps) <= 1

    running = data.draw(st.integers(0, blocks - 1))
    for repeats in False, True:
        future = [*range(running + 1, blocks), *(range(running) if repeats else ())]
        missing = [number for number in future if number not in kept] + [None]
        assert streaming.next_to_copy(running, blocks, kept, repeats) == missing[0]


@pytest.mark.parametrize(
    ("fitting", "want"), [(0, [4, 3, 3, 3, 3, 3]), (5, [1, 4, 3, 1, 3, 3]), (6, [1] * 6)]
)
def test_kept_blocks_are_copied_once_and_the_others_ahead_of_each_pass(monkeypatch, copied, fitting, want):
    whole, pipe = pair(layers=6, fuse=True)
    blocks, streamer = pipe.transformer.blocks, pipe.transformer._hf_hook
    size = sum(weight.nbytes for weight in blocks[0].parameters())
    monkeypatch.setattr(memory, "free_bytes", lambda _: fitting * size)
    monkeypatch.setattr(memory, "pass_bytes", lambda *_: 0)
    was_started = []
    for number, block in enumerate(blocks):
        block.register_forward_pre_hook(
            lambda *_, number=number: was_started.append(number in streamer._copies)
        )
    assert torch.equal(video(pipe, steps=3), video(whole, steps=3))
    assert copies_of(pipe.transformer, copied) == want
    assert was_started == [False] + [True] * 17
    assert {vars(block)[streaming.WEIGHTS_MOVE] for block in blocks} == {fitting < 6}


@pytest.mark.parametrize(
    ("make", "config", "speedups"),
    [
        (tiny.tiny_wan_pipeline, {}, {"quantize": "fp8", "fuse": True, "decode": "fast", "mode": "vsa"}),
        (tiny.tiny_wan_vace_pipeline, {"vace_layers": [0, 1]}, {"fuse": True}),
    ],
)
def test_the_video_is_the_same(room_for, make, config, speedups):
    room_for(4)
    whole, pipe = pair(make, config=config, **speedups)
    assert torch.equal(video(pipe, output_type="pt"), video(whole, output_type="pt"))
    assert (offloading_of(pipe), execution_device(pipe).type) == ("group", DEVICE.type)
    assert not pipe.transformer._hf_hook._copies  # the VAE had the room


def test_the_first_expert_gives_its_room_to_the_second(room_for):
    room_for(2)
    whole, pipe = pair(layers=2, config={"boundary_ratio": 0.9})
    assert torch.equal(video(pipe), video(whole))
    assert [len(each._hf_hook._copies) for each in (pipe.transformer, pipe.transformer_2)] == [0, 2]


def test_blocks_that_a_cache_skips_are_not_copied(copied):
    whole, pipe = pair(cache="first-block:9")
    assert torch.equal(video(pipe, steps=4), video(whole, steps=4))
    assert copies_of(pipe.transformer, copied)[2:] == [1, 1, 1]


def test_loras_can_change_between_calls_and_within_one(room_for):
    room_for(2)
    pipes = pair(layers=2, fuse=True)

    def add(pipe):
        pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_v"]))
        for name, weight in pipe.transformer.named_parameters():
            if "lora_" in name:
                weight.data.copy_(torch.arange(weight.numel()).view_as(weight) % 5 / 8)
        table = pipe.transformer.blocks[1].scale_shift_table
        LoraDifferences.of(pipe.transformer).add(
            "default", {"blocks.1.scale_shift_table": torch.ones(table.shape)}
        )

    def halve(pipe, *_):
        pipe.set_adapters("default", 0.5)
        return {}

    changes = [
        (lambda pipe: None, {}),
        (add, {}),
        (lambda pipe: None, {"attention_kwargs": {"scale": 2.0}}),
        (lambda pipe: None, {"callback_on_step_end": halve}),
        (lambda pipe: pipe.unload_lora_weights(), {}),
        (lambda pipe: pipe.transformer.blocks[0].ffn.net[2].weight.data.mul_(2), {}),
    ]
    earlier = None
    for change, arguments in changes:
        for pipe in pipes:
            change(pipe)
        want, got = (video(pipe, **arguments) for pipe in pipes)
        assert torch.equal(got, want) and (earlier is None or not torch.equal(got, earlier))
        earlier = got


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_failed_pass_leaves_the_weights_and_a_pipeline_that_works(room_for, error):
    room_for(LAYERS)
    whole, pipe = pair()
    before = list(pipe.transformer.parameters())

    def fail(*_):
        raise error

    with pipe.transformer.blocks[2].ffn.register_forward_hook(fail), pytest.raises(error):
        video(pipe)
    assert list(map(id, pipe.transformer.parameters())) == list(map(id, before))
    assert not pipe.transformer._hf_hook._copies
    assert torch.equal(video(pipe), video(whole))


def test_compiled_blocks_share_one_graph(monkeypatch):
    torch.compiler.reset()
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    whole, pipe = pair(compile=True)
    assert torch.equal(video(pipe), video(whole))
    assert counter.frame_count == 1
    torch.compiler.reset()


def test_it_can_be_changed_copied_saved_and_replaced(copied, tmp_path):
    whole, pipe = pair(layers=2, cache="first-block:9")
    for each in whole, pipe:
        apply_preset(each, None, cache="none", fuse=True, quantize="fp8")
        apply_vsa(each, mode="vsa")  # which adds gates
    want = video(whole)
    assert torch.equal(video(pipe), want) and all(copies_of(pipe.transformer, copied))
    assert all(block.replayer for block in pipe.transformer.blocks)
    assert torch.equal(video(copy.deepcopy(pipe)), want)

    for name, each in ("whole", whole), ("streamed", pipe):
        each.transformer.save_pretrained(tmp_path / name)
    assert len({file.read_bytes() for file in tmp_path.glob("*/*.safetensors")}) == 1

    pipe.enable_model_cpu_offload(device=DEVICE)
    copied.clear()
    assert torch.equal(video(pipe), want) and not copied


def test_a_vocabulary_is_streamed_too(monkeypatch, copied):
    monkeypatch.setattr(streaming, "_TABLE_ELEMENTS", 1)
    encoder = tiny.tiny_wan_pipeline().text_encoder
    tokens = torch.tensor([[1, 2, 3]], device=DEVICE)
    want = copy.deepcopy(encoder).to(DEVICE)(tokens)[0]
    streaming.stream({"text_encoder": encoder}, DEVICE)
    got = encoder(tokens)[0]
    assert torch.equal(got, want) and sum(weight is encoder.shared.weight for weight, _ in copied) == 1
    got.sum().backward()
    assert all(weight.is_cpu and weight.grad is not None for weight in encoder.encoder.block.parameters())
