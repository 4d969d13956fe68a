"""LTX-2, sampled as its authors do (Lightricks/LTX-2, ltx_pipelines/utils/constants.py).

diffusers' pipeline has the defaults of the undistilled 2.3, whichever weights it holds.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES

from vsa_pipelines.model.families.ltx import UNSHIFTED
from vsa_pipelines.model.families.model import NEGATIVE_PROMPT, Model, Pipelines, check_steps
from vsa_pipelines.request import Video

_DISTILLED, _STEPS = "ltx2-distilled", len(DISTILLED_SIGMA_VALUES)
# The distilled model's noise levels are used as they are, and the others' move with the size.
_SHIFTED = {"use_dynamic_shifting": True, "shift_terminal": 0.1}


class Ltx2(Model):
    pipelines: ClassVar[Pipelines] = {"LTX2Pipeline": "refused", "LTX2ImageToVideoPipeline": "required"}
    usual = Video(
        512, 768, 121, fps=24, steps=40, guidance=3.0, text_length=1024, negative_prompt=NEGATIVE_PROMPT
    )
    size_multiple = 32
    unused_parts = "prompt_enhancer", "processor", "duration_head"
    distilled_samplers: ClassVar = {_DISTILLED: _STEPS}

    def pipeline_from_image(self) -> str:
        return "LTX2ImageToVideoPipeline"

    @property
    def _has_distilled_schedule(self) -> bool:
        """The scheduler's config is the only one in which a distilled release differs."""
        return all(self.scheduler_config.get(key, value) == value for key, value in UNSHIFTED.items())

    def release_settings(self) -> Iterator[Video]:
        if self.transformer.config.cross_attn_mod:  # 2.3 added the modulation of cross-attention
            yield Video(steps=30)
        if "distilled" in self.own_name or self._has_distilled_schedule:
            yield Video(sampler=_DISTILLED)

    def scheduler(self, video: Video) -> Any:
        if video.sampler == _DISTILLED:
            return self._scheduler_with(UNSHIFTED)
        shifted = _SHIFTED if self._has_distilled_schedule else {}  # and the user has undistilled weights
        return self._scheduler_with(
            shifted | (self._with_shift(video.flow_shift) if video.flow_shift else {})
        )

    def call_arguments(
        self, pipe: Any, video: Video, arguments: dict[str, Any], given: Any
    ) -> dict[str, Any]:
        config, is_distilled = pipe.transformer.config, video.sampler == _DISTILLED
        more: dict[str, Any] = {}
        if not config.cross_attn_mod:
            more |= {"spatio_temporal_guidance_blocks": [29], "use_cross_timestep": False}
        if not config.perturbed_attn:  # diffusers then skips no attention, and STG only repeats a pass
            more |= {"stg_scale": 0.0, "audio_stg_scale": 0.0}
        if is_distilled or arguments["guidance_scale"] <= 1:
            others = {"stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
            more |= others | {f"audio_{name}": value for name, value in others.items()}
            more["audio_guidance_scale"] = arguments["guidance_scale"]
        if is_distilled and given.get("sigmas") is None and given.get("timesteps") is None:
            check_steps(_DISTILLED, _STEPS, arguments["num_inference_steps"])
            more["sigmas"] = DISTILLED_SIGMA_VALUES
        return more | given

    def passes_a_step(self, video: Video) -> int:
        """The prompt, the negative prompt, video and sound apart, and STG, which skips one block's attention."""
        if video.sampler == _DISTILLED or not self.is_guided(video):
            return super().passes_a_step(video)
        return 4 if self.transformer.config.perturbed_attn else 3

    def outputs(self, pipe: Any, result: Any) -> tuple[Any, list[tuple[Any, int]]]:
        return result.frames[0], [(result.audio[0], pipe.vocoder.config.output_sampling_rate)]
