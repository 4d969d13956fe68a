"""Tables are written by Python's own `csv` and `json`, in every layout, and read back."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vsa_pipelines.data.tables import COLUMNS, read_table

LINES = st.text("b é猫,;|\t\"'#[{", max_size=8).map("a {} c".format)
TEXTS = st.tuples(st.sampled_from(["", "a cat,\n", "Scene:\n\n"]), LINES).map("".join)
SEEDS = st.integers(0, 2**64 - 1).map(str)
RECORDS = st.lists(st.fixed_dictionaries({"prompt": TEXTS}, optional={"seed": SEEDS}), min_size=1, max_size=4)
NAMES = ("prompt", "seed")


def as_csv(records, separator=",", names=NAMES):
    writer = csv.DictWriter(text := io.StringIO(), names, delimiter=separator)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def as_columns(records):
    return {name: [record.get(name) for record in records] for name in NAMES}


def as_pandas(records):
    return {name: dict(enumerate(cells)) for name, cells in as_columns(records).items()}


LAYOUTS = {
    "commas.csv": as_csv,
    "semicolons.csv": lambda records: as_csv(records, ";"),
    "bars.csv": lambda records: as_csv(records, "|"),
    "tabs.tsv": lambda records: as_csv(records, "\t"),
    "tabs.txt": lambda records: as_csv(records, "\t"),
    "commas.txt": as_csv,
    "titled.csv": lambda records: f"Prompts\n\n{as_csv(records)}",
    "joined.csv": lambda records: as_csv(records[:1]) + as_csv(records[1:], names=NAMES[::-1]),
    "records.json": json.dumps,
    "fenced.txt": lambda records: f"```json\n{json.dumps(records, indent=2)}\n```",
    "lines.jsonl": lambda records: "\n".join(map(json.dumps, records)),
    "wrapped.json": lambda records: json.dumps({"data": records}),
    "keyed.json": lambda records: json.dumps(dict(enumerate(records))),
    "columns.json": lambda records: json.dumps(as_columns(records)),
    "pandas.json": lambda records: json.dumps(as_pandas(records)),
}


@pytest.fixture(scope="module")
def read_back(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(name, text, encoding):
        (folder / name).write_bytes(text.encode(encoding))
        table = read_table(folder / name, COLUMNS, None)
        assert not table.unused
        return [cells for _, cells in table.records]

    return read


@given(RECORDS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_table_is_read_back_from_every_layout(read_back, records, encoding):
    for name, layout in LAYOUTS.items():
        assert read_back(name, layout(records), encoding) == records, name


@given(st.lists(LINES, min_size=1, max_size=4), st.data())
def test_a_list_is_read_back(read_back, prompts, data):
    text = data.draw(st.sampled_from(["\n", "\r\n", "\n\n", "\n# a note\n"])).join(prompts)
    assert read_back("list.txt", text, "utf-8") == [{"prompt": prompt} for prompt in prompts]
