"""Loading a tokenizer so that it gives the tokens that its files describe."""

from pathlib import Path
from typing import Any

import transformers

from vsa_pipelines.console import UserError


def load_tokenizer(folder: Path, class_name: str) -> Any:
    """A named class of transformers 5 takes only the vocabulary from tokenizer.json, and brings its own rules.

    That drops the spaces from HunyuanVideo's prompts and changes Wan's unknown token, so the file is read as it is.
    """
    as_written = (folder / "tokenizer.json").is_file()
    tokenizer_class = getattr(transformers, "PreTrainedTokenizerFast" if as_written else class_name, None)
    if tokenizer_class is None:
        raise UserError(f"{folder} is a {class_name}, which is not in transformers.")
    try:
        return tokenizer_class.from_pretrained(str(folder))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the tokenizer in {folder}: {error}") from error
