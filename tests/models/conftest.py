import re
import warnings

import diffusers
import pytest
from packaging.version import Version

from tests.shortcuts import each_grouping_once
from vsa_backend import attention
from vsa_backend.models import ShortSequenceWarning


@pytest.fixture(autouse=True)
def no_unexpected_warnings():
    """Every video here is short. Any other warning of ours must be one that the test asks for."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module=r"vsa_backend\.|tests\.models\.")
        warnings.simplefilter("ignore", ShortSequenceWarning)
        yield


@pytest.fixture(scope="package", autouse=True)
def groupings():
    with each_grouping_once():
        yield


@pytest.fixture
def sparse_calls(monkeypatch):
    """The `top_k` of each call of attention that drops tiles."""
    calls, run_stages = [], attention.run_stages
    monkeypatch.setattr(attention, "run_stages", lambda x: calls.append(x.top_k) or run_stages(x))
    return calls


# The library also runs on a diffusers older than the commands need. These tests need something that it lacks.
NOT_IN_OLD_DIFFUSERS = {
    r"h3|pan2|kandinsky-6|anyflow|motif|gated heads|tiny_ltx2_pipeline|every_video_transformer": "the model",
    r"cosmos-?3|kandinsky-s2v|sana-refiner": "the model",
    r"compiled_blocks_train_with_stock": "H3",
    r"ltx2_may_skip|ltx-2-config1": "this argument of LTX-2",
    r"lora_and_settings_come_back\[cosmos": "LoRAs for Cosmos",
    r"offload.*(block|lea[fv])": "group offloading with no GPU",
    r"test_parallel|_resolve_parallel_config": "context parallelism with no GPU",
}
DIFFUSERS = Version(diffusers.__version__).release
IS_OLD_DIFFUSERS = DIFFUSERS < (0, 43)
collect_ignore = ["test_fasth3.py"] if IS_OLD_DIFFUSERS else []


def pytest_runtest_setup(item):
    if DIFFUSERS < (0, 44) and re.search(r"test_cache_hooks.*(pyramid|faster)", item.nodeid):
        pytest.skip("this diffusers' pipelines do not tell a cache the timestep")
    for pattern, lacking in NOT_IN_OLD_DIFFUSERS.items():
        if IS_OLD_DIFFUSERS and re.search(pattern, item.nodeid):
            pytest.skip(f"this diffusers lacks {lacking}")
