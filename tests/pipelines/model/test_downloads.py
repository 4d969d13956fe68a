"""The Hub, as a mock that fails in the ways its client does."""

from functools import partial

import huggingface_hub
import pytest
from diffusers import WanPipeline

from vsa_pipelines.console import UserError
from vsa_pipelines.model.families import open_model
from vsa_pipelines.model.weights.finding import find_file

# httpx and httpx2 each have these, and none is an OSError.
ConnectError, ProxyError, ReadTimeout = (
    type(name, (Exception,), {}) for name in ("ConnectError", "ProxyError", "ReadTimeout")
)


def failing(error, cached=None):
    def download(*args, local_files_only=False, **kwargs):
        if local_files_only and cached:
            return cached(*args, local_files_only=True, **kwargs)
        raise error

    return download


@pytest.mark.parametrize("error", [ConnectError("no route"), ProxyError("403")])
def test_what_was_downloaded_loads_with_no_network(wan, tmp_path, monkeypatch, error):
    repository, commit = tmp_path / "models--someone--style", "a" * 40
    file = repository / "snapshots" / commit / "v2" / "style.safetensors"
    file.parent.mkdir(parents=True)
    file.touch()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", failing(error))
    for name in "hf_hub_download", "snapshot_download":
        cached = partial(getattr(huggingface_hub, name), cache_dir=tmp_path)
        monkeypatch.setattr(huggingface_hub, name, failing(error, cached))
    for name in "someone/style", "someone/style/v2/style.safetensors":
        assert find_file(name, open_model(wan), (".safetensors",)).path == file

    monkeypatch.setattr(huggingface_hub, "snapshot_download", failing(error, lambda *_, **__: wan))
    monkeypatch.setattr(WanPipeline, "download", failing(error, lambda *_, **__: wan))
    assert open_model("someone/wan").weights_folder() == wan


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ReadTimeout(), "ReadTimeout"),
        (RuntimeError("CAS service error\nat line 3"), "RuntimeError: CAS service error"),  # Xet's
    ],
)
def test_a_download_that_breaks_off_is_one_line_with_the_cause(wan, monkeypatch, error, cause):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: wan)
    source = open_model("someone/wan")
    for name in "list_repo_files", "hf_hub_download", "snapshot_download":
        monkeypatch.setattr(huggingface_hub, name, failing(error))
    monkeypatch.setattr(WanPipeline, "download", failing(error, lambda *_, **__: "half of the model"))
    for download in (
        source.weights_folder,
        partial(source.folder_with, ["tokenizer"]),
        partial(find_file, "someone/style", source, (".safetensors",)),
        partial(find_file, "someone/wan/q8.gguf", source, (".gguf",)),
    ):
        with pytest.raises(UserError, match=rf"^[^\n]*{cause}$"):
            download()
