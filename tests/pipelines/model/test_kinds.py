import pytest

from vsa_pipelines.model.kinds import known_defaults

WAN = {"_class_name": "WanPipeline"}
I2V = {"_class_name": "WanImageToVideoPipeline"}
DMD = {"_class_name": "WanDMDPipeline"}
TWO_EXPERTS = {"boundary_ratio": 0.875}


@pytest.mark.parametrize(
    ("name", "index", "heads", "expected"),
    [
        (
            "Wan2.1-T2V-1.3B-Diffusers",
            WAN,
            12,
            {"height": 480, "steps": 50, "sparsity": None, "sampler": None},
        ),
        ("renamed", WAN, 40, {"height": 720, "width": 1280, "num_frames": 81}),
        ("Wan2.1-I2V-14B-480P-Diffusers", I2V, 40, {"height": 480, "steps": 40}),
        ("renamed", WAN, 24, {"height": 704, "num_frames": 121, "fps": 24}),
        ("renamed", WAN | TWO_EXPERTS, 40, {"steps": 40, "guidance": 4, "guidance_2": 3}),
        ("renamed", I2V | TWO_EXPERTS, 40, {"guidance": 3.5, "guidance_2": None}),
        ("renamed", DMD, 12, {"sampler": "fastwan", "sparsity": 0.8, "height": 448, "num_frames": 61}),
        ("FastWan2.1-T2V-14B-Diffusers", DMD, 40, {"sampler": "fastwan", "sparsity": 0.9, "height": 720}),
        ("FastWan2.2-TI2V-5B-Diffusers", WAN, 24, {"sampler": "fastwan", "sparsity": 0, "fps": 24}),
        ("FastWan-QAD-FP8-1.3B", DMD, 12, {"sampler": "fastwan", "sparsity": 0}),
        ("FastWan2.2-TI2V-5B-FullAttn-Diffusers", DMD, 24, {"sampler": "fastwan", "sparsity": 0}),
        ("Wan2.1-VSA-T2V-14B-720P-Diffusers", WAN, 40, {"sampler": None, "sparsity": 0.9}),
    ],
)
def test_released_wan_models_are_recognised(name, index, heads, expected):
    defaults = known_defaults(name, index, {"num_attention_heads": heads})
    assert {setting: getattr(defaults, setting) for setting in expected} == expected
