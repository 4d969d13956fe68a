from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vsa_pipelines.data.dataset import Example, example_order
from vsa_pipelines.finetune.options import Options, TrainingRamp, learning_rate, ramp_steps


def options(**changes):
    return Options(Path("out"), **changes)


def test_a_ramp_towards_08_ends_on_08():
    ramp = TrainingRamp(0.8, ramp_steps(options(steps=1000)))
    levels = sorted({ramp.sparsity(step) for step in range(1, 1001)})
    assert levels == [round(0.03 * level, 2) for level in range(27)] + [0.8]
    assert (ramp.sparsity(300), ramp.sparsity(301)) == (0.78, 0.8)


@given(st.integers(0, 999), st.integers(1, 200), st.floats(0, 1))
def test_any_ramp_only_rises_and_reaches_its_target(thousandths, steps, fraction):
    ramp = TrainingRamp(thousandths / 1000, ramp_steps(options(steps=steps, ramp_fraction=fraction)))
    values = [ramp.sparsity(step) for step in range(1, steps + 1)]
    assert values == sorted(values) and values[-1] == thousandths / 1000


def test_learning_rates():
    assert (learning_rate(options(), 7), learning_rate(options(train="full"), 7)) == (1e-4, 1e-6)
    cosine = options(steps=5, learning_rate=1.0, lr_warmup_steps=2, lr_scheduler="cosine")
    assert [learning_rate(cosine, step) for step in range(1, 6)] == pytest.approx([0.5, 1, 1, 0.75, 0.25])


@given(st.lists(st.integers(1, 3), min_size=1, max_size=12), st.integers(1, 5), st.integers(0, 99))
def test_batches_have_one_shape_and_every_clip_is_seen_equally(shapes, batch_size, seed):
    examples = [Example(str(index), (shape,), ()) for index, shape in enumerate(shapes)]
    batches = list(islice(example_order(examples, batch_size, seed), len(examples)))
    assert all(len({example.shape for example in batch}) == 1 for batch in batches)
    assert Counter(example for batch in batches for example in batch) == dict.fromkeys(examples, batch_size)
