import json

import pytest

from vsa_pipelines.console import UserError
from vsa_pipelines.data.layouts import find_clips
from vsa_pipelines.data.tables import COLUMNS

PAIRS = [("a.mp4", "A café, at dusk"), ("sub/b.mp4", "A dog; it runs")]
CSV = 'file_name,caption\na.mp4,"A café, at dusk"\nsub/b.mp4,A dog; it runs\n'
RECORDS = [{"video": video, "text": caption} for video, caption in PAIRS]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def read(folder, data=""):
    skips = []
    clips = find_clips(folder / data, skips.append)
    return [
        (clip.video and clip.video.relative_to(folder).as_posix(), *clip.captions) for clip in clips
    ], skips


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, {"a.mp4": "", "sub/b.mp4": ""})
    return tmp_path


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.encode("utf-8-sig"),
        CSV.encode("utf-16"),
        CSV.encode("cp1252"),
        CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.replace("é", "e\u0301").replace("at ", "at\u00a0"),
        CSV.replace("dog", "\x1b[31mdog\x1b[0m"),
        CSV.replace("sub/b", ".\\SUB\\B"),
        CSV.replace("file_name,caption", "File Name , CAPTION"),
        CSV.replace("mp4,", "mp4, "),
        "My clips, 2026\n\n" + CSV.replace("\nsub", "\n\n  \n,\nsub") + ",,\n",
        CSV.replace("\nsub", "\n\ufefffile_name,caption\nsub"),
        'file_name,caption\na.mp4,"A café, at dusk"\nid,text,video\n1,A dog; it runs,sub/b.mp4\n',
        f"```csv\n{CSV}```\n",
        'sep=;\nfile_name;caption;\na.mp4;A café, at dusk;\nsub/b.mp4;"A dog; it runs";\n',
        "caption\tfps\tpath\nA café, at dusk\t16\ta.mp4\nA dog; it runs\t24\tsub/b.mp4",
        '"file_name", "caption"\n"a.mp4", "A café, at dusk"\n"sub/b.mp4", "A dog; it runs"',
        ',video,prompt\n0,a.mp4,"A café, at dusk"\n1,sub/b.mp4,A dog; it runs\n',
    ],
)
def test_csv_reads_the_same_however_it_was_saved(folder, content):
    write(folder, {"Metadata.CSV": content})
    assert read(folder) == (PAIRS, [])


@pytest.mark.parametrize("name", ["metadata.json", "metadata.jsonl"])
@pytest.mark.parametrize("content", [json.dumps(RECORDS, indent=2), "\n\n".join(map(json.dumps, RECORDS))])
def test_json_is_read_as_an_array_or_as_lines(folder, name, content):
    write(folder, {name: content.encode("utf-16")})
    assert read(folder) == read(folder, name) == (PAIRS, [])


def test_every_field_name(folder):
    for video in COLUMNS["video"]:
        for caption in COLUMNS["prompt"]:
            write(folder, {"metadata.jsonl": json.dumps({video: "a.mp4", caption: "x"})})
            assert read(folder) == ([("a.mp4", "x")], [])


def test_two_caption_columns_are_pointed_out(folder, capsys):
    write(folder, {"metadata.csv": "prompt,video,caption\nshort,a.mp4,long"})
    assert read(folder) == ([("a.mp4", "long")], [])
    assert "caption and prompt" in capsys.readouterr().err


def test_fastvideo_paths_are_under_videos_and_captions_may_be_lists(folder):
    records = [{"path": "a.mp4", "cap": ["one", "two"]}, {"path": "c.mp4", "cap": "three"}]
    write(folder, {"videos2caption.json": json.dumps(records), "videos/a.mp4": "", "videos/c.mp4": ""})
    assert read(folder) == ([("videos/a.mp4", "one", "two"), ("videos/c.mp4", "three")], [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", CSV.replace('"', ""), "line 2: more values than the header's 2 columns"),
        ("metadata.csv", CSV.replace('dusk"', "dusk"), "line 2: a quote is not closed"),
        ("metadata.csv", CSV.replace("caption", "words"), "line 1: no header.*caption, text, prompt, cap"),
        ("metadata.csv", "video,text,Text\na.mp4,x,y", "line 1: two columns are called text"),
        ("metadata.csv", "video,text\n", "lists no clips"),
        ("metadata.jsonl", '{"video": "a.mp4", "text": "x"}\n{"video": }', "line 2: not valid JSON"),
        ("metadata.jsonl", '\n\n{"video": "a.mp4", "text": 7}', "line 3: the caption must be text"),
        ("metadata.json", '[{"video": "a.mp4", "text": "x"}, 7]', "record 2: expected a text"),
        ("metadata.csv", "clip,text\na.mp4,x", "line 2: a record needs one of file_name"),
        ("metadata.csv", 'video,text\na.mp4,"A dog, wet\nb.mp4,A screen, 27"', "line 2: .*1 more lines"),
        ("metadata.json", '{"clip": "a.mp4"}', "line 1: a record needs one of file_name"),
        (
            "metadata.csv",
            'video,text\na.mp4,"A dog\nb.mp4,A cat\nc.mp4,A screen of 27"\n',
            "line 2: .*2 more lines",
        ),
        pytest.param(
            "metadata.csv", "video,text\na.mp4," + "x" * 200_000, "line 2: .*131,072 char", id="long"
        ),
        pytest.param("metadata.json", "[" * 150_000 + "]" * 150_000, "nested too deeply", id="deep"),
        pytest.param("metadata.json", '[{"text": ' + "9" * 5000 + "}]", "4,300 digits", id="digits"),
        pytest.param(
            "metadata.json", json.dumps([{"text": list(range(9999))}]), "must be text", id="numbers"
        ),
        ("videos.txt", "a.mp4", "needs its captions beside it"),
    ],
)
def test_errors_name_file_line_and_cause(folder, name, content, message):
    write(folder, {name: content})
    with pytest.raises(UserError, match=f"{name}.*{message}") as refusal:
        read(folder)
    assert len(str(refusal.value).replace(str(folder), "")) < 250


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("dataset.json", [{"media_path": video, "caption": caption} for video, caption in PAIRS]),
        ("metadata.json", {"version": 1, "data": RECORDS}),
        ("metadata.json", {name: [record[name] for record in RECORDS] for name in RECORDS[0]}),
        ("captions.json", {video: [caption] for video, caption in PAIRS}),
        ("captions.json", {video: {"caption": caption} for video, caption in PAIRS}),
        ("metadata.json", {name: {"0": RECORDS[0][name], "1": RECORDS[1][name]} for name in RECORDS[0]}),
    ],
)
def test_the_json_of_other_tools(folder, name, content):
    write(folder, {name: json.dumps(content)})
    assert read(folder) == read(folder, name) == (PAIRS, [])
    write(folder, {"a.txt": "beside it"})
    assert (read(folder)[0] == PAIRS) == (name == "metadata.json")


@pytest.mark.parametrize(
    "rows",
    [
        "file_name,caption,notes\na.mp4,A dog, running",
        "file_name,caption,notes\na.mp4,New York, 1920",
        "file_name;caption;seed\na.mp4;A dog; running",
    ],
)
def test_a_caption_that_runs_into_an_empty_column_is_refused(folder, rows):
    write(folder, {"metadata.csv": rows})
    with pytest.raises(UserError, match=r"line 2: the caption seems to go on.*double quotes"):
        read(folder)


@pytest.mark.parametrize(
    ("rows", "caption"),
    [
        ('file_name,caption,notes\na.mp4,"A dog, running",good', "A dog, running"),
        ('file_name,caption,notes\na.mp4,"A dog", good', "A dog"),
        ("file_name,caption,notes\na.mp4, A dog, good", "A dog"),
        ("file_name, caption, notes\na.mp4,A dog, good", "A dog"),
        ("file_name\tcaption\tnotes\na.mp4\tA dog\t good", "A dog"),
        ("file_name,caption,seed\na.mp4,A dog, 5", "A dog"),
        ("caption,file_name\nA dog, a.mp4", "A dog"),
    ],
)
def test_a_space_after_a_caption_that_is_whole_does_no_harm(folder, rows, caption):
    write(folder, {"metadata.csv": rows})
    assert [clip.captions for clip in find_clips(folder, print)] == [(caption,)]


def test_captioned_images_are_reported_and_thumbnails_are_not(tmp_path):
    write(
        tmp_path,
        dict.fromkeys(["a.mp4", "a.txt", "a.jpg", "b.webp", "b.txt", "c.PNG", "c.txt", "d.png"], "x"),
    )
    clips, (skip,) = read(tmp_path)
    assert clips == [("a.mp4", "x")] and "2 captioned images, such as" in skip and "b.webp" in skip


def test_rows_that_cannot_be_used_are_reported_by_line(folder):
    write(folder, {"metadata.csv": "video,text\ngone.mp4,x\nsub/b.mp4,\n,y\na.mp4,kept"})
    clips, skips = read(folder)
    assert clips == [("a.mp4", "kept")]
    causes = [
        "line 2: gone.mp4 was not found",
        "line 3: sub/b.mp4 has no caption",
        "line 4: it names no video",
    ]
    assert all(cause in skip for cause, skip in zip(causes, skips, strict=True))


def test_two_manifests_are_not_guessed_between(folder):
    write(folder, {"metadata.csv": CSV, "metadata.json": "[]"})
    with pytest.raises(UserError, match="Give one of them as --data"):
        read(folder)
    assert read(folder, "metadata.csv") == (PAIRS, [])


def test_a_caption_keeps_its_line_breaks(folder):
    write(folder, {"metadata.csv": 'video,text\r\na.mp4,"A café,\r\n\r\nat  dusk"\r\n'})
    assert read(folder) == ([("a.mp4", "A café,\n\nat  dusk")], [])


def test_captions_beside_clips(tmp_path):
    clips = {"A.MP4": "", "c.webm": "", "empty.gif": "", "lone.mkv": "", "video.mov": "", "x/d.1.mp4": ""}
    captions = {"a.TXT": "one\r\ntwo\n", "c.webm.txt": "c", "empty.txt": " \n", "video.txt": "v"}
    write(tmp_path, clips | captions | {"x/d.1.txt": "é".encode("cp1252"), "._A.MP4": "", ".git/e.mp4": ""})
    (tmp_path / "x" / "loop").symlink_to(tmp_path)
    found, skips = read(tmp_path)
    assert found == [("A.MP4", "one\ntwo"), ("c.webm", "c"), ("video.mov", "v"), ("x/d.1.mp4", "é")]
    assert len(skips) == 2 and "empty.txt is empty" in skips[0] and "no lone.txt" in skips[1]


@pytest.mark.parametrize(
    ("videos", "captions", "expected"),
    [
        ("a\nb\nc", "A\nB\nC\n\n", "aA bB cC"),
        ("a\n\nb\nc", "A\n\nB\nC", "aA bB cC"),
        ("a\nb\nc", "A\n \nB\nC", "aA bB cC"),
        ("\na\nb\nc", "A\nB\nC", "aA bB cC"),
        ("a\nb\nc", "A\n\nC", "aA cC"),
        ("a\n\nc", "A\nB\nC", "aA cC"),
        ('"a"\nb', "A\u2028\x0c\nB", "aA bB"),
    ],
)
def test_a_blank_line_does_not_shift_the_pairs(tmp_path, videos, captions, expected):
    write(tmp_path, {"a": "", "b": "", "c": "", "Video.txt": videos, "captions.txt": captions})
    for data in ("", "Video.txt", "captions.txt"):
        clips, skips = read(tmp_path, data)
        assert " ".join(map("".join, clips)) == expected
        assert len(skips) == (expected == "aA cC")


@pytest.mark.parametrize(("videos", "captions"), [("a\nb\nc", "A\nB"), ("a\n\nc\nd", "A\nB\n\nD")])
def test_lists_that_do_not_line_up_are_refused(tmp_path, videos, captions):
    write(tmp_path, {"videos.txt": videos, "prompts.txt": captions})
    with pytest.raises(UserError, match=r"videos\.txt has 3 videos.*at line [23] only one"):
        read(tmp_path)


@pytest.mark.parametrize("content", [{"prompt": ["one", "two"]}, {"prompt": ["one", "two"], "seed": 5}])
def test_a_list_of_prompts_without_a_video_is_several_prompts(tmp_path, content):
    write(tmp_path, {"p.json": json.dumps(content)})
    assert read(tmp_path, "p.json") == ([(None, "one"), (None, "two")], [])


def test_a_manifest_may_be_saved_as_text(folder):
    write(
        folder,
        {"clips.txt": "".join(f"{a}\t{b}\r\n" for a, b in [("video", "text"), *PAIRS]).encode("utf-16")},
    )
    assert read(folder, "clips.txt") == (PAIRS, [])


def test_a_prompt_list_alone(tmp_path):
    write(tmp_path, {"prompts.txt": "one\r\n\r\n two \r\n".encode("utf-16")})
    assert read(tmp_path) == read(tmp_path, "prompts.txt") == ([(None, "one"), (None, "two")], [])


@pytest.mark.parametrize(
    ("data", "message"),
    [("", "no clip with a caption"), ("gone", "does not exist"), ("a.mp4", "not a manifest")],
)
def test_nothing_to_read_is_an_error(folder, data, message):
    with pytest.raises(UserError, match=message):
        read(folder, data)
