import gc
import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

gc.set_threshold(100_000)  # imports and tracing make many objects, and little garbage
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported
    if find_spec("triton"):
        from tests import interpreter

        interpreter.set_up()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_sessionstart():
    from tests.shortcuts import speed_up_torch  # imports Triton, so not before TRITON_INTERPRET is set

    speed_up_torch()


def pytest_collection_finish():
    gc.freeze()  # the commands collect garbage often, and would walk through every imported module each time


def pytest_runtest_logfinish():
    gc.collect()
    gc.freeze()  # likewise what a test has imported, traced or cached


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
