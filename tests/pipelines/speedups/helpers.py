from contextlib import contextmanager
from types import SimpleNamespace

import torch

from vsa_backend.models._internal import transformers_of
from vsa_pipelines.speedups.offload import Offload
from vsa_pipelines.speedups.speedup import blocks_of

SIZE = {"height": 32, "width": 32, "num_frames": 1}
SHORT = {"max_sequence_length": 8}


def latents(pipe, steps=8, prompt="a cat", **arguments):
    generator = torch.Generator().manual_seed(0)
    arguments = SIZE | {"output_type": "latent"} | arguments
    result = pipe(prompt=prompt, num_inference_steps=steps, generator=generator, **arguments)
    return result.videos if hasattr(result, "videos") else result.frames


@contextmanager
def counting_work(pipe):
    """An entry for each pass that reaches a last block."""
    calls = []
    last_blocks = [blocks_of(transformer)[-1] for transformer in transformers_of(pipe).values()]
    linears = [next(x for x in block.modules() if isinstance(x, torch.nn.Linear)) for block in last_blocks]
    hooks = [linear.register_forward_hook(lambda *_: calls.append(1)) for linear in linears]
    yield calls
    for hook in hooks:
        hook.remove()


def offload_on_the_cpu(pipe, offload):
    """`apply_preset` would leave it out there."""
    Offload(offload).apply(pipe, SimpleNamespace(offloading="none", chosen={}, device=torch.device("cpu")))
