"""What users rely on: the public names, signatures and flags, the docstrings' examples, and the packages' boundary."""

import argparse
import ast
import doctest
import inspect
import re
from importlib import import_module

import pytest
import torch

from tests import FIXTURES, ROOT
from tests.tiny import tiny_wan_pipeline
from vsa_pipelines import load_pipeline
from vsa_pipelines.cli import build_parser

PACKAGES = ("vsa_backend", "vsa_backend.ops", "vsa_backend.models", "vsa_backend.comfyui", "vsa_pipelines")
PUBLIC = {
    f"{package}.{name}": getattr(import_module(package), name)
    for package in PACKAGES
    for name in import_module(package).__all__
}
FUNCTIONS = {value.__name__: value for value in PUBLIC.values() if inspect.isfunction(value)}
FUNCTIONS["VSAAttnProcessor"] = PUBLIC["vsa_backend.VSAAttnProcessor"]
FUNCTIONS["Selection.from_mask"] = PUBLIC["vsa_backend.ops.Selection"].from_mask


def public_surface():
    for name, value in PUBLIC.items():
        if not callable(value) or name.endswith("Warning"):
            yield name
            continue
        parameters = [
            item.replace(annotation=item.empty) for item in inspect.signature(value).parameters.values()
        ]
        yield f"{name}{inspect.Signature(parameters)}"
    (commands,) = (
        action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)
    )
    for command, parser in commands.choices.items():
        for action in parser._actions:
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield f"vsa {command} {' '.join(action.option_strings) or action.dest}{choices} = {action.default}"


def test_the_public_surface_is_as_recorded():
    """Add a line to the file for a new name or flag. A released line may only gain defaults, keywords and choices."""
    assert (
        list(public_surface()) == (FIXTURES / "public_surface.txt").read_text(encoding="utf-8").splitlines()
    )


def test_load_pipeline_takes_every_released_keyword():
    """The signature does not show those that come through `**options`."""
    released = """adapter sparsity mode dense_fraction dense_layers backend sampler image_to_video device dtype
        flow_shift revision video_to_video precision compile tolerance preset cache quantize decode"""
    keywords = dict.fromkeys(released.split()) | {"offload": "auto", "lora": (), "transformer": ()}
    assert load_pipeline(model="demo", **keywords | {"device": "cpu"}).device.type == "cpu"
    with pytest.raises(ValueError, match="no setting called sparsty"):
        load_pipeline("demo", sparsty=0.5)


@pytest.mark.filterwarnings("ignore:This video has fewer")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_public_function_is_documented_with_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(FUNCTIONS[name])
    assert all(f"\n{section}:\n" in text for section in ("Args", "Raises", "Example"))
    assert f"`{name}" in (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    names = FUNCTIONS | {
        "torch": torch,
        "pipe": tiny_wan_pipeline() if "(pipe" in text or "> pipe." in text else None,
    }
    failed, attempted = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    )
    assert (failed, attempted > 0) == (0, True)


def test_vsa_pipelines_imports_only_what_vsa_backend_exports():
    exporters = (*PACKAGES, "vsa_backend._internal", "vsa_backend.models._internal")
    for file in set((ROOT / "pipelines").rglob("*.py")) - set(
        ROOT.glob("pipelines/vsa_pipelines/bench/*.py")
    ):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("vsa_backend"):
                assert node.module in exporters, file
                names = {alias.name for alias in node.names if f"{node.module}.{alias.name}" not in PACKAGES}
                assert names <= set(import_module(node.module).__all__), file


def test_only_the_commands_know_of_the_command_line():
    files = (ROOT / "pipelines").rglob("*.py")
    knowing = [file for file in files if "argparse" in file.read_text(encoding="utf-8")]
    assert [file.name for file in knowing if file.parent.name != "commands"] == ["cli.py"]


def test_every_link_between_the_docs_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                ], (page, anchor)
