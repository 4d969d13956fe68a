import pytest

from tests.pipelines.helpers import edit_json, real_size_configs
from vsa_pipelines.model.families import open_model

DMD = {"_class_name": "WanDMDPipeline"}


@pytest.mark.parametrize(
    ("name", "index", "size", "expected"),
    [
        ("renamed", {}, "14B", {"height": 720, "sampler": None, "sparsity": None}),
        ("Wan2.1-I2V-14B-480P-Diffusers", {"_class_name": "WanImageToVideoPipeline"}, "14B", {"height": 480}),
        ("renamed", {"boundary_ratio": 0.875}, "14B", {"guidance": 4, "guidance_2": 3}),
        ("renamed", DMD, "1.3B", {"sampler": "fastwan", "sparsity": 0.8}),
        ("FastWan2.2-TI2V-5B-Diffusers", {}, "5B", {"sampler": "fastwan", "sparsity": 0, "fps": 24}),
        ("FastWan-QAD-FP8-1.3B", DMD, "1.3B", {"sampler": "fastwan", "sparsity": 0}),
        ("Wan2.1-VSA-T2V-14B-720P-Diffusers", {}, "14B", {"sampler": None, "sparsity": 0.9}),
    ],
)
def test_a_release_is_recognised_by_its_shape_its_index_or_its_name(
    wan, tmp_path, name, index, size, expected
):
    folder = real_size_configs(wan, tmp_path / name, size)
    edit_json(folder / "model_index.json", **index)
    defaults = open_model(folder).defaults().stated()
    assert {setting: defaults.get(setting) for setting in expected} == expected
