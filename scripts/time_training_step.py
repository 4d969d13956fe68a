"""Time `vsa finetune`'s LoRA step on one clip of 480x832x81, with random weights.

`modes` is Wan 1.3B in each mode, beside stock dense attention. The other parts are Wan 14B in FP8 under a LoRA of
rank 64, on a card whose other memory this process holds: `small-card` with 24 GiB and with all, `least` with less
and less, and `stock` in diffusers and peft alone. Without a GPU all run at a tiny size, and the figures mean nothing.
"""

import argparse
import copy
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig

from time_small_card import DEVICE, IS_GPU, MODEL, RANK, SIZES, cost, leaving_free, say
from vsa_backend._internal import fused
from vsa_backend.models._internal import Components
from vsa_pipelines.bench.random_wan import WAN_1_3B, random_lora
from vsa_pipelines.data.dataset import Cache, Dataset, Example, Texts
from vsa_pipelines.finetune.batches import NO_PROMPT, Batches
from vsa_pipelines.finetune.losses import Models, flow
from vsa_pipelines.finetune.offloading import stream_if_needed
from vsa_pipelines.finetune.options import NoiseRange, Options
from vsa_pipelines.finetune.parallel import start_accelerator
from vsa_pipelines.finetune.trainer import TRAINABLE, Trainer, make_trainable, trained_weights, unfreeze_lora
from vsa_pipelines.machine import GIB, release_memory
from vsa_pipelines.model.families.wan import WanTraining
from vsa_pipelines.speedups import quantize
from vsa_pipelines.speedups.speedup import attention_width

HEIGHT, WIDTH, FRAMES = SIZES["480p"]
LATENTS, TEXT_TOKENS = (16, FRAMES // 4 + 1, HEIGHT // 8, WIDTH // 8), 512
FAMILY = WanTraining()
OPTIONS = Options(Path(), mixed_precision="bf16", offload="auto" if IS_GPU else "group")
WHOLE_CARD = 1000  # GiB


def batches_for(transformer: Any, folder: Path) -> Any:
    cache = Cache(folder)
    cache.write("latents", {"value": torch.randn(LATENTS)})
    cache.write("text", {"value": torch.randn(TEXT_TOKENS, transformer.config.text_dim).bfloat16()})
    dataset = Dataset(cache, [Example("latents", LATENTS, (NO_PROMPT,))], Texts(cache, {NO_PROMPT: "text"}))
    return Batches(dataset, FAMILY, TEXT_TOKENS, {"transformer": NoiseRange(3.0)}, DEVICE).steps(
        OPTIONS, first=1
    )


def users_model(in_fp8: bool = True) -> Any:
    """On the host, as the loader leaves it. Each call's model has parameters of its own, on the same memory."""
    built = _built(in_fp8)
    return copy.deepcopy(built, {id(x): torch.nn.Parameter(x.data, False) for x in built.parameters()})


@lru_cache(maxsize=1)
def _built(in_fp8: bool) -> Any:
    pipe = MODEL.pipeline(DEVICE)
    pipe.load_lora_weights(random_lora(pipe, RANK))
    for name, layer in quantize.layers_to_quantize(pipe.transformer).items() if in_fp8 else ():
        weight, scale = fused.rounded(layer.weight.detach())
        pipe.transformer.set_submodule(name, quantize.Fp8Linear(weight, scale, layer.bias, torch.bfloat16))
    return pipe.transformer.to("cpu")


def our_step(transformer: Any, mode: str | None) -> Callable[[Any], torch.Tensor]:
    """No mode stands for dense attention."""
    options, transformers = replace(OPTIONS, mode=mode), Components(transformer=transformer)
    make_trainable(transformer, FAMILY, options, TRAINABLE["lora"] if mode else unfreeze_lora)
    elements = LATENTS[1] * LATENTS[2] * LATENTS[3] // 4 * attention_width(transformer)
    stream_if_needed(transformers, options.offload, DEVICE, elements)
    trainer = Trainer(start_accelerator(options), FAMILY, transformers, options)
    say(
        f"{sum(map(torch.numel, trainer.weights.values())):,} trained weights; streamed: {trainer.is_streamed}"
    )
    return lambda batches: trainer.step(batches, options.peak_learning_rate).loss


def stock_step(transformer: Any, offloads: bool) -> Callable[[Any], torch.Tensor]:
    config = LoraConfig(r=OPTIONS.lora_rank, target_modules=list(FAMILY.lora_layers))
    transformer.add_adapter(config, "new")
    transformer.set_adapter(list(transformer.peft_config))
    for name, weight in transformer.named_parameters():
        weight.requires_grad_(".new." in name)
    transformer.enable_gradient_checkpointing()
    if offloads:
        transformer.enable_group_offload(DEVICE, offload_type="block_level", num_blocks_per_group=1)
    else:
        transformer.to(DEVICE)
    optimizer = torch.optim.AdamW(trained_weights(transformer).values())

    def step(batches: Any) -> torch.Tensor:
        loss = flow(Models(FAMILY, transformer, transformer, None, torch.bfloat16), batches[0]["transformer"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(name: str, load: Callable[[], Any], prepare: Callable[[Any], Any], free_gib: float) -> bool:
    """Whether it ran. The second step is timed, and has the optimiser's state."""
    transformer = load()
    with leaving_free(free_gib), tempfile.TemporaryDirectory() as folder:
        try:
            held = torch.cuda.memory_allocated()
            step, batches = prepare(transformer), batches_for(transformer, Path(folder))
            costs = [cost(partial(step, next(batches))) for _ in range(2)]
        except RuntimeError as error:  # such as running out of memory
            say(f"{name}: {str(error).partition('. ')[0]}")
            return False
        if not all(each.result.isfinite() for each in costs):
            raise SystemExit(f"{name}: the loss is not finite")
        peak = (torch.cuda.max_memory_allocated() - held) / GIB if IS_GPU else 0
        say(f"{name}: {costs[1].seconds:.3f} s, {peak:.1f} GiB allocated")
    return True


def modes() -> None:
    model = WAN_1_3B if IS_GPU else MODEL

    def load() -> Any:
        return model.block.build(model.layers, DEVICE)[0].to("cpu")

    for mode in None, "grouped", "vsa":
        measure(f"1.3B, {mode or 'dense'}", load, partial(our_step, mode=mode), WHOLE_CARD)


def small_card() -> None:
    for mode in "grouped", "vsa":
        for free in WHOLE_CARD, 24:
            measure(f"14B, {mode}, at most {free} GiB", users_model, partial(our_step, mode=mode), free)


def least() -> None:
    for free in 16, 14, 12:
        if not measure(f"14B, grouped, {free} GiB", users_model, partial(our_step, mode="grouped"), free):
            break


def stock() -> None:
    for free in WHOLE_CARD, 24:
        step = partial(stock_step, offloads=free < WHOLE_CARD)
        measure(f"14B in bf16, stock, at most {free} GiB", partial(users_model, in_fp8=False), step, free)


def main(argv: list[str] | None = None) -> None:
    parts = {part.__name__.replace("_", "-"): part for part in (modes, small_card, least, stock)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    chosen = parser.parse_args(argv).parts
    packages = (f"{name} {version(name)}" for name in ("torch", "diffusers", "peft", "accelerate"))
    say(torch.cuda.get_device_name() if IS_GPU else "CPU", *packages, sep=", ")
    for name in chosen:
        parts[name]()
        release_memory()


if __name__ == "__main__":
    main()
