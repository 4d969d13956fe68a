import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from demo.model import build_tokenizer
from vsa_pipelines.demo.prompts import PROMPTS


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    build_tokenizer().save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a red circle moving right", "red circle right"),
        ("A RED Circle, moving RIGHT!", "red circle right"),
        ("golden ball that falls", "yellow circle down"),
        ("two blue boxes going upwards", "blue square up"),
        ("a green square slides from the left to the right", "green square right"),
        ("a green square, top-to-bottom", "green square down"),
        ("a bored, upset cat in bright light", ""),
        ("色调艳丽", ""),
        ("", ""),
    ],
)
def test_other_wordings_keep_the_known_words(tokenizer, text, words):
    assert tokenizer.convert_ids_to_tokens(tokenizer(text).input_ids) == [*words.split(), "</s>"]


@given(st.sampled_from(PROMPTS), st.text(st.characters(codec="utf-8", exclude_characters="<")))
def test_no_text_hides_a_caption_or_gives_an_unknown_token(tokenizer, prompt, text):
    tokens = tokenizer.convert_ids_to_tokens(tokenizer(f"{text} {prompt.caption}").input_ids)
    assert tokens[-4:] == [*prompt, "</s>"]
    assert "<unk>" not in tokens
