import argparse
import io
from contextlib import redirect_stdout

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests import FIXTURES
from vsa_pipelines.commands._options import encoding_name
from vsa_pipelines.console import UserError, printable, report
from vsa_pipelines.files import atomic_path
from vsa_pipelines.presets import DEFAULTS_FILE, read_defaults, write_defaults
from vsa_pipelines.request import Attention, Request, Video
from vsa_pipelines.text import read_text


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as partial:
        partial.write_text("new")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(encoding, tmp_path, recwarn):
    (tmp_path / "a").write_bytes("café “noir”\r\nthé\r".encode(encoding))
    assert read_text(tmp_path / "a") == "café “noir”\nthé\n"
    assert len(recwarn) == (encoding == "cp1252")
    (tmp_path / "empty").write_bytes("".encode(encoding))
    assert read_text(tmp_path / "empty") == ""


def as_files(text):
    """A lone caption, a short table and a long list."""
    return [text, f"file_name,caption\na.mp4,{text}\n", f"{text}\n" * 500]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("一只猫在跑", "gbk"),
        ("红狐狸, 4k, cinematic lighting", "gbk"),
        ("ねこが走る", "shift-jis"),
        ("犬が公園で遊ぶ", "shift-jis"),
        ("рыжая лиса", "windows-1251"),
        ("лиса, 4k, cinematic lighting", "windows-1251"),
        ("고양이가 달린다", "euc-kr"),
        ("kůň a šťastný pes", "cp1250"),
    ],
)
def test_text_in_another_script_is_refused_until_its_encoding_is_given(text, encoding, tmp_path, recwarn):
    for content in as_files(text):
        (tmp_path / "a").write_bytes(content.encode(encoding))
        (tmp_path / "b").write_bytes(content.encode())
        assert [read_text(tmp_path / name, encoding_name(encoding)) for name in "ab"] == [content] * 2
        with pytest.raises(UserError, match=r"a is not .*--encoding"):
            read_text(tmp_path / "a")
    assert not recwarn


@pytest.mark.parametrize(
    "text",
    [
        "un café",
        "Ein Bär läuft über die Straße",
        "¿Dónde está el niño?",
        "coração não é pão",
        "“a cat” at 20°C",
    ],
)
def test_western_text_is_read_and_its_encoding_is_named(text, tmp_path):
    for content in as_files(text):
        (tmp_path / "a").write_bytes(content.encode("cp1252"))
        with pytest.warns(UserWarning, match="read as Windows-1252.*--encoding"):
            assert read_text(tmp_path / "a") == content


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
@example("猫a猫b\n" * 500)  # which looks less like language than its reading as Windows-1252 does
def test_unicode_is_never_taken_for_anything_else(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "unicode.txt"
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        path.write_bytes(text.encode(encoding))
        assert read_text(path) == text


def test_a_wrong_encoding_and_a_file_that_is_not_text_are_refused(tmp_path):
    (tmp_path / "a").write_bytes(b"caf\xe9")
    with pytest.raises(UserError, match="in Unicode or shift_jis"):
        read_text(tmp_path / "a", "shift_jis")
    (tmp_path / "a").write_bytes("a\nb".encode("utf-16-le"))
    with pytest.raises(UserError, match=r"line 1: .* Save it as UTF-8"):
        read_text(tmp_path / "a")
    assert read_text(tmp_path / "a", "utf-16-le") == "a\nb"
    (tmp_path / "a").write_bytes("kůň".encode("iso-8859-2"))
    assert read_text(tmp_path / "a", encoding_name("latin2")) == "kůň"
    with pytest.raises(argparse.ArgumentTypeError, match="such as cp1250"):
        encoding_name("base64")


def test_control_characters_do_not_reach_the_terminal():
    assert printable("猫\x1b[2J\r\n") == "猫\\x1b[2J\\r\n"


def test_a_result_is_printed_whatever_the_terminals_encoding():
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\n")) as terminal:
        report("é猫.mp4")
    assert terminal.buffer.getvalue() == b"\xe9\\u732b.mp4\n"


def test_the_first_format_of_defaults_still_opens():
    defaults = read_defaults(FIXTURES / "defaults_v1")
    assert defaults == Request(
        video=Video(128, 192, 33, 12.5, 20, 3.0, 16, "blurry", "model"), attention=Attention(0.8)
    )


@given(
    st.builds(
        Request.of,
        height=st.none() | st.integers(1, 4096),
        fps=st.none() | st.floats(1, 120),
        negative_prompt=st.none() | st.text(),
    )
)
def test_defaults_round_trip(tmp_path_factory, defaults):
    folder = tmp_path_factory.mktemp("model")
    write_defaults(folder, defaults)
    assert read_defaults(folder) == defaults


def test_whole_numbers_with_a_point_and_pasted_spaces_read_as_plain_ones(tmp_path):
    content = '{"format_version": 1.0, "height": 480.0, "negative_prompt": "blurry,\\u00a0dark\\n"}'
    (tmp_path / DEFAULTS_FILE).write_text(content)
    defaults = read_defaults(tmp_path).video
    assert (repr(defaults.height), defaults.negative_prompt) == ("480", "blurry, dark")


def test_settings_may_be_in_a_markdown_fence(tmp_path):
    (tmp_path / DEFAULTS_FILE).write_text('```json\n{"height": 480}\n```\n')
    assert read_defaults(tmp_path) == Request.of(height=480)


def test_a_negative_prompt_keeps_its_line_breaks():
    assert Video(negative_prompt="blurry,\n\tdark").negative_prompt == "blurry,\n\tdark"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"frames": 33}', "unknown setting 'frames'.*num_frames"),
        ('{"height": "480"}', "height must be a whole number"),
        ('{"height": 480.5}', "height must be a whole number"),
        ('{"sparsity": 90}', "share of tiles dropped"),
        ('{"sparsity": "0.5:0.9"}', "must be one number"),
        ('{"format_version": 3}', "Upgrade"),
        ('{"format_version": 2}', "give it with --preset"),
        ('{\n"height": 480,,}', "line 2"),
        ("[]", "one JSON object"),
    ],
)
def test_a_bad_defaults_file_is_named_with_its_fault(content, message, tmp_path):
    (tmp_path / DEFAULTS_FILE).write_text(content)
    with pytest.raises(UserError, match=f"{DEFAULTS_FILE}.*{message}"):
        read_defaults(tmp_path)
