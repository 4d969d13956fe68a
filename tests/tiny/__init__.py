"""Tiny diffusers models with seeded random weights, built offline. Keywords go to the transformer."""

from tests.tiny.cogvideox import (
    tiny_cogvideox_i2v_pipeline,
    tiny_cogvideox_pipeline,
    tiny_cogvideox_transformer,
)
from tests.tiny.cosmos import tiny_cosmos_transformer
from tests.tiny.h3 import tiny_h3_pipeline, tiny_h3_transformer
from tests.tiny.hunyuan import (
    tiny_hunyuan15_i2v_pipeline,
    tiny_hunyuan15_pipeline,
    tiny_hunyuan15_transformer,
    tiny_hunyuan_i2v_pipeline,
    tiny_hunyuan_pipeline,
    tiny_hunyuan_transformer,
)
from tests.tiny.ltx import tiny_ltx_pipeline, tiny_ltx_transformer
from tests.tiny.ltx2 import tiny_ltx2_pipeline, tiny_ltx2_transformer
from tests.tiny.wan import (
    tiny_wan22_i2v_pipeline,
    tiny_wan_i2v_pipeline,
    tiny_wan_i2v_transformer,
    tiny_wan_pipeline,
    tiny_wan_transformer,
    tiny_wan_vace_pipeline,
    tiny_wan_vace_transformer,
)

__all__ = [
    "tiny_cogvideox_i2v_pipeline",
    "tiny_cogvideox_pipeline",
    "tiny_cogvideox_transformer",
    "tiny_cosmos_transformer",
    "tiny_h3_pipeline",
    "tiny_h3_transformer",
    "tiny_hunyuan15_i2v_pipeline",
    "tiny_hunyuan15_pipeline",
    "tiny_hunyuan15_transformer",
    "tiny_hunyuan_i2v_pipeline",
    "tiny_hunyuan_pipeline",
    "tiny_hunyuan_transformer",
    "tiny_ltx2_pipeline",
    "tiny_ltx2_transformer",
    "tiny_ltx_pipeline",
    "tiny_ltx_transformer",
    "tiny_wan22_i2v_pipeline",
    "tiny_wan_i2v_pipeline",
    "tiny_wan_i2v_transformer",
    "tiny_wan_pipeline",
    "tiny_wan_transformer",
    "tiny_wan_vace_pipeline",
    "tiny_wan_vace_transformer",
]
