"""A WanPipeline with random weights, and a LoRA for it.

It makes noise, at the real model's cost in time and memory, except for its one-layer text encoder.
"""

import string
from dataclasses import dataclass, field

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline
from torch import Tensor, nn
from transformers import T5TokenizerFast, UMT5Config, UMT5EncoderModel

from vsa_pipelines.bench import blocks
from vsa_pipelines.bench.blocks import Arguments, BlockBenchmark

_PIECES = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
_LORA_GAIN = 0.3  # about half of a layer's own, so that a result without the LoRA is plainly wrong


@dataclass(frozen=True)
class RandomWan:
    block: BlockBenchmark
    layers: int
    vae: Arguments = field(default_factory=dict)  # changes to the config of Wan 2.1's

    def pipeline(self, device: torch.device) -> WanPipeline:
        """The same weights each time, in the dtypes that the model card loads: bf16, with the VAE in fp32."""
        transformer, _ = self.block.build(self.layers, device)
        width = transformer.config.text_dim
        text = UMT5Config(vocab_size=len(_PIECES), d_model=width, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
        with device:
            text_encoder, vae = UMT5EncoderModel(text), AutoencoderKLWan(**self.vae)
        return WanPipeline(
            tokenizer=T5TokenizerFast(vocab=[(piece, -1.0) for piece in _PIECES], extra_ids=0),
            text_encoder=text_encoder.bfloat16().eval(),
            transformer=transformer,
            vae=vae.eval(),
            scheduler=UniPCMultistepScheduler(
                prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
            ),
        )


def random_lora(pipe: WanPipeline, rank: int) -> dict[str, Tensor]:
    """For every linear layer of the blocks, by diffusers' names. It is the same each time."""
    generator = torch.Generator(pipe.device).manual_seed(1)

    def factor(rows: int, columns: int, gain: float) -> Tensor:
        noise = torch.randn(rows, columns, generator=generator, device=pipe.device)
        return (noise * gain / columns**0.5).bfloat16()

    lora = {}
    for name, layer in pipe.transformer.blocks.named_modules(prefix="transformer.blocks"):
        if isinstance(layer, nn.Linear):
            lora[f"{name}.lora_A.weight"] = factor(rank, layer.in_features, 1)
            lora[f"{name}.lora_B.weight"] = factor(layer.out_features, rank, _LORA_GAIN)
    return lora


WAN_1_3B = RandomWan(blocks.WAN[0], layers=30)
WAN_14B = RandomWan(blocks.WAN[1], layers=40)
