"""Running `vsa finetune` on a tiny Wan, and reading what it wrote."""

import json

import numpy as np
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from tests.pipelines.data.make import write_captioned
from tests.tiny import tiny_wan_pipeline
from vsa_pipelines import load_pipeline
from vsa_pipelines.cli import main
from vsa_pipelines.presets import write_defaults
from vsa_pipelines.request import Request, Video

# The grid is 2x5x6, which is four tiles of four sizes.
SETTINGS = Video(height=80, width=96, num_frames=5, fps=16, steps=2, guidance=2.0, text_length=8)


def write_model(folder, **config):
    tiny_wan_pipeline(**config).save_pretrained(folder)
    write_defaults(folder, Request(video=SETTINGS))
    return folder


def blocks(seed, frames=5, height=80, width=96):
    """Coloured squares that flicker."""
    colours = np.random.default_rng(seed).integers(0, 256, (frames, height // 16, width // 16, 3), np.uint8)
    return colours.repeat(16, axis=1).repeat(16, axis=2)


def write_data(folder):
    for seed, caption in enumerate(["ant", "bee", "cat"]):
        write_captioned(folder, f"{caption}.mp4", blocks(seed), caption)
    write_captioned(folder, "tall.mp4", blocks(3, height=96, width=80), "tall")
    return folder


class Runs:
    def __init__(self, shared, folder, capsys):
        self.model, self.data, self.cache = shared / "model", shared / "data", shared / "cache"
        self.folder = folder
        self._capsys = capsys

    def arguments(self, options, name="out"):
        """Later options win, so `options` can replace any of the usual ones."""
        data = [] if "--prompt-file" in options else ["--data", self.data]
        usual = ["--model", self.model, *data, "--cache-dir", self.cache, "--output", self.folder / name]
        small = "--steps 4 --sparsity 0.5 --lora-rank 4 --learning-rate 1e-2 --device cpu --sample-every 0"
        return [*map(str, usual), *small.split(), *options.split()]

    def train(self, options="", name="out"):
        assert self.call(options, name) == 0, self.said
        return self.folder / name

    def refusal(self, options="", name="out"):
        """The last line of a run that fails."""
        assert self.call(options, name) != 0
        return self.said.splitlines()[-1]

    def call(self, options, name):
        AcceleratorState._reset_state(reset_partial_state=True)  # accelerate keeps one precision a process
        try:
            return main(["finetune", *self.arguments(options, name)])
        except SystemExit as stop:
            return stop.code
        finally:
            self.printed, self.said = self._capsys.readouterr()


def weights(output):
    (file,) = [*output.glob("*.safetensors"), *output.glob("transformer/*.safetensors")]
    return {name: weight.clone() for name, weight in load_file(file).items()}


def metrics(output, name="loss"):
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


def checkpoints(output):
    return sorted(path.name for path in (output / "checkpoints").glob("*"))


def assert_same_run(first, second, tolerance=0.0):
    """`tolerance` is each tensor's relative L2 error."""
    expected, found = weights(first), weights(second)
    assert expected.keys() == found.keys()
    for name, weight in expected.items():
        assert (found[name] - weight).norm() <= tolerance * weight.norm(), name
    torch.testing.assert_close(metrics(second), metrics(first), rtol=tolerance, atol=1e-9 if tolerance else 0)


def zero_half(file):
    content = file.read_bytes()
    kept = max(len(content) // 2, 8 + int.from_bytes(content[:8], "little"))  # the header stays
    file.write_bytes(content[:kept].ljust(len(content), b"\0"))


def latents(model=None, num_frames=5, **options):
    pipe = load_pipeline(model, device="cpu", **options)
    generator = torch.Generator().manual_seed(0)
    return pipe("ant", num_frames=num_frames, generator=generator, output_type="latent").frames
