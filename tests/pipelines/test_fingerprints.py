"""Telling whether a file has changed, whether it is an input, and keeping what was written."""

import errno
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from vsa_pipelines import files
from vsa_pipelines.console import UserError
from vsa_pipelines.files import atomic_path, check_not_inputs, fingerprint, write_json


def save_gguf(tensors, path):
    writer = gguf.GGUFWriter(path, "wan")
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(("suffix", "save"), [(".safetensors", save_file), (".GGUF", save_gguf)])
def test_large_weights_are_sampled_and_a_change_to_any_tensor_shows(tmp_path, monkeypatch, suffix, save):
    monkeypatch.setattr(files, "_READ_WHOLE", 1000)
    monkeypatch.delattr(files, "checksum")
    tensors = {"a": np.ones(50_000, "f"), "b": np.ones(8, "f"), "c": np.ones(50_000, "f")}
    variants = [tensors, *(tensors | {name: 2 * tensors[name]} for name in tensors)]
    variants.append({name.upper(): tensor for name, tensor in tensors.items()})
    paths = [tmp_path / f"{number}{suffix}" for number in range(len(variants))]
    for variant, path in zip(variants, paths, strict=True):
        save(variant, path)
    assert len({fingerprint(path) for path in paths}) == len(variants)
    assert fingerprint(shutil.copy(paths[0], tmp_path / f"copy{suffix}")) == fingerprint(paths[0])
    paths[0].write_bytes(b"<html>" * 1000)
    with pytest.raises(UserError, match="damaged header"):
        fingerprint(paths[0])


def test_a_small_file_goes_by_its_sha256_and_a_folder_by_its_visible_files(tmp_path):
    (tmp_path / "a").write_text("abc")
    assert fingerprint(tmp_path / "a") == "ba7816bf8f01cfea414140de5dae2223"  # FIPS 180-2's example
    before = fingerprint(tmp_path)
    (tmp_path / ".DS_Store").touch()
    assert fingerprint(tmp_path) == before
    (tmp_path / "a").write_text("abd")
    assert fingerprint(tmp_path) != before


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_no_output_under_another_name(tmp_path, link):
    photo, other = tmp_path / "cat.png", tmp_path / "other.png"
    photo.touch()
    other.touch()
    link(photo, tmp_path / "plot.png")
    check_not_inputs([other, tmp_path / "new.png"], [photo, tmp_path / "gone.png"])
    with pytest.raises(UserError, match=r"plot\.png would replace the input .*cat\.png"):
        check_not_inputs([other, tmp_path / "plot.png"], [photo])


def test_a_file_that_cannot_take_its_name_is_kept_under_a_free_one(tmp_path, monkeypatch):
    def in_use(*_):
        raise PermissionError(errno.EACCES, "Access is denied")

    (tmp_path / "a.json").write_text("0")
    monkeypatch.setattr(Path, "replace", in_use)
    for number in 1, 2:
        with pytest.raises(UserError, match=rf"Access is denied.*kept as .*a\.new-{number}\.json"):
            write_json(tmp_path / "a.json", number)
    kept = {file.name: int(file.read_text()) for file in tmp_path.iterdir()}
    assert kept == {"a.json": 0, "a.new-1.json": 1, "a.new-2.json": 2}


def test_a_full_disk_names_the_file(tmp_path):
    with pytest.raises(OSError, match=r"a\.json"), atomic_path(tmp_path / "a.json"):
        raise OSError(errno.ENOSPC, "No space left on device")
