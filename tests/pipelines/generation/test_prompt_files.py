"""Prompt files as people save them, and the names of their videos."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.pipelines.helpers import read_prompts
from vsa_pipelines.console import UserError
from vsa_pipelines.files import ignores_case
from vsa_pipelines.generation.outputs import OutputFolder
from vsa_pipelines.generation.prompts import Faults, Row, clean_prompt, read_rows
from vsa_pipelines.request import Request

ROWS = [
    Row("", "a cat, asleep", "cat", Request.of(seed=7, guidance=4.5, num_frames=9)),
    Row("", "a dog"),
]
COLUMNS = {"prompt": ["a cat, asleep", "a dog"], "seed": [7, None], "output": ["cat", None]}
COLUMNS |= {"guidance": [4.5, None], "num_frames": [9, None]}
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
TABLES = {
    "plain.csv": 'prompt,seed,output,guidance,num_frames\n"a cat, asleep",7,cat,4.5,9\na dog,,,,\n',
    "pandas.csv": 'prompt,seed,output,guidance,num_frames\n"a cat, asleep",7.0,cat,4.5,9.0\na dog\n',
    "excel.csv": "\ufeffPets;;\r\nPrompt;Seed;Output;Guidance;Frames\r\na cat, asleep;7;cat;4,5;9\r\na dog\r\n",
    "wide.csv": 'prompt,seed,output,guidance,frames\n"a cat, asleep",\uff17,cat,\uff14\uff0e\uff15,9\na dog\n',
    "tabs.tsv": "seed\tprompt\toutput\tguidance\tframes\n7\ta cat, asleep\tcat\t4.5\t9\n\ta dog\n",
    "unicode.txt": 'prompt\tseed\toutput\tguidance\tframes\r\n"a cat, asleep"\t7\tcat\t4.5\t9\r\na dog\t\t\t\t\r\n',
    "titled.csv": 'Prompts\n\nprompt,seed,output,guidance,frames\n"a cat, asleep",7,cat,4.5,9\na dog\n',
    "pasted.txt": f"```json\n{json.dumps(RECORDS)}\n```\n",
    "records.json": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"prompts": RECORDS}),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)).replace("null", "NaN").replace("7", '"7"'),
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def written(name, text):
        Path(name).write_bytes(text.encode())
        return Path(name)

    return written


def seeded(prompt, seed):
    return Row("", prompt, request=Request.of(seed=seed))


def rows_in(path):
    rows = read_rows(path, None, faults := Faults())
    faults.raise_any()
    return [replace(row, place="") for row in rows]


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_the_same_rows_however_it_is_saved(write, name):
    assert rows_in(write(name, TABLES[name])) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("list.json", '{"prompt": ["a", "b", "c"]}', ["a", "b", "c"]),
        ("list.jsonl", '{"prompt": ["a", "b"], "steps": null}\n{"prompt": "c"}', ["a", "b", "c"]),
        ("one.tsv", "prompt\na cat, asleep\na dog\n", ["a cat, asleep", "a dog"]),
        ("one.csv", 'prompt\na cat, asleep\n"a dog; awake"\n', ["a cat, asleep", "a dog; awake"]),
        ("one.txt", 'Prompt\n"a cat, asleep"\na dog', ["a cat, asleep", "a dog"]),
        ("tags.txt", "# prompt,seed\na sign, text, image\na dog", ["a sign, text, image", "a dog"]),
        (
            "vbench2.json",
            '{"A fox.": {"caption": "A fox."}, "A cat.": {"caption": "A cat."}}',
            ["A fox.", "A cat."],
        ),
        ("cap.txt", "a dog\n1girl,cap,text", ["a dog", "1girl,cap,text"]),
        ("sign.txt", '["Open"] on a door\na dog', ['["Open"] on a door', "a dog"]),
        ("told.csv", "prompt\na neon sign, text, night\n", ["a neon sign, text, night"]),
    ],
)
def test_every_prompt_is_read_whole(write, name, text, prompts):
    assert read_prompts(write(name, text)) == prompts


@pytest.mark.parametrize("prompt", ["a cat,\nasleep", "Scene:\n\n\ta cat.  It sleeps", "猫\u3000寝る"])
def test_a_prompt_keeps_its_line_breaks_and_spacing(write, prompt):
    assert clean_prompt(prompt) == prompt
    assert read_prompts(write("p.json", json.dumps([prompt]))) == [prompt]
    assert rows_in(write("p.csv", f'prompt,seed\n"{prompt}",7\n')) == [seeded(prompt, 7)]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("p.txt", lambda texts: "# many\n" + "\n\n".join(texts)),
        ("p.csv", lambda texts: "\n".join(["prompt", *texts])),
        ("p.jsonl", lambda texts: "\n".join(json.dumps({"prompt": text}) for text in texts)),
        ("p.json", json.dumps),
        ("p.json", lambda texts: json.dumps({"prompt": texts, "output": texts})),
        ("p.json", lambda texts: json.dumps({"prompt": dict(enumerate(texts))})),
        ("p.json", lambda texts: json.dumps([{"prompt": texts, "seed": 1}])),
    ],
)
def test_prompts_past_the_limit_are_refused_before_any_row_is_made(write, monkeypatch, name, layout):
    monkeypatch.setattr("vsa_pipelines.generation.prompts.MOST_VIDEOS", 3)
    assert len(rows_in(write(name, layout(["a", "b", "c"])))) == 3
    monkeypatch.delattr("vsa_pipelines.generation.prompts.Row")
    with pytest.raises(UserError, match=f"{name} has more than 3 prompts"):
        rows_in(write(name, layout(["a", "b", "c", "d"])))


@pytest.mark.parametrize("key", ["data", "prompts"])
def test_what_stands_beside_a_list_of_records_is_used_or_named(write, key):
    records = ["a cat", {"prompt": "a dog", "seed": 6}, {"prompt": "a fox", "seed": None}]
    with pytest.warns(UserWarning, match="not used: version"):
        rows = rows_in(write("p.json", json.dumps({"seed": 5, "version": 2, key: records})))
    assert rows == [seeded("a cat", 5), seeded("a dog", 6), seeded("a fox", 5)]


def test_a_prompt_that_is_taken_for_a_comment_is_shown(write, capsys):
    assert read_prompts(write("p.txt", "a cat\n#1 fan cheers\n")) == ["a cat"]
    assert "skipped 1 comment in p.txt, such as '#1 fan cheers'" in capsys.readouterr().err
    assert read_prompts(write("p.csv", "prompt\n#1 fan cheers\n")) == ["#1 fan cheers"]


def test_what_is_not_used_is_said_once(write, capsys):
    with pytest.warns(UserWarning, match="not used: id, mood") as warned:
        assert len(rows_in(write("p.csv", "id,prompt,mood\n1,a cat,calm\n2,,sad\n3,a dog,wild\n4, ,\n"))) == 2
    assert len(warned) == 1
    assert "skipped 2 rows with no prompt, the first at p.csv, line 3" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="line 1, which defines another tool's template"):
        assert read_prompts(write("p.txt", '! {Colour}="red","blue"\na cat')) == ["a cat"]
    with pytest.warns(UserWarning, match="only the prompts of p.csv are used"):
        assert read_prompts(write("p.csv", "prompt,seed\na cat,1")) == ["a cat"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "p.csv",
            "a neon sign, text, night\na cat, asleep, day",
            "line 1: is 'a neon sign, text, night' a prompt",
        ),
        ("p.csv", "a cat\na dog", "no header found"),
        ("p.csv", "prompt,seed\na cat,1.23E+18", "line 2: seed must be a whole number in plain digits"),
        ("p.csv", "prompt,seed\na cat,7.000", "line 2: seed must be a whole number in plain digits"),
        ("p.csv", "prompt,seed\na cat, asleep,7", "line 2: more values than"),
        ("p.csv", 'prompt,seed\n"a cat,1\na dog,2\na fox",3', "line 2: a quote is not closed"),
        ("p.json", '[{"prompt": "a", "seed": 1e18}]', "record 1: seed must be a whole"),
        ("p.json", '[{"words": "a cat"}]', "a column called `prompt`"),
        ("p.txt", '[\n"a cat",\n"a dog",\n', "not valid JSON"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*not used")
def test_what_is_unclear_is_refused(write, name, text, message):
    with pytest.raises(UserError, match=message):
        rows_in(write(name, text))


def names(output, outputs, per_row=1):
    rows = [Row(f"line {line}", "a cat", output=name) for line, name in enumerate(outputs, 1)]
    takes = (folder := OutputFolder(output)).takes(rows, 5, per_row, faults := Faults())
    faults.raise_any()
    return dict(zip(folder.names(takes), (take.seed for take in takes), strict=True))


def test_names_that_differ_in_case_are_refused_only_where_they_are_one_file(write, monkeypatch):
    write("probe", "")
    assert ignores_case(Path("out/new")) == Path("PROBE").exists() and len(list(Path().iterdir())) == 1
    monkeypatch.setattr("vsa_pipelines.generation.outputs.ignores_case", lambda _: False)
    assert list(names("out/", ["cat", "CAT"])) == ["cat.mp4", "CAT.mp4"]
    monkeypatch.setattr("vsa_pipelines.generation.outputs.ignores_case", lambda _: True)
    with pytest.raises(UserError, match=r"line 2: CAT\.mp4 is also the output of line 1"):
        names("out/", ["cat", "CAT"])


def test_names_and_seeds(write):
    assert names("a.mp4", [None, "sub\\v1.5", None]) == {"a-001.mp4": 5, "sub/v1.5.mp4": 5, "a-003.mp4": 5}
    assert names("a.mp4", [None], per_row=2) == {"a-0.mp4": 5, "a-1.mp4": 6}
    assert list(names("out/", [None, "video-001"])) == ["video-002.mp4", "video-001.mp4"]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        *(
            (name, "out of the output folder")
            for name in ("../a", "b/../../a", "..\\a", "/a", "C:\\a", "up/a", "link")
        ),
        ("cat.mp4", "also the output of line 1"),
        ("a.gif", "written as mp4"),
        ("a/", "not a file's name"),
        ("é" * 126, "over 255 bytes"),
    ],
)
def test_an_output_stays_in_its_folder_and_is_one_rows_alone(write, output, message):
    Path("out").mkdir()
    Path("out/up").symlink_to("..")
    Path("out/link.mp4").symlink_to("../elsewhere.mp4")
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        names("out", ["cat", output])
