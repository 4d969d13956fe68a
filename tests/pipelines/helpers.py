import json
import shutil

import av
import numpy as np
from matplotlib.image import imsave

from vsa_pipelines.cli import build_parser
from vsa_pipelines.commands._options import request_of
from vsa_pipelines.generation.prompts import given_prompts
from vsa_pipelines.model.resolve import resolve
from vsa_pipelines.presets import read_preset, write_defaults
from vsa_pipelines.request import Request, Video

# The grid 5x5x6: 8 tiles, all but one partial.
TINY = Video(height=80, width=96, num_frames=17, fps=8, steps=2, guidance=2.0, text_length=16)

WAN_VAE = {"base_dim": 96, "z_dim": 16, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2}
UMT5_XXL = {
    "vocab_size": 256384,
    "d_model": 4096,
    "d_kv": 64,
    "d_ff": 10240,
    "num_layers": 24,
    "num_heads": 64,
}
WAN_SHAPES = {
    "1.3B": {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    "5B": {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30},
    "14B": {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40},
}


def save(pipe, folder, defaults=TINY):
    pipe.save_pretrained(str(folder))
    write_defaults(folder, Request(video=defaults) if isinstance(defaults, Video) else defaults)
    return folder


def save_undrawn(figure, path, metadata=None, **_):
    """In place of `Figure.savefig`, which takes as long as a tiny model's whole run."""
    imsave(path, np.zeros((1, 1, 3)), metadata=metadata)


def planned(*options):
    args = build_parser().parse_args(["generate", "a cat", *map(str, options)])
    return resolve(request_of(args, device="cpu"), read_preset(args.preset))


def read_prompts(path):
    return given_prompts(None, path, None)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def without_weights(model, folder):
    return shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def real_size_configs(tiny_model, folder, size):
    """The configs of a released Wan model, with no weights and no defaults file."""
    without_weights(tiny_model, folder)
    (folder / "vsa_defaults.json").unlink()
    shape = WAN_SHAPES[size] | {"attention_head_dim": 128, "text_dim": 4096, "rope_max_seq_len": 1024}
    edit_json(folder / "transformer/config.json", **shape)
    edit_json(folder / "text_encoder/config.json", **UMT5_XXL)
    edit_json(folder / "vae/config.json", **WAN_VAE)
    return folder


def decode(path):
    with av.open(str(path.absolute())) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
