"""Cosmos 1.0."""

import importlib.util
from typing import ClassVar

from vsa_pipelines.console import UserError
from vsa_pipelines.model.families.model import Model, Pipelines
from vsa_pipelines.request import Video


class Cosmos(Model):
    pipelines: ClassVar[Pipelines] = {
        "CosmosTextToWorldPipeline": "refused",
        "CosmosVideoToWorldPipeline": "required",
    }
    usual = Video(height=704, width=1280, num_frames=121, fps=30, steps=36, guidance=7.0, text_length=512)

    def check_release(self, from_image: bool) -> None:
        if not importlib.util.find_spec("cosmos_guardrail"):  # the model's licence requires it
            raise UserError(
                f"{self.pipeline} does not run without its guardrail: pip install cosmos_guardrail"
            )
