"""The private names of other libraries: each is used in models/compat.py alone, and is still where we expect it."""

import ast
import inspect
import re
from importlib import import_module

import pytest

from tests import ROOT
from tests.tiny import tiny_wan_transformer
from vsa_backend import apply_vsa

COMPAT = ROOT / "vsa_backend" / "models" / "compat.py"
SOURCES = {
    file: file.read_text(encoding="utf-8")
    for folder in ("vsa_backend", "pipelines", "scripts")
    for file in (ROOT / folder).rglob("*.py")
}
# Each name, and the module whose source uses it.
PRIVATE_NAMES = {
    "_attention_backend": "diffusers.models.modeling_utils",
    "_AttentionBackendRegistry": "diffusers.models.attention_dispatch",
    "_parallel_config": "diffusers.models.modeling_utils",
    "_resolve_parallel_config": "diffusers.models.modeling_utils",
    "_keep_in_fp32_modules": "diffusers.models.modeling_utils",
    "_name_or_path": "diffusers.models.modeling_utils",
    "_ulysses_mesh": "diffusers.models._modeling_parallel",
    "_ulysses_local_rank": "diffusers.models._modeling_parallel",
    "_diffusers_hook": "diffusers.hooks.hooks",
    "cp_input--": "diffusers.hooks.context_parallel",
    "_apply_group_offloading": "diffusers.hooks.group_offloading",
    "layer_execution_tracker": "diffusers.hooks.group_offloading",
    "lazy_prefetch_group_offloading": "diffusers.hooks.group_offloading",
    "_internal_dict": "diffusers.configuration_utils",
    "_modeling_parallel": "diffusers.models.modeling_utils",
    "_decode": "diffusers.models.autoencoders.autoencoder_kl_wan",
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
    assert [file for file, text in SOURCES.items() if name in text and uses(text, name)] == [COMPAT]


def test_every_private_name_in_compat_is_checked():
    own = set(re.findall(r"def (_\w+)", SOURCES[COMPAT]))
    assert set(re.findall(r"(?<!\w)_[a-z]\w+", SOURCES[COMPAT])) - own <= PRIVATE_NAMES.keys()


def test_a_family_is_imported_only_when_its_model_is_met(monkeypatch):
    """No import statement names a family's file, and `apply_vsa` loads only the one that it needs."""
    package = "vsa_backend.models.families"
    files = {file.stem for file in (COMPAT.parent / "families").glob("*.py")} - {"__init__", "family"}
    for file in (ROOT / "vsa_backend").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}." for alias in node.names]
                assert not any(f"families.{stem}." in name for stem in files for name in names), file

    imported = []
    monkeypatch.setattr(f"{package}.import_module", lambda name: imported.append(name) or import_module(name))
    apply_vsa(tiny_wan_transformer())
    assert set(imported) == {f"{package}.wan"}
