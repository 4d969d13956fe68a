import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.models.cases import add_trained_lora
from tests.pipelines.model.stored import write
from vsa_backend import Ramp, apply_vsa, save_vsa
from vsa_pipelines.comparison.quality import psnr
from vsa_pipelines.generation import running, writer
from vsa_pipelines.presets import FAST
from vsa_pipelines.request import Request
from vsa_pipelines.tuning import trials
from vsa_pipelines.tuning.search import Trial, fastest_holding, ladder, reference_preset, search

pytestmark = pytest.mark.filterwarnings("ignore:This video has fewer")

KEPT = Request.of(mode="grouped", compile="on")
SMALL = ["--num-frames", 1, "--steps", 4, "--guidance", 1]


@pytest.fixture
def videos(monkeypatch):
    """The frames of every video that is made, before they are compressed."""
    made, as_frames = [], running.as_frames
    monkeypatch.setattr(writer, "write_video", lambda chunks, *_: made.append(np.concatenate([*chunks])))
    monkeypatch.setattr(running, "as_frames", lambda video: made.append(as_frames(video)) or made[-1])
    return made


@pytest.mark.draws
def test_the_demos_preset_makes_the_very_video_that_was_measured(vsa, videos, tmp_path, monkeypatch):
    def on_a_clock_that_favours_the_cache(job, *arguments, **keywords):
        cache = job.speedups.chosen.get("cache")
        seconds = job.steps if cache is None else 1 / cache.limit
        return replace(timed_video(job, *arguments, **keywords), seconds=seconds)

    timed_video, prompt = trials.timed_video, "a red circle moving right"
    monkeypatch.setattr(trials, "timed_video", on_a_clock_that_favours_the_cache)
    options = ["--mode=grouped", "--num-frames=1", "--steps=12", "--quantize=fp8", "--min-psnr=10"]
    finished = vsa("tune", prompt, *options, "-o", "preset.json")
    assert "Tuning makes up to 6 videos" in finished.err and "is run 3." in finished.out
    dense, measured = videos[0], videos[3]
    assert f"{psnr(dense, measured):.1f} dB" in finished.out.splitlines()[4]
    preset = json.loads((tmp_path / "preset.json").read_text())
    assert [preset[name] for name in ("sparsity", "cache", "quantize")] == ["0.85:0.97", "taylor:5", "fp8"]
    assert preset["steps"] == 12 and finished.out.count("--steps 12") == finished.out.count("\nrun ")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["preset.json", "preset.png"]

    vsa("generate", prompt, "--preset", "preset.json")
    assert np.array_equal(videos[-1], measured) and not np.array_equal(measured, dense)


def test_a_killed_search_goes_on_and_with_nothing_holding_the_preset_is_dense(
    vsa, wan, videos, tmp_path, monkeypatch
):
    def killed_in_the_fourth(*arguments, **keywords):
        if len(videos) == 3:
            raise KeyboardInterrupt
        return timed_video(*arguments, **keywords)

    (tmp_path / "prompts.txt").write_text("a cat\na dog")
    command = "tune", "--prompt-file=prompts.txt", "--model", wan, *SMALL, "--min-psnr=100", "-opreset.json"
    command += "--sparsity=0.5", "--dense-layers=0", "--precision=int8"
    timed_video = trials.timed_video
    with monkeypatch.context() as patch:
        patch.setattr(trials, "timed_video", killed_in_the_fourth)
        vsa(*command, status=130)
    finished = vsa(*command)
    assert "Run 1: 1 of 2 videos were finished earlier" in finished.err
    assert len(videos) == 2 * (1 + finished.out.count("\nrun "))  # none was made twice
    assert "Nothing holds 100 dB on every prompt, so the preset is dense" in finished.out
    vsa("generate", "a cat", "--model", wan, "--preset", "preset.json")
    assert np.array_equal(videos[0], videos[-1])


def test_a_killed_search_starts_again_if_an_input_has_changed(vsa, wan, videos, tmp_path, monkeypatch):
    def killed_in_the_second(*arguments):
        if videos:
            raise KeyboardInterrupt
        return video(*arguments)

    command = "tune", "a cat", "--model", wan, *SMALL, "--transformer=wan.safetensors", "-opreset.json"
    video = running.make_video
    monkeypatch.setattr(running, "make_video", killed_in_the_second)
    for seed, is_continued in (1, False), (1, True), (2, False):
        write(tmp_path / "wan.safetensors", tiny.tiny_wan_transformer(seed=seed).state_dict())
        assert ("finished earlier" in vsa(*command, status=130).err) == is_continued


@pytest.mark.parametrize("mode", ["vsa", "grouped"])
def test_with_an_adapter_and_nothing_holding_the_preset_makes_the_first_video(
    vsa, wan, videos, tmp_path, mode
):
    apply_vsa(trained := tiny.tiny_wan_transformer(), mode=mode)
    add_trained_lora(trained)
    save_vsa(trained, tmp_path / "adapter")
    options = "a cat", "--model", wan, "--adapter=adapter"
    said = vsa("tune", *options, *SMALL, "--steps=1", "--quantize=fp8", "--min-psnr=100", "-opreset.json").out
    assert "Nothing holds" in said
    vsa("generate", *options, "--preset=preset.json")
    assert np.array_equal(videos[-1], videos[0])
    assert json.loads((tmp_path / "preset.json").read_text())["mode"] == mode


@settings(derandomize=True, deadline=None)
@given(
    holding=st.integers(0, 7),
    fewest_steps=st.integers(1, 50),
    steps=st.sampled_from([range(1, 50), range(50, 50)]),
)
def test_the_search_finds_the_last_rung_that_holds_or_something_faster(holding, fewest_steps, steps):
    rungs = ladder(KEPT, FAST.request, [])

    def attempt(preset):
        if preset in rungs:
            seconds = 40 - 4 * rungs.index(preset)
            return Trial(preset, 30 if rungs.index(preset) < holding else 20, seconds, seconds)
        return Trial(preset, 30 if preset.video.steps >= fewest_steps else 20, *[preset.video.steps] * 2)

    dense = Trial(reference_preset(KEPT, has_gates=False), 100, 50, 50)
    tried = search(rungs, dense, steps, attempt, 25)
    assert len(tried) == (5 if steps else 3)
    assert fastest_holding([dense, *tried], 25).seconds <= (44 - 4 * holding if holding else 50)


def test_the_ladder_keeps_to_what_the_user_the_weights_and_the_machine_allow():
    middle = ladder(KEPT, FAST.request, [])[3]
    assert middle == FAST.request.with_values(mode="grouped")

    gated = ladder(Request.of(mode="vsa"), Request.of(precision="int8"), [])
    assert [rung.stated() for rung in gated] == [{"mode": "vsa"}, {"mode": "vsa", "precision": "int8"}]

    kept = KEPT.with_values(compile="off", cache="sea")
    rungs = ladder(kept, FAST.request, [Request.of(tolerance=each) for each in (0.2, Ramp(0.02, 0.1))])
    assert [rung.attention.tolerance for rung in rungs] == [Ramp(0.02, 0.1), Ramp(0.02, 0.1), 0.2]
    assert all(
        rung.attention.sparsity is None and kept.stated().items() <= rung.stated().items() for rung in rungs
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "."], "names the preset's file"),
        (["-o", "p.json", "--min-psnr", "nan"], "--min-psnr is in dB"),
        (["-o", "p.json", "--tolerance", 0.1, "--mode", "vsa"], "tolerance needs"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_loading(vsa, weightless, options, message):
    assert message in vsa("tune", "a cat", "--model", weightless, *options, status=1).err
