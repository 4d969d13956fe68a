"""A run replaces only what it was told to, keeps what it has finished, and shares no local folder."""

import errno
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tqdm import TMonitor, tqdm

from tests import FIXTURES, tiny
from tests.pipelines.generation.test_batches import SMALL, index, videos
from tests.pipelines.helpers import planned, save
from vsa_pipelines import demo
from vsa_pipelines.generation import records, running, writer
from vsa_pipelines.generation.inputs import Fingerprints
from vsa_pipelines.generation.records import INDEX_FILE, read_record
from vsa_pipelines.video import write_video

DEMO = ["--height", 32, "--width", 32, "--num-frames", 1, "--steps", 1]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A model that takes an image, with one of each other input."""
    folder, pipe = tmp_path_factory.mktemp("inputs"), tiny.tiny_wan_pipeline(expand_timesteps=True)
    save(pipe, folder / "model", SMALL)
    shutil.copy(next(folder.glob("model/transformer/*.safetensors")), folder / "single.safetensors")
    width = pipe.transformer.blocks[0].attn1.to_q.in_features
    factors = {"lora_A": torch.ones(2, width), "lora_B": torch.zeros(width, 2)}
    lora = {f"transformer.blocks.0.attn1.to_q.{name}.weight": factor for name, factor in factors.items()}
    save_file(lora, folder / "style.safetensors")
    Image.new("RGB", (32, 32), "red").save(folder / "red.png")
    (folder / "preset.json").write_text('{"format_version": 2, "sparsity": 0.5}')
    return folder


@pytest.fixture
def own(original, tmp_path):
    return shutil.copytree(original, tmp_path / "private")


def with_all_inputs(folder):
    names = {"model": "model/", "lora": "style.safetensors:0.5", "transformer": "single.safetensors"}
    names |= {"image": "red.png", "preset": "preset.json"}
    return [
        "a cat",
        "-o",
        "out/",
        "--resume",
        *(f"--{option}={folder}/{name}" for option, name in names.items()),
    ]


@pytest.fixture
def three(vsa, original):
    return lambda *options, **how: vsa(
        "generate", "a cat", "--model", original / "model", "--num-videos", 3, *options, **how
    )


def record_of(job):
    return records.record_of(job, [], "a cat", Fingerprints().described(job))


def retrain(path):
    save_file({name: tensor + 1 for name, tensor in load_file(path).items()}, path)


def test_inputs_are_recorded_without_folders_and_found_by_content(vsa, own, tmp_path, monkeypatch):
    vsa("generate", *with_all_inputs(own))
    assert all(b"private" not in file.read_bytes() for file in Path("out").iterdir())
    assert read_record(Path("out/video-001.mp4"))["options"]["lora"] == ["style.safetensors:0.5"]
    monkeypatch.delattr(running, "load")
    own = own.rename(tmp_path / "moved")
    (own / "model/notes.txt").touch()
    assert "Found 1 of 1" in vsa("generate", *with_all_inputs("moved")).err
    assert (
        "made with lora"
        in vsa("generate", *with_all_inputs(own), f"--lora={own}/style.safetensors", status=1).err
    )
    for option, change in {
        "image": lambda: Image.new("RGB", (32, 32), "blue").save(own / "red.png"),
        "lora": lambda: retrain(own / "style.safetensors"),
        "transformer": lambda: retrain(own / "single.safetensors"),
        "model": lambda: retrain(next(own.glob("model/vae/*.safetensors"))),
    }.items():
        change()
        said = vsa("generate", *with_all_inputs(own), status=1).err
        assert "Found 0 of 1" in said and any(f"{option} {quote}content" in said for quote in ("'", "['"))


def test_an_adapter_and_a_video_go_by_content(tmp_path):
    adapter = shutil.copytree(demo.ADAPTER, tmp_path / "adapter")

    def described(level):
        write_video(np.full((1, 32, 32, 3), level), tmp_path / "in.mp4", 16)
        return Fingerprints().described(
            planned("--adapter", adapter, "--video", tmp_path / "in.mp4", *DEMO[:-2])
        )

    before = described(0.1)
    (adapter / "metrics.jsonl").touch()
    assert described(0.1) == before and str(tmp_path) not in json.dumps(before)
    retrain(next(adapter.glob("*.safetensors")))
    assert [name for name, now in described(0.9).items() if now != before[name]] == ["adapter", "video"]


def test_a_whole_pipeline_given_as_the_adapter_is_recorded_as_the_model(weightless):
    with pytest.warns(UserWarning, match="whole fine-tuned pipeline"):
        record = record_of(planned("--adapter", weightless))
    assert record["options"]["model"] == "weightless" and str(weightless.parent) not in json.dumps(record)


def test_a_lora_is_recorded_with_its_expert_and_scale(original, tmp_path):
    model, lora = (
        save(tiny.tiny_wan_pipeline(boundary_ratio=0.9), tmp_path / "a14b"),
        original / "style.safetensors",
    )
    both = planned("--model", model, "--lora", f"low={lora}:-2", "--lora", lora)
    options = record_of(both)["options"]
    assert options["lora"] == ["low=style.safetensors:-2.0", "style.safetensors"]


def test_a_hub_model_goes_by_its_commit(weightless, tmp_path, monkeypatch):
    snapshot = shutil.copytree(weightless, tmp_path / "models--me--wan/snapshots/c0ffee")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(snapshot))
    for name in "me/wan", snapshot:
        described = Fingerprints().described(planned("--model", name))
        assert described == {"model": {"name": "me/wan", "fingerprint": "c0ffee"}}


def test_each_input_is_read_once_in_a_run(three, original, monkeypatch):
    read = []
    monkeypatch.setattr("vsa_pipelines.generation.inputs.fingerprint", lambda path: read.append(path) or "0")
    for seed in 0, 1:  # the second run finds two, and makes one
        read.clear()
        three("--image", original / "red.png", "--resume", "--seed", seed)
        assert original / "red.png" in read and len(read) == len(set(read))


def test_a_record_without_fingerprints_goes_by_name_however_it_is_spelled(vsa, own):
    vsa("generate", *with_all_inputs(own))
    record = read_record(path := Path("out/video-001.mp4"))
    record.pop("inputs", None)
    record["options"] |= {"model": f"{own}/model", "image": "./private/red.png"}
    record["options"] |= {
        "lora": [f"{own}/style.safetensors:0.5"],
        "transformer": [f"{own}/single.safetensors"],
    }
    write_video(np.zeros((1, 16, 16, 3)), path, 8, metadata={"comment": json.dumps(record)})
    assert "Found 1 of 1" in vsa("generate", *with_all_inputs("private")).err
    assert "made with model" in vsa("generate", *with_all_inputs(shutil.copytree(own, "other")), status=1).err


def test_line_breaks_count_except_in_a_record_from_when_prompts_lost_them(vsa, original):
    def command(space):
        texts = [f"a{space}cat", "--negative-prompt", f"dull{space}dark"]
        return [*texts, "--model", original / "model", "--resume"]

    vsa("generate", *command(" "))
    assert "was made with prompt 'a cat'" in vsa("generate", *command("\n"), status=1).err
    record = read_record(path := Path("video-001.mp4"))
    del record["inputs"]
    record["options"]["model"] = str(original / "model")
    write_video(np.zeros((1, 16, 16, 3)), path, 8, metadata={"comment": json.dumps(record)})
    assert "Found 1 of 1" in vsa("generate", *command("\n")).err


def test_a_stored_record_with_fingerprints_is_found(vsa):
    shutil.copytree(FIXTURES / "batch_v1_fingerprints", "out")
    before = index("out")
    assert "Found 1 of 1" in vsa("generate", "a red circle", *DEMO, "-o", "out", "--resume").err
    assert index("out") == before and before[0]["inputs"]["model"]["name"] == "demo"


def test_each_of_two_sparsities_in_a_folder_is_found_and_a_third_is_not(vsa, original):
    command = ["a cat", "--model", original / "model", "--sparsity"]
    vsa("generate", *command, 0.5)
    vsa("generate", *command, 0.7)
    for options in [0.5], [0.7], [0.5, "--dense-layers", 1]:
        assert "Found 1 of 1" in vsa("generate", *command, *options, "--resume").err
    said = vsa("generate", *command, 0.6, "--resume", status=1).err
    assert "Found 0 of 1" in said and "Found 1" not in said


def test_no_output_is_an_input(vsa, weightless, own):
    write_video(np.zeros((17, 32, 32, 3)), "in.mp4", 8)
    shutil.copy(own / "red.png", "still.mp4")
    Path("p.csv").write_text("prompt,image,output\na cat,private/red.png,still\na dog,still.mp4,dog")
    Path(INDEX_FILE).write_text('{"format_version": 1, "file": "gone.mp4", "prompt": "a cat"}')
    Path("link.mp4").symlink_to(own / "style.safetensors")
    for options in [
        ["a cat", "--model", weightless, "--video", "in.mp4", "-o", "./in.mp4"],
        ["--prompt-file", "p.csv", "--model", own / "model"],
        ["--prompt-file", INDEX_FILE, "--model", weightless],
        ["a cat", "--model", own / "model", "--lora", own / "style.safetensors", "-o", "link.mp4"],
    ]:
        assert "would replace the input" in vsa("generate", *options, status=1).err


def test_another_programs_file_is_not_taken_for_the_index(three):
    Path(INDEX_FILE).write_text('{"mine": 1}\n')
    assert "not an index that vsa wrote" in three(status=1).err
    three("--num-videos", 1)
    assert Path(INDEX_FILE).read_text() == '{"mine": 1}\n'


def test_a_numbered_name_replaces_only_a_video_of_ours(three):
    Path("a-1.mp4").write_bytes(b"holiday")
    assert "would be replaced" in three("-o", "a.mp4", status=1).err
    assert videos(".") == {"a-1.mp4": b"holiday"}
    Path("a-1.mp4").write_bytes(b"")  # as a run leaves it that is killed while it renames
    three("-o", "a.mp4", "--resume")
    assert three("-o", "a.mp4").out.count("Wrote") == 3


def test_the_index_follows_the_files(three):
    three()
    Path("video-002.mp4").unlink()
    three("--num-videos", 1, "--seed", 7)
    shutil.copyfile("video-001.mp4", "video-003.mp4")
    three("--num-videos", 1, "--seed", 8, "-o", "video-001.mp4")
    seeds = sorted((entry["file"], entry["options"]["seed"]) for entry in index("."))
    assert seeds == [("video-001.mp4", 8), ("video-002.mp4", 7), ("video-003.mp4", 0)]


def test_a_line_that_is_added_while_the_index_is_mended_is_kept(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "batch_v1", tmp_path, dirs_exist_ok=True)
    first, listing, atomic_path = tmp_path / "video-001.mp4", records.Index(tmp_path), records.atomic_path
    (tmp_path / "video-002.mp4").unlink()
    other = threading.Thread(target=listing.add, args=(first, read_record(first), 1, 1))

    def while_another_adds(*args, **options):
        other.start()
        other.join(0.2)
        return atomic_path(*args, **options)

    monkeypatch.setattr(records, "atomic_path", while_another_adds)
    listing.mend({})
    other.join()
    assert [entry["file"] for entry in index(tmp_path)] == ["video-001.mp4"]


def test_a_file_that_appears_meanwhile_is_left_and_ours_is_kept(three, monkeypatch):
    run = running.run

    def while_another_job_finishes(*args):
        for name in "a-0.mp4", "a-1.mp4":
            Path(name).write_bytes(b"theirs")
        return run(*args)

    monkeypatch.setattr(running, "run", while_another_job_finishes)
    said = three("-o", "a.mp4", "--resume", status=1).err
    assert said.count("appeared meanwhile") == 2 and "2 failed, 1 were made" in said
    assert videos(".")["a-0.mp4"] == videos(".")["a-1.mp4"] == b"theirs"
    assert read_record(Path("a-0.new-1.mp4"))["options"]["seed"] == 0
    assert [entry["file"] for entry in index(".")] == ["a-2.mp4"]


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(("owner", "name"), [(writer, "write_video"), (records.Index, "add")])
def test_a_full_disk_stops_the_run_and_the_counts_are_true(three, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, no_space)
    said = three("--num-videos", 5, status=1).err
    made, failed = len(videos(".")), said.count("was not made")
    assert (failed if name == "add" else made) == 0 and made + failed <= 2
    assert f"{5 - made - failed} were not started" in said


def test_a_video_past_the_limit_on_file_sizes_is_named_and_leaves_nothing(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"a\.mp4") as raised:
            write_video(np.random.default_rng(0).random((2, 64, 64, 3)), tmp_path / "a.mp4", 8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG and not list(tmp_path.iterdir())


def test_only_the_main_thread_takes_the_lock_that_a_signal_can_leave_it_holding(three, monkeypatch):
    lock, takers = tqdm.get_lock(), set()
    acquire = lock.acquire
    monkeypatch.setattr(lock, "acquire", lambda: takers.add(threading.current_thread()) or acquire())
    assert three().out.count("Wrote") == 3
    # Each subclass of tqdm that was ever used has left a monitor, which takes the lock every ten seconds.
    assert {thread for thread in takers if not isinstance(thread, TMonitor)} == {threading.main_thread()}


class DeadPipe:
    encoding = "utf-8"

    def write(self, _):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    def flush(self):
        pass


@pytest.mark.parametrize(
    ("name", "stream"), [("stdout", None), ("stdout", DeadPipe()), ("stderr", DeadPipe())]
)
def test_a_closed_or_dead_stream_stops_no_video(three, monkeypatch, name, stream):
    with monkeypatch.context() as patch:
        patch.setattr(f"sys.{name}", stream)
        three()
    assert len(videos(".")) == 3
