"""The private names of other libraries: each is used in models/compat.py alone, and is still where we expect it."""

import inspect
import re
import subprocess
import sys
from importlib import import_module

import pytest

from tests import ROOT

COMPAT = ROOT / "vsa_backend" / "models" / "compat.py"
# Each name, and the module whose source uses it.
PRIVATE_NAMES = {
    "_attention_backend": "diffusers.models.modeling_utils",
    "_parallel_config": "diffusers.models.modeling_utils",
    "_resolve_parallel_config": "diffusers.models.modeling_utils",
    "_keep_in_fp32_modules": "diffusers.models.modeling_utils",
    "_name_or_path": "diffusers.models.modeling_utils",
    "_ulysses_mesh": "diffusers.models._modeling_parallel",
    "_ulysses_local_rank": "diffusers.models._modeling_parallel",
    "_diffusers_hook": "diffusers.hooks.hooks",
    "cp_input--": "diffusers.hooks.context_parallel",
    "_is_group_offload_enabled": "diffusers.hooks.group_offloading",
    "_internal_dict": "diffusers.configuration_utils",
    "_modeling_parallel": "diffusers.models.modeling_utils",
    "_gradient_checkpointing_func": "diffusers.models.modeling_utils",
    "_blocks": "diffusers.modular_pipelines.modular_pipeline",
    "_hf_hook": "accelerate.hooks",
    "_disable_adapters": "peft.tuners.tuners_utils",
}


def uses(source, name):
    return re.search(rf"(?<![\w]){name}(?![a-z_])", source) is not None


@pytest.mark.parametrize(("name", "module"), PRIVATE_NAMES.items())
def test_a_private_name_has_not_moved_and_is_used_in_one_module(name, module):
    assert uses(inspect.getsource(import_module(module)), name), f"{module} has no {name}: update {COMPAT}"
    files = [
        file for folder in ("vsa_backend", "pipelines", "scripts") for file in (ROOT / folder).rglob("*.py")
    ]
    assert [file for file in files if uses(file.read_text(encoding="utf-8"), name)] == [COMPAT]


def test_every_private_name_in_compat_is_checked():
    assert set(re.findall(r"(?<!\w)_[a-z]\w+", COMPAT.read_text(encoding="utf-8"))) <= PRIVATE_NAMES.keys()


def test_a_family_is_imported_only_when_its_model_is_met():
    program = """
import sys
from diffusers import WanTransformer3DModel
from vsa_backend import apply_vsa
apply_vsa(WanTransformer3DModel(num_layers=1, num_attention_heads=1, ffn_dim=8, text_dim=8))
print(*sorted(name.rpartition(".")[2] for name in sys.modules if name.startswith("vsa_backend.models.families.")))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split() == [
        "family",
        "wan",
    ]
