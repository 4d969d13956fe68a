"""Encoding many prompts in a row, so that an offloaded text encoder crosses the bus once for all of them.

Every pipeline has its own arguments for `encode_prompt`. So each video's call is begun and stopped, and what that
method returned is handed back when the call is made in earnest.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

# For each call of `encode_prompt`, its results and their devices.
Encoded = list[list[tuple[Any, torch.device | None]]]

_MOST_PROMPTS = 32
_MOST_BYTES = 2 * 2**30


class _TextIsEncoded(BaseException):
    """Not an Exception, which a pipeline might catch."""


def encode_ahead(pipe: Any, runs: Iterator[Callable[[], object]]) -> list[Encoded]:
    """For as many of `runs`, which each call `pipe`, as fit in a batch: at least one. The results wait on the CPU."""
    batch: list[Encoded] = []
    encode_prompt, held = pipe.encode_prompt, 0

    def recording(*args: Any, **kwargs: Any) -> Any:
        nonlocal held
        results = encode_prompt(*args, **kwargs)
        batch[-1].append([(x.cpu(), x.device) if torch.is_tensor(x) else (x, None) for x in results])
        held += sum(x.nbytes for x in results if torch.is_tensor(x))
        return results

    def stop(*_: object, **__: object) -> None:
        raise _TextIsEncoded

    with ExitStack() as stack:
        stack.enter_context(_in_place_of(pipe, "encode_prompt", recording))
        stack.enter_context(_in_place_of(pipe, "prepare_latents", stop))
        for name, part in pipe.components.items():
            if isinstance(part, torch.nn.Module) and not name.startswith("text_encoder"):
                stack.enter_context(part.register_forward_pre_hook(stop, prepend=True))
        for run in runs:
            batch.append([])
            with suppress(_TextIsEncoded, Exception):  # the call in earnest will report a failure
                run()
            if len(batch) == _MOST_PROMPTS or held >= _MOST_BYTES:
                break
    pipe.maybe_free_model_hooks()
    return batch


@contextmanager
def using(pipe: Any, encoded: Encoded) -> Iterator[None]:
    """Around one call of `pipe`. What was not encoded ahead is encoded now."""
    encode_prompt, calls = pipe.encode_prompt, iter(encoded)

    def replaying(*args: Any, **kwargs: Any) -> Any:
        if (results := next(calls, None)) is None:
            return encode_prompt(*args, **kwargs)
        return tuple(x if device is None else x.to(device) for x, device in results)

    with _in_place_of(pipe, "encode_prompt", replaying):
        yield


@contextmanager
def _in_place_of(pipe: Any, method: str, function: Callable[..., Any]) -> Iterator[None]:
    setattr(pipe, method, function)
    try:
        yield
    finally:
        delattr(pipe, method)
