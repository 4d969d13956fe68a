"""No run and no file of the user's is lost."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import diffusers
import pytest
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from tests import FIXTURES
from tests.pipelines.data.make import write_clip
from tests.pipelines.finetune import released
from tests.pipelines.finetune.runs import (
    assert_same_run,
    blocks,
    checkpoints,
    metrics,
    write_model,
    zero_half,
)
from tests.pipelines.helpers import edit_json
from tests.tiny import tiny_wan_i2v_transformer, tiny_wan_transformer
from vsa_backend import load_vsa
from vsa_backend.models.weights import adapters
from vsa_pipelines import demo
from vsa_pipelines.cli import main
from vsa_pipelines.data.dataset import Cache
from vsa_pipelines.files import atomic_path
from vsa_pipelines.finetune import losses, sampling
from vsa_pipelines.finetune.record import recorded_arguments


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("train", ["lora", "full"])
def test_a_full_disk_at_the_last_save_leaves_the_old_result_whole(runs, monkeypatch, train):
    output = runs.train(f"--train {train} --checkpoint-every 0")
    before = {path: content for path, content in contents(output).items() if "metrics" not in path.name}
    del before[output / "vsa_run.json"]
    full = Mock(side_effect=SafetensorError("No space left on device"))
    monkeypatch.setattr(adapters, "save_file", full)
    monkeypatch.setattr(diffusers.ModelMixin, "save_pretrained", full)
    message = runs.refusal(f"--train {train} --checkpoint-every 0 --overwrite --sparsity 0.7 --text-length 5")
    assert "No space left" in message and "earlier result is intact" in message
    assert before.items() <= contents(output).items() and not list(output.glob(".partial*"))


def test_the_users_own_files_in_the_output_are_not_touched(runs):
    output = runs.folder / "out"
    for name in "metrics.jsonl", "samples/step-1-keep.mp4", "README.md", "checkpoints/step-3/notes":
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_text('{"step": 1, "mine": true}\n')
    before = contents(output)
    assert "metrics.jsonl was not written by" in runs.refusal("--overwrite")
    assert contents(output) == before
    (output / "metrics.jsonl").unlink()
    del before[output / "metrics.jsonl"]
    runs.train("--overwrite")
    assert before.items() <= contents(output).items()


def test_resume_does_not_replace_a_result_that_has_no_checkpoint(runs):
    finished = runs.train("--steps 1", "finished")
    shutil.rmtree(finished / "checkpoints")
    for output in finished, shutil.copytree(demo.ADAPTER, runs.folder / "copied"):
        before = contents(output)
        assert "add --overwrite" in runs.refusal("--resume", output.name)
        assert contents(output) == before


@pytest.mark.parametrize(
    "name",
    [
        "vsa_metrics.png",
        "vsa_run.json",
        "samples/step-000000-1.mp4",
        "checkpoints/step-000100/a.bin",
        "vae/a.bin",
    ],
)
def test_a_file_from_elsewhere_under_one_of_our_names_is_not_replaced(runs, name):
    file = runs.folder / "out" / name
    file.parent.mkdir(parents=True)
    file.write_text("{}")
    assert "Move it" in runs.refusal("--overwrite --train full --steps 1")
    assert contents(runs.folder / "out") == {file: b"{}"}


def test_no_output_replaces_an_input(runs):
    output = runs.train("--steps 1 --sample-every 1")
    (output / "samples/step-000001-1.txt").write_text("ant")
    before = contents(output)
    assert "would replace the input" in runs.refusal(f"--overwrite --data {output}/samples")
    assert "is the --adapter itself" in runs.refusal(f"--overwrite --adapter {output}")
    assert contents(output) == before


def test_what_another_command_is_writing_to_the_output_is_left(runs):
    with atomic_path(runs.folder / "out/video.mp4", locked=True) as partial:
        partial.write_text("frames")
        runs.train("--steps 1")
        assert partial.exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["metrics.jsonl", "cache"])
def test_a_full_disk_names_the_file(runs, monkeypatch, name):
    runs.cache, open_path = runs.folder / "cache", Path.open

    def opening(path, mode="r", *args, **kwargs):
        is_full = "r" not in mode and name in (path.name, path.parent.name)
        return open_path(Path("/dev/full") if is_full else path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", opening)
    message = runs.refusal("--steps 1")
    assert "No space left" in message and f"{os.sep}{name}" in message


def test_the_card_follows_the_result_until_it_is_edited(runs):
    card = runs.train() / "README.md"
    assert "| sparsity | 0.5 |" in card.read_text() and str(runs.model.parent) not in card.read_text()
    runs.train("--resume --steps 5")
    assert "for 5 steps" in card.read_text()
    card.write_text(card.read_text().replace("licence", "license"))
    runs.train("--resume --steps 6")
    assert "for 5 steps" in card.read_text()


def test_resume_refuses_other_clips_and_a_model_changed_past_its_start(runs):
    runs.model = write_model(runs.folder / "model", ffn_dim=4096)
    runs.data = shutil.copytree(runs.data, runs.folder / "data")
    runs.train("--steps 1")
    write_clip(runs.data / "ant.mp4", blocks(9))
    assert "--data has changed" in runs.refusal("--resume")
    (file,) = runs.model.glob("transformer/*.safetensors")
    assert file.stat().st_size > 2**21
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    assert "--model has changed" in runs.refusal("--resume")


def test_a_released_checkpoint_refuses_other_clips_and_weights(runs):
    state = runs.train("--steps 1") / "checkpoints/step-000001/state.json"
    recipe = json.loads(state.read_text())["recipe"] | released.recipe(
        runs.model, sorted(runs.data.glob("*.mp4"))
    )
    for name, option in {"clips": "--data", "weights": "--model"}.items():
        edit_json(state, recipe=recipe | {name: "of other files"})
        assert f"{option} has changed" in runs.refusal("--resume")


def test_resume_alone_has_the_runs_options_from_any_folder(runs, monkeypatch, tmp_path):
    options = "--lr-scheduler cosine --batch-size 2 --no-buckets --seed 3 --flow-shift 2 --validation-clips 1"
    unbroken = runs.train(options, "unbroken")
    monkeypatch.chdir(runs.data.parent)
    output = runs.train(f"{options} --model model --data data --checkpoint-every 2")
    shutil.rmtree(output / "checkpoints" / "step-000004")
    monkeypatch.chdir(tmp_path)
    assert main(["finetune", "--resume", "-o", "out"]) == 0
    assert_same_run(unbroken, output)
    with pytest.raises(SystemExit):
        main(["finetune", "--resume", "-o", "nowhere"])


def test_a_version_1_record_opens():
    assert recorded_arguments(FIXTURES / "run_v1")["learning_rate"] == 0.01


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_while_the_cache_is_read_saves_a_checkpoint_first(runs, monkeypatch, number, status):
    unbroken, read, reads = runs.train(name="unbroken"), Cache.read, iter(range(99))
    handler = signal.getsignal(number)
    with monkeypatch.context() as patch:
        patch.setattr(
            Cache, "read", lambda *args: (next(reads) == 2 and os.kill(os.getpid(), number)) or read(*args)
        )
        assert runs.call("", "out") == status
    assert "Stopped after step 2" in runs.said and signal.getsignal(number) == handler
    assert checkpoints(runs.folder / "out") == ["step-000002"]
    assert_same_run(unbroken, runs.train("--resume"))


@pytest.mark.skipif(os.name != "posix", reason="needs SIGHUP")
@pytest.mark.parametrize(
    ("name", "ignored", "status", "step"),
    [("SIGINT", False, 130, 1), ("SIGHUP", False, 129, 1), ("SIGHUP", True, 0, 2)],
)
def test_a_signal_that_also_ends_the_pipe_saves_a_checkpoint(runs, monkeypatch, name, ignored, status, step):
    number = getattr(signal, name)
    reader, stream = (os.fdopen(end, mode) for end, mode in zip(os.pipe(), "rw", strict=True))

    def signalling(*args):
        reader.close()
        os.kill(os.getpid(), number)
        return losses.flow(*args)

    before = signal.signal(number, signal.SIG_IGN if ignored else lambda *_: sys.exit("killed"))
    try:
        with stream, monkeypatch.context() as patch:
            patch.setitem(losses.LOSSES, "flow", signalling)
            patch.setattr(sys, "stderr", stream)
            assert runs.call("--steps 2", "out") == status
    finally:
        signal.signal(number, before)
    assert checkpoints(runs.folder / "out") == [f"step-00000{step}"]


def test_a_signal_does_not_wait_for_a_sample(runs, monkeypatch):
    call, calls = sampling.Sampler.__call__, iter(range(9))

    def signalling(*args, **kwargs):
        if next(calls) == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return call(*args, **kwargs)

    monkeypatch.setattr(sampling.Sampler, "__call__", signalling)
    assert runs.call("--sample-every 2", "out") == 143
    assert checkpoints(runs.folder / "out") == ["step-000002"]
    assert [path.name for path in runs.folder.glob("out/samples/*")] == ["step-000000-1.mp4"]


def test_files_with_half_their_bytes_zeroed_are_refused(runs):
    output = runs.train()
    zero_half(output / "checkpoints/step-000004/shard-00000.safetensors")
    assert "step-000004 is damaged" in runs.refusal("--resume")
    zero_half(*output.glob("*.safetensors"))
    with pytest.raises(ValueError, match="is damaged: its checksum"):
        load_vsa(tiny_wan_transformer(), output)


def test_a_run_of_the_first_release_resumes_with_its_learning_rate(runs, capsys):
    runs.cache = runs.folder / "cache"
    unbroken = runs.train("--ramp-fraction 0", "unbroken")
    output = runs.train("--ramp-fraction 0 --steps 2")
    checkpoint = output / "checkpoints" / "step-000002"
    for file in [output / "vsa_run.json", *checkpoint.glob("vsa_*")]:
        file.unlink()
    first = json.loads((FIXTURES / "checkpoint_v1/step-000002/state.json").read_text())
    state = json.loads((checkpoint / "state.json").read_text())
    state["recipe"] |= released.recipe(runs.model, [])
    state["recipe"] = {name: state["recipe"][name] for name in first["recipe"]}
    (checkpoint / "state.json").write_text(json.dumps({name: state[name] for name in first}))
    for entry in runs.cache.iterdir():
        tensors = {name: tensor.clone() for name, tensor in load_file(entry).items()}
        save_file(tensors, entry, {"format": "vsa-cache", "format_version": "1"})
    cached = contents(runs.cache)

    assert "--resume --steps 2" in runs.refusal(f"--adapter {checkpoint}", "other")
    places = ["--model", runs.model, "--data", runs.data, "--cache-dir", runs.cache, "-o", output]
    assert main(["finetune", *map(str, places), "--device", "cpu", "--steps", "4", "--resume"]) == 0
    assert metrics(output, "learning_rate") == [0.01] * 4 and contents(runs.cache) == cached
    assert_same_run(unbroken, output)


def test_what_a_killed_save_left_is_cleared(runs):
    output = runs.train()
    strays = [output / ".partial-result", output / ".vsa_adapter-k3j2"]
    for stray in strays:
        stray.mkdir()
        (stray / "weights").write_bytes(b"half")
    runs.train("--resume")
    assert not any(stray.exists() for stray in strays)


@pytest.mark.skipif(os.name != "posix", reason="needs a umask")
def test_every_file_has_the_umasks_mode(runs):
    before = os.umask(0o027)
    try:
        output = runs.train("--train full --steps 1")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in contents(output) if path.name != ".lock"} == {0o640}


def test_a_text_to_video_adapter_on_an_image_to_video_model_is_pointed_out(runs):
    with pytest.warns(UserWarning, match="4 input channels, and this one has 12"):
        load_vsa(tiny_wan_i2v_transformer(), runs.train("--steps 1"))
