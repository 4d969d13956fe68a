"""What the families share."""

import contextlib
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEXT_DIM = 16
CHANNELS = 4
SIZE = {
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "num_layers": 2,
    "in_channels": CHANNELS,
    "out_channels": CHANNELS,
}


@contextlib.contextmanager
def seeded(seed):
    """The same weights on every call, with the caller's random state left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build(model_class, *args, seed=0, **config):
    with seeded(seed):
        return model_class(*args, **config).eval()


def letter_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return transformers.T5TokenizerFast(tokenizer_object=tokenizer, extra_ids=0)


def clip_image_processor(**config):
    """The one that needs no torchvision, under its name in transformers 5 or 4."""
    return (getattr(transformers, "CLIPImageProcessorPil", None) or transformers.CLIPImageProcessor)(**config)


def t5_encoder(model_class, seed=0):
    config = model_class.config_class(
        vocab_size=32, d_model=TEXT_DIM, d_kv=8, d_ff=16, num_layers=1, num_heads=2, dropout_rate=0.0
    )
    return build(model_class, config, seed=seed)


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe
