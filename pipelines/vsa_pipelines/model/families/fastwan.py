"""The three-step sampler that FastVideo's FastWan models were distilled for."""

import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor

from vsa_pipelines.model.families.model import check_steps

TIMESTEPS = (1000.0, 757.0, 522.0)
SIGMAS = (1.0, 0.756757, 0.521739, 0.0)  # the nearest levels of the training schedule, then the clean video
STEPS = len(TIMESTEPS)


class FastWanScheduler(SchedulerMixin, ConfigMixin):
    """Each step predicts the clean video, then mixes it with fresh noise at the next level."""

    order = 1

    @register_to_config
    def __init__(self, num_train_timesteps: int = 1000) -> None:
        # Wan's pipelines hand `step` no generator, so the caller leaves one here.
        self.generator: torch.Generator | list[torch.Generator] | None = None
        self.sigmas = torch.tensor(SIGMAS)
        self.set_timesteps(STEPS)

    def set_timesteps(self, num_inference_steps: int, device: torch.device | str | None = None) -> None:
        check_steps("fastwan", STEPS, num_inference_steps)
        self.timesteps = torch.tensor(TIMESTEPS, device=device)
        self.step_index = 0

    def set_begin_index(self, begin_index: int = 0) -> None:
        self.step_index = begin_index

    def add_noise(self, clean: torch.Tensor, noise: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        """Video-to-video calls this with the timestep at which its loop then starts."""
        self.set_begin_index(TIMESTEPS.index(timesteps[0].item()))
        return torch.lerp(clean, noise, SIGMAS[self.step_index])

    def step(
        self,
        model_output: torch.Tensor,
        timestep: torch.Tensor,
        sample: torch.Tensor,
        return_dict: bool = True,
    ) -> SchedulerOutput | tuple[torch.Tensor]:
        sigma, next_sigma = SIGMAS[self.step_index : self.step_index + 2]
        self.step_index += 1
        latents = sample.float() - sigma * model_output.float()
        if next_sigma > 0:
            noise = randn_tensor(latents.shape, self.generator, latents.device, latents.dtype)
            latents = (1 - next_sigma) * latents + next_sigma * noise
        latents = latents.to(sample.dtype)
        return SchedulerOutput(prev_sample=latents) if return_dict else (latents,)
