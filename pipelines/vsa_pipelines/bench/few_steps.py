"""A whole video as a few-step LoRA makes it: in a warm process, and from the command to the mp4.

Each case is timed once, by the host's clock.
"""

import compileall
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import FlowMapEulerDiscreteScheduler
from safetensors.torch import save_file
from torch import Tensor

import vsa_backend
import vsa_pipelines
from vsa_pipelines.bench import stock_script
from vsa_pipelines.bench.blocks import Arguments
from vsa_pipelines.bench.measure import Measurement, Run, check, relative_error
from vsa_pipelines.bench.random_wan import WAN_1_3B, WAN_14B, RandomWan, random_lora
from vsa_pipelines.console import UserError
from vsa_pipelines.containers import open_container
from vsa_pipelines.speedups.applying import apply_preset

Size = tuple[int, int, int]  # height, width, frames

_PROMPT, _STEPS, _SHIFT, _RANK = "a fox runs through snow", 4, 5.0, 64
_DENSE = {"sparsity": 0, "precision": "native"}  # stock attention, to show what ours adds to the preset
_ALLOWED = 0.1  # the frames' relative error, as for `fast` in the video suite


@dataclass(frozen=True)
class WarmBenchmark:
    """An ordinary call of a pipeline, from the prompt to frames on the host."""

    name: str
    model: RandomWan
    size: Size

    def cases(self, device: torch.device) -> Iterator[Run]:
        stock_pixels: list[Tensor] = []

        def stock() -> Measurement:
            pipe = self._pipeline(device)
            blocks = pipe.transformer.blocks
            pipe.transformer.blocks = blocks[:1]  # one block has all the shapes that need warming up
            self._call(pipe, device)
            pipe.transformer.blocks = blocks
            pixels, costs = self._call(pipe, device)
            stock_pixels.append(pixels)
            return costs

        def fast(name: str, warm_up_steps: int, **settings: Any) -> Measurement:
            pipe = self._pipeline(device)
            applied = apply_preset(pipe, device=device, **settings)
            self._call(pipe, device, warm_up_steps)
            pixels, costs = self._call(pipe, device)
            notes = check(name, [relative_error(pixels, want) for want in stock_pixels], _ALLOWED)
            return costs | notes | {"speedups": ", ".join(applied.in_call(_STEPS))}

        yield Run("stock", stock)
        if not stock_pixels:  # there is nothing to check the others against
            return
        yield Run("fast", partial(fast, "fast", _STEPS))
        yield Run("fast, dense", partial(fast, "fast, dense", 1, **_DENSE))  # its steps are all alike

    def _pipeline(self, device: torch.device) -> Any:
        _free_gpu_memory()
        pipe = self.model.pipeline(device)
        pipe.scheduler = FlowMapEulerDiscreteScheduler(shift=_SHIFT)
        pipe.load_lora_weights(random_lora(pipe, _RANK))
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def _call(self, pipe: Any, device: torch.device, steps: int = _STEPS) -> tuple[Tensor, Measurement]:
        """A sample of every frame's pixels, from -1 to 1, and what the call cost."""
        height, width, num_frames = self.size
        is_gpu, costs = device.type == "cuda", {}

        def after_step(pipe: Any, step: int, timestep: Tensor, tensors: Arguments) -> Arguments:
            if step == steps - 1:
                if is_gpu:
                    torch.cuda.synchronize()
                costs["denoising_ms"] = _milliseconds_since(start)
            return {}

        if is_gpu:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        (frames,) = pipe(
            _PROMPT,
            height=height,
            width=width,
            num_frames=num_frames,
            num_inference_steps=steps,
            guidance_scale=1.0,
            generator=torch.Generator().manual_seed(2),
            callback_on_step_end=after_step,
        ).frames
        costs["forward_ms"] = _milliseconds_since(start)
        if is_gpu:
            costs["peak_mib"] = round(torch.cuda.max_memory_allocated() / 2**20, 1)
        return 2 * torch.from_numpy(frames[:, ::5, ::5]) - 1, costs


@dataclass(frozen=True)
class CommandBenchmark:
    """Whole processes, from the command to the mp4."""

    name: str
    model: RandomWan
    size: Size

    def cases(self, device: torch.device) -> Iterator[Run]:
        with tempfile.TemporaryDirectory(prefix="vsa-bench-") as temporary:
            options = self._options(Path(temporary), device)
            self._prepare(options, device)
            _free_gpu_memory()

            run = partial(self._run, Path(options["output"]))
            # Without -P, the files beside the script could be imported in place of libraries.
            yield Run("stock", partial(run, ["-P", stock_script.__file__, _PROMPT, json.dumps(options)], {}))
            command = ["-m", "vsa_pipelines", "generate", _PROMPT, "--preset=fast", "--sampler=euler"]
            command += _as_options(options)
            caches = {name: f"{temporary}/{name}" for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
            yield Run("fast, first run", partial(run, command, caches))
            yield Run("fast", partial(run, command, caches))
            yield Run("fast, dense", partial(run, command + _as_options(_DENSE), caches))

    def _options(self, folder: Path, device: torch.device) -> Arguments:
        """For the stock script and `vsa generate` alike."""
        return {
            "model": str(folder / "wan"),
            "lora": str(folder / "lora.safetensors"),
            "output": str(folder / "video.mp4"),
            "device": str(device),
            "steps": _STEPS,
            "guidance": 1.0,
            "flow-shift": _SHIFT,
            **dict(zip(("height", "width", "num-frames"), self.size, strict=True)),
        }

    def _prepare(self, options: Arguments, device: torch.device) -> None:
        pipe = self.model.pipeline(device)
        pipe.save_pretrained(options["model"])
        save_file(random_lora(pipe, _RANK), options["lora"])
        # No timed process should be the first to read the weights or a library, or to compile our Python.
        stock_script.generate(_PROMPT, options | {"num-frames": 5})
        for package in vsa_backend, vsa_pipelines:
            compileall.compile_dir(package.__path__[0], quiet=2)

    def _run(self, output: Path, arguments: Sequence[str], environment: Mapping[str, str]) -> Measurement:
        output.unlink(missing_ok=True)
        command = [sys.executable, *arguments]
        start = time.perf_counter()
        finished = subprocess.run(command, env={**os.environ, **environment}, capture_output=True)
        milliseconds = _milliseconds_since(start)
        if finished.returncode != 0:
            said = finished.stderr.decode(errors="replace")
            raise UserError(f"the process ended with status {finished.returncode}:\n{said}")
        with open_container(output) as container:
            shapes = [(frame.height, frame.width) for frame in container.decode(video=0)]
        if shapes != [self.size[:2]] * self.size[2]:
            raise UserError(f"the mp4 has {len(shapes)} frames of {set(shapes)}, and should be {self.size}.")
        return {"forward_ms": milliseconds}


def _as_options(options: Arguments) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items()]


def _milliseconds_since(start: float) -> float:
    return round(1000 * (time.perf_counter() - start), 1)


def _free_gpu_memory() -> None:
    torch.compiler.reset()
    gc.collect()  # hooks put an earlier pipeline in reference cycles
    torch.cuda.empty_cache()


WORKLOADS = (
    WarmBenchmark("Wan-1.3B", WAN_1_3B, (480, 832, 81)),
    CommandBenchmark("Wan-1.3B-command", WAN_1_3B, (480, 832, 81)),
    WarmBenchmark("Wan-14B", WAN_14B, (720, 1280, 81)),
)
