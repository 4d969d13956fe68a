from functools import reduce

from hypothesis import given
from hypothesis import strategies as st

from vsa_pipelines.request import Request

# Some of each part, with the values that are false and yet stated.
CHOICES = {
    "model": ["demo", "someone/wan"],
    "lora": [(), ("a", "b:0.5")],
    "steps": [4, 50],
    "guidance": [0, 5.0],
    "guidance_2": [1, 3.0],
    "negative_prompt": ["", "blur"],
    "sparsity": [0, 0.9, (0.5, 0.75)],
    "tolerance": [0.05, 0.1],
    "dense_layers": [0, 2],
    "cache": ["none", "taylor:3"],
    "dtype": ["float16", "float32"],
    "seed": [0, 2**64 - 1],
}
VALUES = st.fixed_dictionaries({name: st.sampled_from([None, *each]) for name, each in CHOICES.items()}).map(
    lambda values: values if values["sparsity"] is None else values | {"tolerance": None}
)
DROPS = {"guidance": "guidance_2", "sparsity": "tolerance", "tolerance": "sparsity"}


def without_none(values):
    return {name: value for name, value in values.items() if value is not None}


@given(VALUES)
def test_a_request_states_what_it_was_given(values):
    request = Request.of(**values)
    assert request.stated() == without_none(values)
    assert Request.of(**request.stated()) == request
    assert request.without("steps").stated() == without_none(values | {"steps": None})


@given(st.lists(VALUES, min_size=2, max_size=4))
def test_later_requests_override_earlier_ones(sources):
    want = {}
    for values in map(without_none, sources):
        dropped = {DROPS.get(name) for name in values}
        want = {name: value for name, value in want.items() if name not in dropped} | values
    assert reduce(Request.overridden_by, (Request.of(**values) for values in sources)).stated() == want
