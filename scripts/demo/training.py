"""Training against the clock, with an optimizer whose whole step fits in a CUDA graph."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import cast

import torch
from torch import Tensor, nn

from vsa_pipelines.console import say

_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # from Keller Jordan's description of Muon
_NEWTON_SCHULZ_STEPS = 5


class MuonWithAdam:
    """Muon for the hidden weight matrices and fused Adam for the other parameters, at one learning rate.

    torch.optim.Muon reads its learning rate on the host and takes neither convolutions nor batches.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], hidden: Sequence[nn.Parameter]) -> None:
        self.parameters = list(parameters)
        device = self.parameters[0].device
        self.learning_rate = torch.zeros((), device=device)
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for weight in hidden:
            by_shape[weight.shape].append(weight)
        self._groups = [(group, torch.zeros_like(torch.stack(group))) for group in by_shape.values()]
        hidden_ids = {id(weight) for weight in hidden}
        self._adam = torch.optim.Adam(
            [parameter for parameter in parameters if id(parameter) not in hidden_ids],
            lr=self.learning_rate,
            betas=(_MOMENTUM, 0.98),
            fused=True,
            capturable=device.type == "cuda",
        )

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self._adam.step()
        for weights, momentum in self._groups:
            gradients = torch.stack([cast(Tensor, weight.grad) for weight in weights])
            momentum.lerp_(gradients, 1 - _MOMENTUM)
            updates = _orthogonalize(gradients.lerp_(momentum, _MOMENTUM).flatten(2))
            # As large as a typical Adam update, whose root mean square is 0.2.
            updates *= self.learning_rate * (0.2 * max(updates.shape[1:]) ** 0.5)
            torch._foreach_sub_(weights, updates.reshape(momentum.shape).unbind())


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Move every singular value of [batch, rows, columns] near one."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ
    result = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).bfloat16()
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = result @ result.mT
        result = result.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), result, beta=linear)
    return result.float()


Losses = dict[str, Tensor]  # scalars, whose sum is minimised

_STEPS_A_ROUND = 5  # between two looks at the clock
_WARMUP_STEPS = 60
_DECAY_SHARE = 0.6  # of the time, at the end
_AVERAGED_SHARE = 0.02  # of the steps so far: the span of the moving average
_REPORTS = 15


class CaptureError(RuntimeError):
    """The step could not be recorded as a CUDA graph, which can leave the process unfit to go on."""


@dataclass(frozen=True)
class Budget:
    seconds: float
    batch_size: int
    learning_rate: float
    eager: bool = False  # no CUDA graph


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def train(losses: Callable[[], Losses], optimizer: MuonWithAdam, budget: Budget) -> dict[str, float]:
    """Step until the time is spent, and leave the parameters at their moving average.

    `losses` draws its own batch, and must neither wait for the device nor copy from the host.
    """
    step = _prepare_step(losses, optimizer, budget)
    average = [parameter.detach().clone() for parameter in optimizer.parameters]
    steps, reports, progress, start = 0, 0, 0.0, monotonic()
    recent: list[Tensor] = []
    while progress < 1:
        share = min((steps + _STEPS_A_ROUND) / _WARMUP_STEPS, (1 - progress) / _DECAY_SHARE, 1)
        optimizer.learning_rate.fill_(budget.learning_rate * share)
        for _ in range(_STEPS_A_ROUND):
            latest = step()
        steps += _STEPS_A_ROUND
        recent.append(torch.stack(list(latest.values())).cpu())  # the only wait for the device
        if not math.isfinite(recent[-1].sum()):
            raise FloatingPointError(f"the loss is not finite at step {steps}. Lower the learning rate.")
        with torch.no_grad():
            weight = min(1, _STEPS_A_ROUND / (_AVERAGED_SHARE * steps))
            torch._foreach_lerp_(average, list(optimizer.parameters), weight)
        progress = (monotonic() - start) / budget.seconds
        if progress * _REPORTS >= reports + 1:
            means = dict(zip(latest, torch.stack(recent).mean(0).tolist(), strict=True))
            say(f"{progress:4.0%} step {steps}: " + ", ".join(f"{k} {v:.5f}" for k, v in means.items()))
            reports, recent = int(progress * _REPORTS), []
    with torch.no_grad():
        torch._foreach_copy_(list(optimizer.parameters), average)
    return {"steps": steps, "seconds": monotonic() - start, **means}


def _prepare_step(
    losses: Callable[[], Losses], optimizer: MuonWithAdam, budget: Budget
) -> Callable[[], Losses]:
    def step() -> Losses:
        optimizer.zero_grad()
        terms = losses()
        torch.stack(list(terms.values())).sum().backward()
        optimizer.step()
        return {name: term.detach() for name, term in terms.items()}

    return _captured(step) if optimizer.learning_rate.is_cuda and not budget.eager else step


def _captured(step: Callable[[], Losses]) -> Callable[[], Losses]:
    # The first steps make the optimizer's state and the libraries' plans, which a capture cannot.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=stream):
            terms = step()
    except RuntimeError as error:
        raise CaptureError(str(error)) from error
    say("The step is captured in a CUDA graph.")

    def replay() -> Losses:
        graph.replay()
        return terms

    return replay
