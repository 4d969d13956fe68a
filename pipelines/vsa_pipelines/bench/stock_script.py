"""The script that `vsa generate` is timed against: Wan's model card, with a few-step LoRA. It imports nothing of ours.

The mp4 is written by `encode_video`, which uses PyAV, since `export_to_video` needs imageio-ffmpeg or OpenCV.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, FlowMapEulerDiscreteScheduler, WanPipeline
from diffusers.utils import encode_video


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Its options are those of `vsa generate`.")
    parser.add_argument("prompt")
    for kind, names in (
        (str, ["--model", "--device", "--output"]),
        (Path, ["--lora"]),
        (int, ["--height", "--width", "--num-frames", "--steps"]),
        (float, ["--guidance", "--flow-shift"]),
    ):
        for name in names:
            parser.add_argument(name, type=kind, required=True)
    args = parser.parse_args(argv)

    vae = AutoencoderKLWan.from_pretrained(args.model, subfolder="vae", dtype=torch.float32)
    pipe = WanPipeline.from_pretrained(args.model, vae=vae, dtype=torch.bfloat16)
    pipe.scheduler = FlowMapEulerDiscreteScheduler(shift=args.flow_shift)
    pipe.load_lora_weights(str(args.lora.parent), weight_name=args.lora.name)
    pipe.to(args.device)
    frames = pipe(
        args.prompt,
        height=args.height,
        width=args.width,
        num_frames=args.num_frames,
        num_inference_steps=args.steps,
        guidance_scale=args.guidance,
    ).frames[0]
    encode_video(frames, fps=16, output_path=args.output)


if __name__ == "__main__":
    main()
