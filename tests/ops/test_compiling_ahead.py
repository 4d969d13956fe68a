import dataclasses
import threading
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget

from vsa_backend import Ramp, video_sparse_attention
from vsa_backend.config import Settings
from vsa_backend.kernels import ahead
from vsa_backend.kernels.attention import forward
from vsa_backend.kernels.launch import launch
from vsa_backend.rehearsal import Workload, rehearse
from vsa_backend.tiles import Tiling

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
META = torch.device("meta")


def rehearsed(settings, tiling, steps=4):
    with ahead.rehearsing(DEVICE) as launches:
        rehearse(Workload(settings, steps, 2, tiling, 2, 64, torch.float16), DEVICE)
    return launches


def form(value):
    """All of an argument but a tensor's device and contents."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.data_ptr() % 16
    if dataclasses.is_dataclass(value):
        return form(vars(value))
    if isinstance(value, dict):
        return form([item for item in sorted(value.items()) if item[0] not in ("grid", "warmup")])
    return tuple(map(form, value)) if isinstance(value, tuple | list) else value


@pytest.mark.parametrize(
    ("mode", "precision", "budget", "text"),
    [
        ("grouped", "int8", {"sparsity": 0.5}, 0),
        ("grouped", "int8", {"sparsity": 0.0}, 0),
        ("grouped", "native", {"tolerance": 0.1}, 20),
        ("vsa", "native", {"sparsity": 0.5}, 20),
        ("pooled", "int8", {"sparsity": 0.5}, 0),
    ],
)
def test_a_rehearsal_has_the_launches_of_the_real_call(monkeypatch, poisoned, mode, precision, budget, text):
    tiling, real = Tiling((5, 6, 7), text), set()
    settings = Settings(budget.get("sparsity"), mode, 0, 0, "auto", precision, budget.get("tolerance"))
    expected = {
        (kernel.fn, form(args), form(keywords)) for kernel, args, keywords in rehearsed(settings, tiling)
    }

    def note(kernel, *args, **keywords):
        real.add((kernel.fn, form(args), form(keywords)))

    monkeypatch.setattr(type(forward._forward), "run", note)
    q = torch.zeros(1, tiling.tokens, 2, 64, dtype=torch.float16, device=DEVICE)
    gate = q if mode == "vsa" else None
    video_sparse_attention(
        q, q, q, tiling.grid, gate=gate, mode=mode, precision=precision, text_tokens=text, backend="triton", **budget
    )  # fmt: skip
    assert real == expected
    assert len(real) > 3


@pytest.mark.parametrize(("dense_fraction", "truncates"), [(0.25, [True]), (0, [True, False])])
def test_a_ramp_rehearses_long_rows_only_if_a_step_has_them(monkeypatch, dense_fraction, truncates):
    monkeypatch.setattr("vsa_backend.kernels.launch.architecture", lambda device: 90)
    settings = Settings(Ramp(0.625, 0.9375), "grouped", dense_fraction, 1, "auto", "int8")
    forwards = [x.keywords for x in rehearsed(settings, Tiling((21, 30, 52))) if x.kernel is forward._forward]
    sparse = [keywords["TRUNCATES"] for keywords in forwards if keywords["x"].order is not None]
    assert list(dict.fromkeys(sparse)) == truncates


def _nothing(x):
    pass


@pytest.fixture
def compiler(monkeypatch):
    """Triton's own runtime and cache, with a compiler and a GPU that only note what they are asked to do."""
    events, faults, may_finish = [], [], threading.Event()
    compiled = SimpleNamespace(
        src=None, metadata=None, function=None, packed_metadata=None, launch_metadata=lambda *_: None,
        run=lambda *_: events.append("launch"),
    )  # fmt: skip

    def compile_kernel(*_, **__):
        assert may_finish.wait(60)
        events.append("compile" if threading.current_thread() is threading.main_thread() else "compile ahead")
        if faults:
            raise faults.pop()
        return compiled

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0,
        get_current_stream=lambda _: 0, launcher_cls=lambda *_: events.append("launcher"),
    )  # fmt: skip
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.compiler, "compile", compile_kernel)
    kernel, cpu = triton.JITFunction(_nothing), torch.device("cpu")

    def compile_ahead_and_launch():
        with ahead.compiling_ahead(cpu):
            for size in 4, 8:
                launch(kernel, (1,), META, torch.empty(size, device=META))
        assert events == []
        threading.Timer(0.05, may_finish.set).start()
        launch(kernel, (1,), cpu, torch.empty(4))

    return SimpleNamespace(events=events, faults=faults, run=compile_ahead_and_launch)


def test_the_first_launch_waits_for_its_kernel_which_is_compiled_once(compiler):
    compiler.run()
    assert compiler.events == ["compile ahead", "launcher", "launch"]


def test_a_failure_in_the_background_leaves_the_kernel_to_its_first_launch(compiler):
    compiler.faults.append(OSError("the disk was full"))
    compiler.run()
    assert compiler.events == ["compile ahead", "compile", "launch"]


def test_a_lasting_failure_is_raised_by_the_first_launch(compiler):
    compiler.faults += [OSError("the disk is full")] * 2
    with pytest.raises(OSError, match="the disk is full"):
        compiler.run()


def test_no_compilation_starts_once_the_program_has_ended(compiler, monkeypatch):
    monkeypatch.setattr(threading.main_thread(), "is_alive", lambda: False)
    compiler.run()
    assert compiler.events == ["compile", "launch"]
