"""LTX-Video."""

from typing import Any, ClassVar

from diffusers.pipelines.ltx.pipeline_ltx_condition import linear_quadratic_schedule

from vsa_pipelines.model.families.model import NEGATIVE_PROMPT, Model, Pipelines
from vsa_pipelines.request import Video

UNSHIFTED = {"use_dynamic_shifting": False, "shift": 1.0, "shift_terminal": None}  # a scheduler's config
_TEXT, _IMAGE, _CONDITION = "LTXPipeline", "LTXImageToVideoPipeline", "LTXConditionPipeline"


class Ltx(Model):
    pipelines: ClassVar[Pipelines] = {_TEXT: "refused", _IMAGE: "required", _CONDITION: "optional"}
    usual = Video(
        512, 704, 161, fps=25, steps=50, guidance=3.0, text_length=128, negative_prompt=NEGATIVE_PROMPT
    )
    size_multiple = 32
    split_across_gpus = (_TEXT,)

    def pipeline_from_image(self) -> str:
        return _IMAGE if self.pipeline == _TEXT else self.pipeline

    def _with_shift(self, shift: float) -> dict[str, Any]:
        is_in_the_call = self.pipeline == _CONDITION and "shift" in self.scheduler_config
        return UNSHIFTED if is_in_the_call else super()._with_shift(shift)

    def call_arguments(
        self, pipe: Any, video: Video, arguments: dict[str, Any], given: Any
    ) -> dict[str, Any]:
        """LTXConditionPipeline gives its scheduler timesteps, and a scheduler's shift would move only the sigmas."""
        if self.pipeline != _CONDITION or not video.flow_shift or given.get("timesteps") is not None:
            return {}
        shift, sigmas = video.flow_shift, linear_quadratic_schedule(arguments["num_inference_steps"])
        return {"timesteps": (1000 * shift * sigmas / (1 + (shift - 1) * sigmas)).tolist()}
