"""Time Wan 14B in FP8 on a small card, which this process imitates by holding the rest of a large one's memory.

The weights are random. The parts `blocks`, `others`, `scales` and `stock` run a few blocks of the real width.
`480p`, `720p` and `experts` run whole commands, on 15 GB of files that are written once, with a one-layer text encoder.
Without a GPU everything runs at a tiny size, and the figures mean nothing.
"""

import argparse
import hashlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch
from diffusers import AutoencoderKLWan, FlowMapEulerDiscreteScheduler
from safetensors.torch import save_file
from transformers import UMT5Config, UMT5EncoderModel

from vsa_backend._internal import fused
from vsa_pipelines import apply_preset, cli
from vsa_pipelines.bench.random_wan import WAN_14B, random_lora
from vsa_pipelines.machine import GIB, choose_device, release_memory
from vsa_pipelines.speedups import memory, quantize
from vsa_pipelines.speedups.copying import Copier
from vsa_pipelines.speedups.speedup import attention_width
from vsa_pipelines.speedups.streaming import stream

DEVICE = choose_device(None if torch.cuda.is_available() else "cpu")
IS_GPU = DEVICE.type == "cuda"
PROMPT, STEPS, RANK, FEW_BLOCKS = "a fox runs through snow", 4, 64, 6
FREE_GIB = {"480p": 12, "720p": 16}
SIZES, MODEL = {"480p": (480, 832, 81), "720p": (720, 1280, 81)}, WAN_14B
if not IS_GPU:
    SIZES = {"480p": (32, 32, 9), "720p": (32, 48, 9)}
    _config = {"num_attention_heads": 1, "attention_head_dim": 64, "ffn_dim": 32, "text_dim": 16}
    MODEL = replace(MODEL, block=replace(MODEL.block, config=_config), layers=2, vae={"base_dim": 4})

say = partial(print, flush=True)


class Cost(NamedTuple):
    result: Any
    seconds: float
    allocated: int  # bytes at the peak, beyond those at the start
    reserved: int

    def __str__(self) -> str:
        return f"{self.seconds:.3f} s, {self.allocated / GIB:.2f} GiB (reserved {self.reserved / GIB:.2f})"


def cost(work: Callable[[], Any]) -> Cost:
    if not IS_GPU:
        start = time.perf_counter()
        return Cost(work(), time.perf_counter() - start, 0, 0)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    peaks = torch.cuda.max_memory_allocated() - before, torch.cuda.max_memory_reserved() - before
    return Cost(result, time.perf_counter() - start, *peaks)


def warm_cost(work: Callable[[], Any]) -> Cost:
    work()
    return cost(work)


@contextmanager
def leaving_free(gib: float) -> Iterator[None]:
    release_memory()
    rest = torch.cuda.mem_get_info()[0] - int(gib * GIB) if IS_GPU else 0
    held = torch.empty(max(rest, 0), dtype=torch.uint8, device=DEVICE)
    try:
        yield
    finally:
        del held
        release_memory()


def pipeline(layers: int) -> Any:
    pipe = replace(MODEL, layers=layers).pipeline(DEVICE)
    pipe.scheduler = FlowMapEulerDiscreteScheduler(shift=5.0)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def few_blocks() -> Any:
    pipe = pipeline(FEW_BLOCKS)
    pipe.load_lora_weights(random_lora(pipe, RANK))
    return pipe


def fast(pipe: Any) -> Any:
    apply_preset(pipe, quantize="fp8", fuse=True, decode="fast", compile=False, device=DEVICE)
    return pipe


def denoise(pipe: Any, size: str, steps: int = STEPS, output_type: str = "latent") -> Any:
    height, width, num_frames = SIZES[size]
    video = {"height": height, "width": width, "num_frames": num_frames, "output_type": output_type}
    generator = torch.Generator().manual_seed(0)
    return pipe(PROMPT, **video, num_inference_steps=steps, guidance_scale=1.0, generator=generator).frames


def blocks() -> None:
    """Four steps with every block streamed, against the same with all on the GPU."""
    pipe, whole = fast(few_blocks()), {}
    for size, (height, width, num_frames) in SIZES.items():
        denoise(pipe, size, steps=2)
        release_memory()
        whole[size] = cost(partial(denoise, pipe, size))
        elements = (num_frames // 4 + 1) * (height // 16) * (width // 16) * attention_width(pipe.transformer)
        least, room = elements * memory.LEAST_BYTES, memory.pass_bytes(pipe.transformer, elements, True)
        say(
            f"{size}, whole: {whole[size]}. Planned: at least {least / GIB:.2f}, and room for {room / GIB:.2f}"
        )

    stream(pipe.components, DEVICE)
    weights, copier = list(pipe.transformer.blocks.parameters()), Copier(DEVICE)
    nbytes = sum(weight.nbytes for weight in weights)
    each = [list(block.parameters()) for block in pipe.transformer.blocks]
    copying = warm_cost(lambda: [copier.start(block).ready() for block in each]).seconds
    plain = warm_cost(lambda: [weight.to(DEVICE) for weight in weights]).seconds
    say(
        f"A block arrives in {copying / FEW_BLOCKS * 1e3:.1f} ms, at {nbytes / copying / 1e9:.1f} GB/s with "
        f"{torch.get_num_threads()} threads ({nbytes / plain / 1e9:.1f} without the ring). At 480p it runs in "
        f"{whole['480p'].seconds / STEPS / FEW_BLOCKS * 1e3:.1f} ms."
    )
    for size in SIZES:
        # The command's own context, VAE and embeddings take about 2 GiB of its card.
        with leaving_free(FREE_GIB[size] - 2), mock.patch.object(memory, "free_bytes", lambda _: 0):
            streamed = warm_cost(partial(denoise, pipe, size))
        same, ratio = torch.equal(streamed.result, whole[size].result), streamed.seconds / whole[size].seconds
        say(f"{size}, none kept: {streamed}, {ratio:.2f} times the whole. The same latents: {same}")


def others() -> None:
    """A streamed text encoder of UMT5's width, and the decoder's memory."""
    shape = (
        {"vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_heads": 64}
        if IS_GPU
        else {"vocab_size": 8}
    )
    with DEVICE:
        encoder = UMT5EncoderModel(UMT5Config(**shape, num_layers=2)).bfloat16().eval()
        encode = partial(encoder, torch.randint(8, (1, 512)))
    whole = warm_cost(encode)
    stream({"text_encoder": encoder}, DEVICE)
    streamed = warm_cost(encode)
    say(
        f"Text encoder: {whole}; streamed {streamed}. The same: {torch.equal(streamed.result[0], whole.result[0])}"
    )

    vae = fast(pipeline(1)).vae
    for size, (height, width, _) in SIZES.items():
        latents = torch.randn(1, 16, 5, height // 8, width // 8, device=DEVICE)
        release_memory()
        planned = memory.decode_bytes(vae, latents) or 0
        say(
            f"Decoding 17 frames at {size}: {cost(partial(vae.decode, latents))}. Planned: {planned / GIB:.2f}"
        )


def scales() -> None:
    """The product with unit scales against that with a scale for each row: alone, and in four steps."""
    shapes = [(32760, 5120, 5120), (32760, 5120, 13824), (32760, 13824, 5120)] if IS_GPU else [(8, 16, 32)]
    for rows, inputs, outputs in shapes:
        with DEVICE:
            x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
            lora = fused.Update(
                torch.randn(rows, RANK).bfloat16(), torch.randn(outputs, RANK).bfloat16(), 1.0
            )
        multiply = partial(quantize.product, *fused.rounded(x), *fused.rounded(weight), bias.bfloat16())
        want = torch.nn.functional.linear(x[:256].double(), weight.double(), bias.double())
        say(f"{inputs} to {outputs}: {_both_forms(partial(multiply, None), want)}")
        want += lora.low_rank[:256].double() @ lora.up.double().T
        say(f"    with a LoRA: {_both_forms(partial(multiply, lora), want)}")
    pipe = fast(few_blocks())
    before = warm_cost(partial(denoise, pipe, "480p"))
    for layer in pipe.transformer.modules():
        if isinstance(layer, quantize.Fp8ProductLinear):
            layer.unit_scales = True
    say(f"Four steps: row-scaled {before}; unit scales {warm_cost(partial(denoise, pipe, '480p'))}")


def _both_forms(multiply: Callable[[bool], torch.Tensor], want: torch.Tensor) -> str:
    forms = [partial(multiply, unit_scales) for unit_scales in (False, True)]
    errors = [(form()[: len(want)] - want).norm() / want.norm() for form in forms]
    # In turns, and with the first ones left out, since a GPU slows down under its power limit.
    turns = [[cost(partial(_repeat, form, 50)).seconds / 50 for form in forms] for _ in range(7)]
    by_rows, unit = (statistics.median(times) * 1e3 for times in zip(*turns[2:], strict=True))
    return f"row-scaled {by_rows:.2f} ms, error {errors[0]:.5f}; unit scales {unit:.2f} ms, error {errors[1]:.5f}"


def _repeat(work: Callable[[], Any], times: int) -> None:
    for _ in range(times):
        work()


def stock() -> None:
    """Four steps of diffusers in bf16, to compare with `blocks`. No offloading can be faster than none."""
    pipe = few_blocks()
    denoise(pipe, "480p", steps=1)
    say(f"480p, stock on the whole card: {cost(partial(denoise, pipe, '480p'))}")
    pipe.transformer.enable_group_offload(DEVICE, offload_type="leaf_level", use_stream=IS_GPU)
    denoise(pipe, "480p", steps=1)
    for size in SIZES:
        with leaving_free(FREE_GIB[size] - 2):
            say(f"{size}, stock offloaded by leaf on a stream: {cost(partial(denoise, pipe, size))}")


class Commands:
    """`vsa generate` in processes of its own."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.lora = folder, folder / "lora.safetensors"

    @cached_property
    def model(self) -> Path:
        pipe = pipeline(MODEL.layers)
        save_file(random_lora(pipe, RANK), self.lora)
        quantize.multiply_in_fp8(pipe.transformer, DEVICE)
        pipe.save_pretrained(self.folder / "wan")
        del pipe
        pipe = fast(few_blocks())  # so that no timed process is the first to compile the kernels
        for size in SIZES:
            denoise(pipe, size, steps=2, output_type="pt" if size == "480p" else "latent")
        return self.folder / "wan"

    def one_size(self, size: str) -> None:
        """The small card goes first, so that any kernel that is still to be compiled counts against it."""
        small = self._run(f"{size}, {FREE_GIB[size]} GiB", self.model, size, [str(self.lora)], FREE_GIB[size])
        whole = self._run(f"{size}, whole card", self.model, size, [str(self.lora)], free_gib=1000)
        say(f"{small[0] / whole[0]:.2f} times as long. The same latents: {small[1] == whole[1]}")

    def experts(self) -> None:
        """Both are the same files, under two names."""
        folder = self.folder / "experts"
        folder.mkdir()
        for part in filter(Path.is_dir, self.model.iterdir()):
            (folder / part.name).symlink_to(part)
        (folder / "transformer_2").symlink_to(self.model / "transformer")
        index = json.loads((self.model / "model_index.json").read_text())
        index |= {"transformer_2": index["transformer"], "boundary_ratio": 0.875}
        (folder / "model_index.json").write_text(json.dumps(index))
        self._run(
            "Two experts at 480p, 16 GiB", folder, "480p", [f"high={self.lora}", f"low={self.lora}"], 16
        )

    def _run(self, name: str, model: Path, size: str, loras: list[str], free_gib: int) -> tuple[float, str]:
        """The seconds, and a hash of the latents."""
        output, log = self.folder / "video.mp4", self.folder / "log.txt"
        output.unlink(missing_ok=True)
        options = dict(zip(("height", "width", "num-frames"), SIZES[size], strict=True))
        command = [sys.executable, __file__, "generate", PROMPT, f"--model={model}", f"--output={output}"]
        command += ["--preset=fast", "--sampler=euler", f"--steps={STEPS}", "--guidance=1"]
        command += [f"--{key}={value}" for key, value in options.items()] + [f"--lora={x}" for x in loras]
        with leaving_free(free_gib), log.open("w") as file:
            start, peak = time.perf_counter(), 0
            process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, process.memory_info().rss)
                time.sleep(0.05)
            seconds = time.perf_counter() - start
        said = log.read_text()
        if not output.exists():
            raise RuntimeError(f"{name} failed:\n{said[-2000:]}")
        files = sum(file.stat().st_size for file in model.glob("*/*")) + len(loras) * self.lora.stat().st_size
        say(f"{name}: {seconds:.1f} s. Host memory: {peak / GIB:.1f} GiB, for files of {files / GIB:.1f}")
        for line in said.splitlines():
            if line.startswith(("Video:", "warning:")):
                say("   ", line.rpartition("; on ")[2])
        return seconds, said.split("Latents: ")[1].split()[0]


def generate_and_print_latents() -> None:
    decode = AutoencoderKLWan.decode

    def printing(vae: Any, latents: torch.Tensor, **options: Any) -> Any:
        say("Latents:", hashlib.sha256(latents.float().cpu().numpy().tobytes()).hexdigest())
        return decode(vae, latents, **options)

    with mock.patch.object(AutoencoderKLWan, "decode", printing):
        sys.exit(cli.main(sys.argv[1:]))


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="vsa-small-card-") as temporary:
        commands = Commands(Path(temporary))
        parts: dict[str, Callable[[], None]] = {
            part.__name__: part for part in (blocks, others, scales, stock)
        }
        parts |= {size: partial(commands.one_size, size) for size in SIZES} | {"experts": commands.experts}
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("parts", nargs="+", choices=parts)
        failed = []
        for name in parser.parse_args().parts:
            start = time.perf_counter()
            try:
                with torch.no_grad():
                    parts[name]()
            except Exception:  # the other parts may still run
                traceback.print_exc(limit=-6)
                failed.append(name)
            say(f"-- {name} took {time.perf_counter() - start:.0f} s")
            release_memory()
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    generate_and_print_latents() if sys.argv[1:2] == ["generate"] else main()
