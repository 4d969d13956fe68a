"""Wan 2.1 and 2.2, with VACE and FastWan. The settings are from Wan2.1's generate.py and Wan2.2's wan/configs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from diffusers import FlowMapEulerDiscreteScheduler
from PIL import Image
from torch import Tensor

from vsa_backend._internal import releases
from vsa_pipelines.console import UserError
from vsa_pipelines.data.dataset import Entry
from vsa_pipelines.model.families import fastwan
from vsa_pipelines.model.families.model import AT_720P, NEGATIVE_PROMPT, Model, Pictures, Pipelines
from vsa_pipelines.model.families.training import Training, as_pixels, padded
from vsa_pipelines.request import Video

_TEXT, _IMAGE, _VACE = "WanPipeline", "WanImageToVideoPipeline", "WanVACEPipeline"
_REDRAWING = "WanVideoToVideoPipeline"
_FASTWAN = "WanDMDPipeline"  # FastVideo's own class, over the parts of a WanPipeline
_SIZES = {12: "1.3B", 24: "5B", 40: "14B"}  # by heads
_EULER_SHIFT = 5.0  # lightx2v's, for every size. Of four steps, it gives each of two experts two
_UNKNOWN = (128, 128, 128)  # VACE's filler for the frames that it is to make


class Wan(Model):
    pipelines: ClassVar[Pipelines] = {_TEXT: "refused", _IMAGE: "required", _VACE: "optional"}
    other_names: ClassVar = {_FASTWAN: _TEXT}
    usual = Video(height=480, width=832, num_frames=81, fps=16, steps=50, guidance=5.0, text_length=512)
    split_across_gpus = _TEXT, _IMAGE, _REDRAWING
    distilled_samplers: ClassVar = {"fastwan": fastwan.STEPS}

    @property
    def takes_control_video(self) -> bool:
        return self.pipeline == _VACE

    def pipeline_from_image(self) -> str:
        return _IMAGE if self.index.get("expand_timesteps") else self.pipeline  # 2.2 TI2V

    def pipeline_from_video(self) -> str | None:
        is_2_2 = self.index.get("expand_timesteps") or self._has_experts
        return _REDRAWING if self.pipeline == _TEXT and not is_2_2 else None

    @property
    def _has_experts(self) -> bool:
        return self.index.get("boundary_ratio") is not None

    @property
    def _size(self) -> str | None:
        return _SIZES.get(self.transformer.config.num_attention_heads)

    @property
    def _was_saved_with_fastwan(self) -> bool:
        return "FastWanScheduler" in self.index.get("scheduler", ())

    @property
    def _is_fastwan(self) -> bool:
        is_named = "fastwan" in self.own_name or self.index["_class_name"] == _FASTWAN
        return is_named or self._was_saved_with_fastwan

    def release_settings(self) -> Iterator[Video]:
        size, is_480p, from_image = self._size, "480p" in self.own_name, self.index["_class_name"] == _IMAGE
        if from_image:
            yield Video(steps=40)
        if size is not None:
            yield Video(negative_prompt=NEGATIVE_PROMPT, flow_shift=self._authors_shift(from_image, is_480p))
        if size == "14B" and not is_480p:
            yield AT_720P
        if size == "5B":
            yield Video(height=704, width=1280, num_frames=121, fps=24)
        if size == "14B" and self._has_experts:
            yield (
                Video(steps=40, guidance=3.5) if from_image else Video(steps=40, guidance=4.0, guidance_2=3.0)
            )
        if self._is_fastwan:  # FastVideo, scripts/inference
            yield Video(sampler="fastwan")
            if size == "1.3B" or (size == "14B" and is_480p):
                yield Video(height=448, num_frames=61)
        if FlowMapEulerDiscreteScheduler.__name__ in self.index.get("scheduler", ()):
            yield Video(sampler="euler", flow_shift=self.scheduler_config.get("shift"))

    def _authors_shift(self, from_image: bool, is_480p: bool) -> float | None:
        """Most releases store a shift of 3, which the authors advise only for 480p."""
        if self.pipeline == _VACE:
            return 16.0
        if self._size == "14B" and self._has_experts:
            return 5.0 if from_image else 12.0
        return None if self._size == "1.3B" or is_480p else 5.0

    def trained_sparsity(self) -> float | None:
        if (by_name := releases.release_sparsity(self.own_name)) is not None:
            return by_name
        return releases.FASTWAN_SPARSITIES[self._size or "1.3B"] if self._is_fastwan else None

    def compression(self, vae: Any) -> tuple[int, int]:
        return vae.config.scale_factor_temporal, vae.config.scale_factor_spatial

    def dtype_of(self, part: str, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if part in ("vae", "image_encoder") else dtype

    @property
    def samplers(self) -> tuple[str, ...]:
        return "model", "euler"

    def for_sampler(self, defaults: Video, sampler: str | None) -> Video:
        becomes_euler = sampler == "euler" and defaults.sampler != "euler"
        return defaults.overridden_by(Video(flow_shift=_EULER_SHIFT)) if becomes_euler else defaults

    def scheduler(self, video: Video) -> Any:
        if video.sampler == "euler":
            # It shifts 1, 3/4, 1/2 and 1/4, as lightx2v does. FlowMatchEuler's last level is always near 0.
            return FlowMapEulerDiscreteScheduler(shift=video.flow_shift)
        if video.sampler == "fastwan" or (self._was_saved_with_fastwan and video.flow_shift is None):
            return fastwan.FastWanScheduler()
        return super().scheduler(video)

    def conditions(self, video: Video, image: Image.Image | None, control: Pictures | None) -> dict[str, Any]:
        if self.pipeline != _VACE or (image is None and control is None):
            return super().conditions(video, image, control)
        height, width, num_frames = video.size
        frames = control or [Image.new("RGB", (width, height), _UNKNOWN)] * num_frames
        mask = [Image.new("L", (width, height), "white")] * num_frames  # white is generated, black is kept
        if image is not None:
            frames[0], mask[0] = image, Image.new("L", (width, height), "black")
        return {"video": frames, "mask": mask}

    def call_arguments(
        self, pipe: Any, video: Video, arguments: dict[str, Any], given: Any
    ) -> dict[str, Any]:
        if isinstance(pipe.scheduler, fastwan.FastWanScheduler):
            pipe.scheduler.generator = given.get("generator")
        if self.pipeline == _REDRAWING:  # it overlooks a VAE's patches, which the demo model's has
            pipe.vae_scale_factor_spatial = pipe.vae.config.scale_factor_spatial
        if (arguments.get("guidance_scale_2") or 0) <= 1:
            return {}
        # Wan guides neither expert unless the first one's scale is above 1. This one rounds to 1 in float32.
        return {"guidance_scale": max(arguments["guidance_scale"], math.nextafter(1, 2))}

    def training(self) -> Training:
        if self.pipeline == _VACE:
            return super().training()
        return WanImageTraining() if self.pipeline == _IMAGE else WanTraining()


class WanTraining(Training):
    name = "video"  # as in the first release's caches
    blocks, text_width = "blocks", "text_dim"
    reads_spacing = False

    def check(self, config: Any, video: Video) -> None:
        if config.pos_embed_seq_len is not None:
            raise UserError(
                "Wan's first-and-last-frame model cannot be fine-tuned. Use its image-to-video release."
            )
        if config.image_dim is not None and video.text_length != 512:
            raise UserError("Wan 2.1 image-to-video takes 512 tokens of text. Leave out --text-length.")

    def encode_clips(self, pipe: Any, frames: Tensor) -> Entry:
        return {"value": self._latents(pipe.vae, as_pixels(pipe.vae, frames))}

    def _latents(self, vae: Any, pixels: Tensor) -> Tensor:
        latents = vae.encode(pixels).latent_dist.mode().float()
        mean = latents.new_tensor(vae.config.latents_mean).view(-1, 1, 1, 1)
        std = latents.new_tensor(vae.config.latents_std).view(-1, 1, 1, 1)
        return (latents - mean) / std

    def encode_captions(self, pipe: Any, captions: list[str], length: int | None) -> list[Entry]:
        embeds, _ = pipe.encode_prompt(
            captions,
            do_classifier_free_guidance=False,
            max_sequence_length=length,
            device=pipe.text_encoder.device,
        )
        return [{"value": rows[: int(rows.any(dim=1).nonzero().max()) + 1]} for rows in embeds.cpu()]

    def text(self, captions: Sequence[Entry], length: int | None) -> dict[str, Tensor]:
        return {"prompt_embeds": padded([caption["value"] for caption in captions], length)[0]}

    def inputs(self, config: Any, noisy: Tensor, text: dict[str, Tensor], clip: Entry) -> dict[str, Tensor]:
        return {"hidden_states": noisy, "encoder_hidden_states": text["prompt_embeds"]}


class WanImageTraining(WanTraining):
    """The image is a clip's first frame. 2.1 also attends to its CLIP embedding."""

    name, starts_from_image = "Wan image-to-video", True

    def encode_clips(self, pipe: Any, frames: Tensor) -> Entry:
        pixels = as_pixels(pipe.vae, frames)
        entry = {"value": self._latents(pipe.vae, pixels), "first_frame": frames[:, 0]}
        pixels[:, :, 1:] = 0
        entry["condition"] = self._latents(pipe.vae, pixels)
        if pipe.image_encoder is not None:
            entry["image"] = pipe.encode_image(list(frames[:, 0].numpy()), pipe.vae.device)
        return entry

    def inputs(self, config: Any, noisy: Tensor, text: dict[str, Tensor], clip: Entry) -> dict[str, Tensor]:
        known = noisy.new_zeros(len(noisy), config.in_channels - 2 * noisy.shape[1], *noisy.shape[2:])
        known[:, :, 0] = 1  # a channel for each of a latent's frames
        inputs = super().inputs(config, torch.cat([noisy, known, clip["condition"]], 1), text, clip)
        return inputs | ({"encoder_hidden_states_image": clip["image"]} if "image" in clip else {})
