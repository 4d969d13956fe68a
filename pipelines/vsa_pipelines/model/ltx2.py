"""How LTX-2's authors sample each release (Lightricks/LTX-2, ltx_pipelines/utils/constants.py).

diffusers' pipeline has the defaults of the undistilled 2.3, whichever weights it holds.
"""

from collections.abc import Mapping
from typing import Any

from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES

from vsa_pipelines.console import UserError

SAMPLER = "ltx2-distilled"
STEPS = len(DISTILLED_SIGMA_VALUES)

# Scheduler configs. The distilled model's noise levels are used as they are, and the others' move with the size.
UNSHIFTED = {"use_dynamic_shifting": False, "shift": 1.0, "shift_terminal": None}
SHIFTED = {"use_dynamic_shifting": True, "shift_terminal": 0.1}


def is_ltx2(class_name: str) -> bool:
    return class_name.startswith("LTX2")


def is_first_release(transformer: Mapping[str, Any]) -> bool:
    """From its config: 2.3 added the modulation of cross-attention."""
    return not transformer["cross_attn_mod"]


def is_unshifted(scheduler: Mapping[str, Any]) -> bool:
    """From its config, the only one in which a distilled release differs."""
    return all(scheduler.get(key, value) == value for key, value in UNSHIFTED.items())


def check_steps(steps: int | None) -> None:
    if steps != STEPS:
        raise UserError(
            f"distilled LTX-2 takes exactly {STEPS} steps, got {steps}. Leave the steps out, "
            "or choose the sampler 'model'."
        )


def guided_passes(transformer: Mapping[str, Any]) -> int:
    """In a step: the prompt, the negative prompt, video and sound apart, and STG, which skips one block's attention."""
    return 4 if transformer["perturbed_attn"] else 3


def call_arguments(
    transformer: Mapping[str, Any], distilled: bool, chosen: Mapping[str, Any]
) -> dict[str, Any]:
    """Further defaults for a call that has the arguments `chosen`."""
    arguments: dict[str, Any] = {}
    if is_first_release(transformer):
        arguments |= {"spatio_temporal_guidance_blocks": [29], "use_cross_timestep": False}
    if not transformer["perturbed_attn"]:  # diffusers then skips no attention, and STG only repeats a pass
        arguments |= {"stg_scale": 0.0, "audio_stg_scale": 0.0}
    if distilled or chosen["guidance_scale"] <= 1:
        others = {"stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
        arguments |= others | {f"audio_{name}": value for name, value in others.items()}
        arguments["audio_guidance_scale"] = chosen["guidance_scale"]
    if distilled and chosen.get("sigmas") is None and chosen.get("timesteps") is None:
        check_steps(chosen["num_inference_steps"])
        arguments["sigmas"] = DISTILLED_SIGMA_VALUES
    return arguments
