"""Tables of prompts: each row's own video, on any number of processes, stopped and resumed."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from tests import FIXTURES, ROOT, tiny
from tests.pipelines import children
from tests.pipelines.helpers import TINY, decode, edit_json, save
from tests.test_docs import run_page
from vsa_pipelines import load_pipeline
from vsa_pipelines.cli import main
from vsa_pipelines.generation import running, writer
from vsa_pipelines.generation.records import INDEX_FILE, read_record

SMALL = replace(TINY, height=32, width=32, num_frames=5, steps=1)
ROWS = [
    {"prompt": "a cat", "seed": 3, "height": 128, "width": 192, "output": "wide/cat"},  # several tiles
    {"prompt": "a dog", "image": "red.png", "output": "dog"},
    {
        "prompt": "a fox",
        "steps": 2,
        "guidance": 5,
        "negative_prompt": "blur",
        "num_frames": 1,
        "output": "fox",
    },
    {"prompt": "a cat", "output": "cat"},
]
PROMPTS = ["a cat", "a dog", "a fox" + " that trots" * 500]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It takes an image or none, in two classes of pipeline."""
    return save(
        tiny.tiny_wan_pipeline(expand_timesteps=True), tmp_path_factory.mktemp("batch") / "ti2v", SMALL
    )


def command(model, *options):
    attention = ["--mode", "pooled", "--sparsity", 0.5, "--dense-fraction", 0]
    return list(map(str, ["--model", model, "--device", "cpu", *attention, *options]))


@pytest.fixture(scope="module")
def table(model):
    """Beside it is the video that each row gives alone."""
    Image.new("RGB", (64, 64), "red").save(model.with_name("red.png"))
    for row in ROWS:
        row = row | {
            name: model.parent / f"{row[name]}{end}"
            for name, end in [("output", ".mp4"), ("image", "")]
            if name in row
        }
        options = [f"--{name.replace('_', '-')}={value}" for name, value in row.items() if name != "prompt"]
        assert main(["generate", row["prompt"], *command(model, *options)]) == 0
    (path := model.with_name("table.json")).write_text(json.dumps(ROWS))
    return path


def assert_as_alone(folder, table, rounding=0.0):
    files = [f"{row['output']}.mp4" for row in ROWS]
    assert sorted(entry["file"] for entry in index(folder)) == sorted(files)
    for file in files:
        assert np.abs(decode(folder / file).astype(float) - decode(table.parent / file)).mean() <= rounding, (
            file
        )


def index(folder):
    return [json.loads(line) for line in Path(folder, INDEX_FILE).read_text().splitlines()]


def videos(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.mp4")}


@pytest.fixture
def batch(vsa, model, tmp_path):
    (tmp_path / "p.txt").write_text("\n".join(PROMPTS))
    return lambda *options, **how: vsa(
        "generate", *command(model, "--prompt-file", "p.txt", "-o", "out/", *options), **how
    )


def test_each_row_gives_its_video_alone_under_one_bar(batch, table, tmp_path):
    said = batch("--prompt-file", table).err
    assert_as_alone(tmp_path / "out", table)
    assert "4/4 videos 100%" in said and "Denoising" not in said
    for entry in index("out"):
        assert entry["options"] == read_record(tmp_path / "out" / entry["file"])["options"]
        assert entry["seconds"] > 0 < entry["writing_seconds"]


def on_ranks(count, target, arguments):
    return children.exit_codes(target, *((arguments, rank) for rank in children.ranks(count)))


def test_two_groups_of_two_ranks_and_then_two_processes_give_the_same(model, table, tmp_path):
    arguments = command(model, "--prompt-file", table, "-o", tmp_path, "--gpus-per-video")
    assert on_ranks(4, children.generate, [*arguments, "2"]) == [0] * 4
    assert_as_alone(tmp_path, table, rounding=0.5)

    for name in "dog.mp4", "fox.mp4", "wide/cat.mp4":
        (tmp_path / name).unlink()
    launch = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {children.free_port()}"
    script = [ROOT / "scripts/generate.py", *arguments, 1, "--resume"]
    out, err = children.launched("accelerate launch", [*launch.split(), *script], tmp_path)
    assert out.count("Wrote ") == 3 and "3/3 videos 100%" in err
    assert_as_alone(tmp_path, table, rounding=0.5)


def test_a_group_goes_on_after_a_row_that_fails_on_all_its_ranks(model, tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-500])
    Image.new("RGB", (64, 64)).save(tmp_path / "black.jpg")
    (tmp_path / "p.csv").write_text("prompt,image\na cat,black.jpg\na dog,cut.jpg\na fox,black.jpg")
    arguments = command(model, "--prompt-file", tmp_path / "p.csv", "-o", tmp_path)
    assert on_ranks(2, children.generate, arguments) == [1, 0]
    assert sorted(videos(tmp_path)) == ["video-001.mp4", "video-003.mp4"]


def test_a_group_stops_if_one_rank_fails_alone(model, tmp_path):
    """Were it to go on, that rank's tokens of the next video would be mixed into this one."""
    arguments = command(model, "a cat", "--num-videos", 2, "-o", tmp_path)
    assert on_ranks(2, children.generate_with_one_rank_failing, arguments) == [1, 1]
    assert not videos(tmp_path)


def test_all_faults_are_listed_by_line_before_any_weights_load(vsa, weightless, tmp_path):
    rows = ["a,1,,,", "b,x,,,", "c,,100,,", "d,,,../d,", "e,,,,gone.png", "f,,,,p.csv"]
    (tmp_path / "p.csv").write_text("\n".join(["prompt,seed,width,output,image", *rows]))
    first, *faults = vsa(
        "generate", "--prompt-file", "p.csv", "--model", weightless, status=1
    ).err.splitlines()
    assert first.endswith("5 faults:")
    causes = ["seed must be", "use 96 or 112", "out of the output folder", "no image gone.png", "as an image"]
    for line, (fault, cause) in enumerate(zip(faults, causes, strict=True), 3):
        assert fault.startswith(f"  p.csv, line {line}: ") and cause in fault
    assert "must divide" in vsa("generate", "a cat", "--gpus-per-video", 2, status=1).err


def test_a_job_killed_at_ten_moments_ends_with_one_whole_video_a_row(batch, model, tmp_path):
    """Each run resumes the one before, and is stopped in its turn."""
    (tmp_path / "p.txt").write_text("\n".join(f"a {'b' * length}" for length in range(1, 9)))
    arguments = command(model, "--prompt-file", tmp_path / "p.txt", "-o", f"{tmp_path}/out/", "--resume")
    moments = [(signal.SIGTERM, moment) for moment in ("denoising", "encoding", "renaming")]
    moments += [(signal.SIGKILL, moment) for moment in children.MOMENTS]
    assert len(moments) == 10
    for number, moment in moments:
        (code,) = children.exit_codes(children.generate_until, (arguments, moment, number))
        assert code == (143 if number == signal.SIGTERM else -number), moment
        if number == signal.SIGTERM:
            assert {path.name for path in Path("out").glob("*")} <= {INDEX_FILE, *videos("out")}
            assert all(len(decode(path)) == 5 for path in Path("out").glob("*.mp4"))
    batch("--resume")
    batch("-o", "whole/")
    assert videos("out") == videos("whole")
    assert sorted(path.name for path in Path("out").iterdir()) == [*sorted(videos("whole")), INDEX_FILE]
    assert sorted(entry["file"] for entry in index("out")) == sorted(videos("whole"))


@pytest.mark.parametrize("output", ["out/", "out/a.mp4"])
def test_a_video_with_other_settings_is_named_and_kept(batch, output, monkeypatch):
    batch("-o", output)
    before = videos("out")
    for options, change in [
        (["--steps", 2], "steps 1, not 2"),
        (["--sparsity", 0.7], "sparsity 0.5, not 0.7"),
    ]:
        said = batch("-o", output, "--resume", *options, status=1).err
        assert all(f"{name} was made with {change}" in said for name in before)
    batch("-o", output, "--resume", "--dense-layers", 1, "--guidance", 2)  # what they were by default
    monkeypatch.delattr(running, "load")
    assert "Found 3 of 3" in batch("-o", output, "--resume").err
    assert videos("out") == before


def test_a_video_is_not_taken_for_done_under_another_preset_or_cache(vsa, model, tmp_path):
    (tmp_path / "mine.json").write_text('{"format_version": 2, "sparsity": 0.5}')
    resume = partial(vsa, "generate", "a cat", "--model", model, "--preset", "mine.json", "--resume")
    resume()
    assert "cache unset, not 'taylor:3'" in resume("--cache", "taylor", status=1).err
    edit_json(tmp_path / "mine.json", sparsity=0.6)
    assert "sparsity 0.5, not 0.6" in resume(status=1).err


def test_a_file_that_is_not_ours_or_not_whole_is_not_taken_for_done(batch, model, tmp_path):
    own = shutil.copytree(model, tmp_path / "model")
    resume = partial(batch, "-o", "a.mp4", "--resume", "--model", own)
    resume()
    Path("a-001.mp4").write_bytes(Path("a-001.mp4").read_bytes()[:-10])
    writer.write_video(np.zeros((1, 16, 16, 3)), "a-002.mp4", 8)
    edit_json(own / "vsa_defaults.json", text_length=8)
    said = resume(status=1).err
    for told in (
        "1.mp4 is not a whole mp4",
        "2.mp4 has no record",
        "3.mp4 was made with text_length 16, not 8",
    ):
        assert told in said


def test_more_seeds_and_an_inserted_row_add_only_what_is_missing(batch, tmp_path):
    batch()
    before = videos("out")
    (tmp_path / "p.txt").write_text("\n".join(["a bee", *PROMPTS]))
    assert batch("--resume", "--num-videos", 2).out.count("Wrote") == 5
    assert before.items() <= videos("out").items()
    made = sorted((entry["prompt"], entry["options"]["seed"]) for entry in index("out"))
    assert made == [(prompt, seed) for prompt in ["a bee", *PROMPTS] for seed in (0, 1)]


def test_a_row_that_fails_is_reported_and_the_rest_go_on(batch, monkeypatch):
    run, write = running.run, writer.write_video
    with monkeypatch.context() as patch:
        patch.setattr(running, "run", lambda *args: 1 / 0 if args[2] == "a cat" else run(*args))
        patch.setattr(
            writer,
            "write_video",
            lambda *args: Path("no/such").touch() if "002" in args[1].name else write(*args),
        )
        said = batch(status=1).err
    assert "p.txt, line 1: video-001.mp4 was not made: ZeroDivisionError" in said
    assert "p.txt, line 2: video-002.mp4 was not made: [Errno 2]" in said
    assert "of 3 videos, 2 failed" in said and list(videos("out")) == ["video-003.mp4"]
    batch("--resume")
    assert [read_record(Path("out", name))["prompt"] for name in sorted(videos("out"))] == PROMPTS


def test_the_first_versions_of_the_record_and_the_index_are_read(vsa, tmp_path):
    shutil.copytree(FIXTURES / "batch_v1", tmp_path / "out")
    before, lines = videos("out"), index("out")
    resume = [
        "a red circle",
        "-o",
        "out",
        "--height",
        32,
        "--width",
        32,
        "--num-frames",
        1,
        "--steps",
        1,
        "--resume",
    ]
    assert "Found 2 of 2" in vsa("generate", *resume, "--num-videos", 2).err
    assert "defaults" not in read_record(Path("out/video-001.mp4"))
    assert videos("out") == before and index("out")[:1] == lines
    assert (index("out")[1]["file"], index("out")[1]["seconds"]) == ("video-001.mp4", None)
    Path("out", INDEX_FILE).write_text('{"format_version": 2}\n')
    assert "Upgrade vsa-backend" in vsa("generate", *resume, status=1).err


def test_the_next_video_is_denoised_while_one_is_written(batch, monkeypatch):
    started, run, write = {prompt: Event() for prompt in PROMPTS}, running.run, writer.write_video

    def held(*args):
        assert started["a dog"].wait(20)
        write(*args)

    monkeypatch.setattr(running, "run", lambda *args: started[args[2]].set() or run(*args))
    monkeypatch.setattr(writer, "write_video", held)
    assert batch().out.count("Wrote") == 3


def test_rows_of_few_and_of_many_steps_share_one_load_under_fast(vsa, model, tmp_path, monkeypatch):
    options = ["--model", model, "--preset", "fast", "--guidance", 1, "--num-frames", 1]
    for steps in 5, 20:
        vsa("generate", "a cat", *options, "--steps", steps, "-o", f"alone/{steps}.mp4")
    monkeypatch.setattr(running, "load", load := Mock(wraps=running.load))
    (tmp_path / "p.csv").write_text("prompt,steps,output\na cat,5,5\na cat,20,20")
    said = vsa("generate", "--prompt-file", "p.csv", *options, "-o", "out/").out
    assert load.call_count == 1 and videos("out") == videos("alone")
    assert "5 of 5 passes run" in said and "9 of 20 passes run" in said


@pytest.mark.parametrize("family", ["hunyuan", "hunyuan15", "cogvideox", "ltx", "ltx2"])
def test_every_family_takes_a_rows_settings(vsa, tmp_path, family):
    model = save(
        getattr(tiny, f"tiny_{family}_pipeline")(),
        tmp_path / "model",
        replace(SMALL, height=64, width=64, num_frames=9),
    )
    vsa("generate", "a dog", "--model", model, "--guidance", 4, "--steps", 2, "-o", "alone.mp4")
    (tmp_path / "p.csv").write_text("prompt,guidance,steps\na cat,,2\na dog,4,2")
    vsa("generate", "--prompt-file", "p.csv", "--model", model)
    assert np.array_equal(decode(tmp_path / "alone.mp4"), decode(tmp_path / "video-002.mp4"))


def test_the_recipe_for_serving_gives_each_thread_its_own_video(model):
    pipe = load_pipeline(model, device="cpu")
    alone = [pipe(prompt, generator=torch.Generator().manual_seed(1)).frames[0] for prompt in PROMPTS * 2]
    generate = run_page("diffusers.md", "### One thread.*?###", pipe=pipe, torch=torch)["generate"]
    with ThreadPoolExecutor(6) as requests:
        assert np.array_equal(
            list(requests.map(lambda prompt: generate(prompt, 1).result(), PROMPTS * 2)), alone
        )
