"""Wan 2.2 in four steps: a few-step LoRA for each expert, Euler steps, offloading and `apply_preset`.

Usage:
    python examples/wan22_four_steps.py "a fox trots through snow" high_noise.safetensors low_noise.safetensors
"""

import argparse
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, FlowMapEulerDiscreteScheduler, WanPipeline
from diffusers.utils import encode_video

from vsa_pipelines import apply_preset

parser = argparse.ArgumentParser(description="Wan 2.2 in four steps.")
parser.add_argument("prompt")
parser.add_argument("high", type=Path, help="the LoRA of the high-noise expert")
parser.add_argument("low", type=Path, help="the LoRA of the low-noise expert")
parser.add_argument("--model", default="Wan-AI/Wan2.2-T2V-A14B-Diffusers")
parser.add_argument("--height", type=int, default=480)
parser.add_argument("--width", type=int, default=832)
parser.add_argument("--num-frames", type=int, default=81)
parser.add_argument("--device", default="cuda")
parser.add_argument("--output", default="out.mp4")
args = parser.parse_args()

vae = AutoencoderKLWan.from_pretrained(args.model, subfolder="vae", dtype=torch.float32)
pipe = WanPipeline.from_pretrained(args.model, vae=vae, dtype=torch.bfloat16)

# `transformer` is the high-noise expert, and `transformer_2` is the low-noise one.
pipe.load_lora_weights(args.high.parent, "high", weight_name=args.high.name)
pipe.load_lora_weights(args.low.parent, "low", weight_name=args.low.name, load_into_transformer_2=True)

# Few-step LoRAs are distilled on these steps. Each expert takes two of the four.
pipe.scheduler = FlowMapEulerDiscreteScheduler(shift=5.0)

# The GPU holds one model at a time: the text encoder, an expert or the VAE.
# If an expert does not fit, leave this out, and give apply_preset offload="auto".
pipe.enable_model_cpu_offload(device=args.device)

print(apply_preset(pipe, device=args.device))

frames = pipe(
    args.prompt,
    height=args.height,
    width=args.width,
    num_frames=args.num_frames,
    num_inference_steps=4,
    guidance_scale=1.0,
    generator=torch.Generator().manual_seed(0),
).frames[0]
encode_video(frames, fps=16, output_path=args.output)
