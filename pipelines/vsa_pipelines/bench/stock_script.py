"""The script that `vsa generate` is timed against: Wan's model card, with a few-step LoRA. It imports nothing of ours.

The mp4 is written by `encode_video`, which uses PyAV, since `export_to_video` needs imageio-ffmpeg or OpenCV.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, FlowMapEulerDiscreteScheduler, WanPipeline
from diffusers.utils import encode_video


def generate(prompt: str, options: dict[str, Any]) -> None:
    """The options are named as those of `vsa generate`."""
    model, lora = options["model"], Path(options["lora"])
    vae = AutoencoderKLWan.from_pretrained(model, subfolder="vae", dtype=torch.float32)
    pipe = WanPipeline.from_pretrained(model, vae=vae, dtype=torch.bfloat16)
    pipe.scheduler = FlowMapEulerDiscreteScheduler(shift=options["flow-shift"])
    pipe.load_lora_weights(str(lora.parent), weight_name=lora.name)
    pipe.to(options["device"])
    frames = pipe(
        prompt,
        height=options["height"],
        width=options["width"],
        num_frames=options["num-frames"],
        num_inference_steps=options["steps"],
        guidance_scale=options["guidance"],
    ).frames[0]
    encode_video(frames, fps=16, output_path=options["output"])


if __name__ == "__main__":
    generate(sys.argv[1], json.loads(sys.argv[2]))
