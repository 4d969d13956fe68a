import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from diffusers.video_processor import VideoProcessor

from tests.pipelines.speedups.wan_vaes import decoding_pipeline, latents
from tests.tiny import tiny_wan_pipeline
from vsa_pipelines.console import UserError
from vsa_pipelines.model.decoding import guard_decoding
from vsa_pipelines.speedups import host_frames
from vsa_pipelines.speedups.decode import fuse_decoder
from vsa_pipelines.speedups.host_frames import streaming
from vsa_pipelines.video import as_frames


def fused(**options):
    pipe = decoding_pipeline(**options)
    fuse_decoder(pipe)
    return pipe


def assert_as_stock(output, video, output_type):
    expected = VideoProcessor().postprocess_video(video, output_type)
    assert (type(output), type(output[0][0])) == (type(expected), type(expected[0][0]))
    np.testing.assert_array_equal(np.array(output), np.array(expected), strict=True)


def bytes_of(video):
    return as_frames(VideoProcessor().postprocess_video(video, "pt")[0].permute(0, 2, 3, 1))


@pytest.fixture
def copies(monkeypatch):
    """The output type of each copy to the host that has begun."""
    begun, host_video = [], host_frames._HostVideo
    monkeypatch.setattr(host_frames, "_HostVideo", lambda *args: begun.append(args[1]) or host_video(*args))
    return begun


@pytest.mark.parametrize(
    ("mode", "dtype"), [(nullcontext, torch.float32), (torch.inference_mode, torch.bfloat16)]
)
def test_each_output_is_stocks_and_is_made_early_if_it_was_the_last_one(copies, mode, dtype):
    pipe = fused(dtype=dtype)
    for output_type, early, late in [("np", ["np"], []), ("pil", ["np"], ["pil"]), ("pil", ["pil"], [])]:
        copies.clear()
        with mode():
            video = pipe.vae.decode(latents(2, batch=2, dtype=dtype)).sample
            assert copies == early
            assert_as_stock(pipe.video_processor.postprocess_video(video, output_type), video, output_type)
        assert copies == early + late


def test_nothing_is_copied_for_a_caller_who_keeps_the_video_on_the_gpu(copies):
    pipe = fused()
    pipe.video_processor.postprocess_video(pipe.vae.decode(latents(1)).sample, "pt")
    pipe.vae.decode(latents(1))
    assert copies == ["np"]  # the first guess


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("change", [torch.neg, torch.neg_, lambda video: video[:, :, 1:]])
def test_a_video_that_was_changed_after_decoding_is_copied_again(mode, change):
    pipe = fused()
    with mode():
        video = change(pipe.vae.decode(latents(2)).sample)
        assert_as_stock(pipe.video_processor.postprocess_video(video), video, "np")


@pytest.mark.parametrize("setting", ["use_tiling", "use_slicing"])
def test_tiles_and_slices_give_stocks_output(setting):
    pipe = fused()
    pipe.vae.enable_tiling(16, 16, 16, 16)
    pipe.vae.disable_tiling()
    setattr(pipe.vae, setting, True)
    video = pipe.vae.decode(latents(2, batch=2)).sample
    assert_as_stock(pipe.video_processor.postprocess_video(video), video, "np")


def test_a_copy_of_a_pipeline_with_its_own_processor_copies_nothing_early(copies):
    pipe, z = decoding_pipeline(), latents(1)
    pipe.video_processor = type("Mine", (VideoProcessor,), {})()
    fuse_decoder(pipe)
    assert torch.equal(copy.deepcopy(pipe).vae.decode(z).sample, pipe.vae.decode(z).sample)
    assert not copies


def test_an_ordinary_call_and_a_streamed_one_give_the_same_frames(copies):
    pipe, chunks = tiny_wan_pipeline(), []
    fuse_decoder(pipe)

    def call(**options):
        size = {"height": 16, "width": 16, "num_frames": 9, "max_sequence_length": 8}
        return pipe("a", num_inference_steps=1, generator=torch.Generator().manual_seed(0), **size | options)

    with streaming(pipe.vae, chunks.append):
        call(output_type="pt")
    assert not copies
    assert np.array_equal(as_frames(call().frames[0]), np.concatenate(chunks))
    assert (copies, [len(chunk) for chunk in chunks]) == (["np"], [1, 4, 4])


@pytest.mark.parametrize(
    ("make", "dtype", "tiles"),
    [(decoding_pipeline, torch.float32, False), (fused, torch.bfloat16, False), (fused, torch.float32, True)],
)
def test_streamed_frames_are_the_videos(make, dtype, tiles):
    vae, chunks = make(dtype=dtype).vae, []
    if tiles:
        vae.enable_tiling(16, 16, 16, 16)
    with streaming(vae, chunks.append):
        video = vae.decode(latents(dtype=dtype)).sample
    assert np.array_equal(np.concatenate(chunks), bytes_of(video))
    assert [len(chunk) for chunk in chunks] == ([4, 4, 1] if tiles else [1, 4, 4])
    assert "decode" not in vars(vae)


@pytest.mark.parametrize("streams", [False, True])
def test_a_retry_in_tiles_repeats_and_loses_nothing(tmp_path, streams):
    pipe, chunks, calls = fused(), [], []
    guard_decoding(pipe.vae, tmp_path)
    pipe.vae.enable_tiling(16, 16, 16, 16)
    pipe.vae.disable_tiling()

    def run_out_at_the_third_chunk(*_):
        calls.append(None)
        if len(calls) == 3:
            raise torch.OutOfMemoryError

    pipe.vae.decoder.register_forward_pre_hook(run_out_at_the_third_chunk)
    with (
        pytest.warns(match="again in tiles"),
        streaming(pipe.vae, chunks.append) if streams else nullcontext(),
    ):
        video = pipe.vae.decode(latents(4)).sample
    assert_as_stock(pipe.video_processor.postprocess_video(video), video, "np")
    if streams:
        assert [len(chunk) for chunk in chunks] == [1, 4, 4, 4]
        assert np.array_equal(np.concatenate(chunks), bytes_of(video))


def test_nan_is_an_error_and_is_not_handed_on():
    vae, z, chunks = fused().vae, latents(), []
    z[:, :, 2] = torch.nan
    with pytest.raises(UserError, match="NaN"), streaming(vae, chunks.append):
        vae.decode(z)
    assert sum(map(len, chunks)) == 5


def test_a_batch_cannot_be_streamed():
    vae = decoding_pipeline().vae
    with pytest.raises(ValueError, match="one video"), streaming(vae, print):
        vae.decode(latents(batch=2))
