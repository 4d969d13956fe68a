"""Ulysses sequence parallelism: a rank trades its share of the tokens for a share of the heads."""

import math
from typing import Any

import torch
from torch import Tensor

from vsa_backend.models.compat import ulysses_group
from vsa_backend.tiles import Shape

if torch.distributed.is_available():  # some builds for Windows and for AMD's GPUs leave it out
    from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor


class Ulysses:
    """The exchange for one video, under the `ContextParallelConfig` that diffusers has set up."""

    def __init__(self, config: Any, tokens: int) -> None:
        (self.group, self.rank), self.ranks = ulysses_group(config), config.ulysses_degree
        # As `tensor_split` cuts, which is how diffusers hands out tokens that the degree does not divide.
        self.shares = [tokens // self.ranks + int(rank < tokens % self.ranks) for rank in range(self.ranks)]
        self.share = self.shares[self.rank]

    def gather_tokens(self, x: Tensor) -> Tensor:
        """[batch, share, heads, dim] -> [batch, tokens, heads / ranks, dim]"""
        outgoing = x.unflatten(2, (self.ranks, -1)).permute(2, 1, 0, 3, 4).flatten(0, 1)
        return self._exchange(outgoing, [self.share] * self.ranks, self.shares).transpose(0, 1)

    def gather_heads(self, x: Tensor) -> Tensor:
        """[batch, tokens, heads / ranks, dim] -> [batch, share, heads, dim]"""
        incoming = self._exchange(x.transpose(0, 1), self.shares, [self.share] * self.ranks)
        return incoming.unflatten(0, (self.ranks, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3)

    def share_heads(self, x: Tensor) -> Tensor:
        """[..., heads / ranks] -> [..., heads], on every rank"""
        outgoing, ones = x.expand(self.ranks, *x.shape), [1] * self.ranks
        return self._exchange(outgoing, ones, ones).movedim(0, -2).flatten(-2)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return wait_tensor(all_to_all_single_autograd(rows.contiguous(), received, sent, self.group))


def check_parallelism(config: Any, heads: int, grid: Shape | None = None) -> None:
    if config.ring_degree > 1:
        raise ValueError(
            f"VSA does not support ring attention (ring_degree={config.ring_degree}), since selection needs "
            "every key tile on one rank: use ContextParallelConfig(ulysses_degree=...)"
        )
    degree = config.ulysses_degree
    if heads % degree:
        raise ValueError(
            f"ulysses_degree={degree} does not divide the model's {heads} heads. "
            f"Valid degrees: {_divisors(heads)}"
        )
    if grid is not None and math.prod(grid) % degree and not config.ulysses_anything:
        tokens = math.prod(grid)
        raise ValueError(
            f"ulysses_degree={degree} does not divide this video's {tokens} tokens: pass "
            "ulysses_anything=True to ContextParallelConfig, or change the size. "
            f"Valid degrees as it is: {_divisors(math.gcd(heads, tokens))}"
        )


def _divisors(number: int) -> str:
    return ", ".join(str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)
