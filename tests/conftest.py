import gc
import os
import sys

import pytest
import torch
from hypothesis import settings

gc.set_threshold(100_000)  # imports and tracing make many objects, and little garbage
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # the commands collect garbage often, and would walk through every imported module each time


def pytest_runtest_logfinish():
    gc.collect()
    gc.freeze()  # likewise what a test has imported, traced or cached


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """Triton's interpreter sets up its language again for every inner call, which is 40% of its time."""
    interpreter = sys.modules.get("triton.runtime.interpreter")
    if not hasattr(interpreter, "_patch_lang"):
        return
    set_up, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once_a_launch(function):
        is_new = function.__module__ not in done
        done.add(function.__module__)
        return set_up(function) if is_new else None

    monkeypatch.setattr(interpreter, "_patch_lang", once_a_launch)
    monkeypatch.setattr(
        interpreter.GridExecutor, "__call__", lambda *args, **kw: done.clear() or launch(*args, **kw)
    )
