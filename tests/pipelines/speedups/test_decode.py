import copy
import pickle
from functools import partial

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from diffusers import AutoencoderKLWan
from torch import nn

from tests.oracle import relative_error
from tests.pipelines.speedups.wan_vaes import DEVICE, KINDS, decoding_pipeline, latents
from tests.tiny import tiny_ltx_pipeline, tiny_wan_pipeline
from vsa_backend.ops import fused as fused_ops
from vsa_pipelines import apply_preset
from vsa_pipelines.speedups.decode import fuse_decoder, unfuse_decoder


def stock_and_fused(pipe, z):
    stock = pipe.vae.decode(z).sample
    fuse_decoder(pipe)
    fused = pipe.vae.decode(z).sample
    assert (fused.shape, fused.dtype) == (stock.shape, stock.dtype)
    assert not torch.equal(fused, stock)  # it rounds differently, so it ran
    return stock, fused


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "size", [{"frames": 4}, {"frames": 1, "batch": 2}, {"height": 1, "width": 1}], ids=str
)
def test_in_float64_it_is_diffusers_decoder(kind, size):
    stock, fused = stock_and_fused(decoding_pipeline(kind, torch.float64), latents(**size).double())
    assert relative_error(fused, stock) < 1e-5  # diffusers upsamples in fp32


@pytest.mark.parametrize("frames", [1, 2])
def test_earlier_frames_are_kept_only_if_more_will_come(frames):
    pipe, kept = decoding_pipeline(), []
    fuse_decoder(pipe)
    pipe.vae.decoder.register_forward_hook(
        lambda _, args, keywords, out: kept.extend(keywords["feat_cache"][0][0]._past), with_kwargs=True
    )
    pipe.vae.decode(latents(frames))
    assert bool(kept) == (frames > 1)


@pytest.mark.parametrize("slices", [False, True])
def test_tiles_and_slices_are_diffusers_too(slices):
    pipe = decoding_pipeline(dtype=torch.float64)
    pipe.vae.enable_tiling(16, 16, 8, 8)
    pipe.vae.use_slicing = slices
    stock, fused = stock_and_fused(pipe, latents(2, 1, 3, batch=2).double())
    assert relative_error(fused, stock) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_error_is_no_more_than_diffusers_in_16_bits(kind, dtype):
    narrow, z = torch.bfloat16 if dtype == torch.float32 else dtype, latents(2)
    # In a norm over four channels, a few pixels near zero would decide the error.
    wide_pipeline = partial(decoding_pipeline, kind, decoder_base_dim=16)
    exact = wide_pipeline(torch.float64).vae.decode(z.double()).sample
    plain = wide_pipeline(narrow).vae.decode(z.to(narrow)).sample
    _, fused = stock_and_fused(wide_pipeline(dtype), z.to(dtype))
    assert relative_error(fused, exact) <= relative_error(plain, exact)


@pytest.mark.parametrize("kind", ["2.1", "2.2"])
def test_the_kernel_decodes_as_its_definition_does(kind, monkeypatch):
    pytest.importorskip("triton")
    pipe, z = decoding_pipeline(kind, torch.float16), latents(2, 1, 1).half()
    fuse_decoder(pipe)
    videos = []
    for has_kernels in False, True:
        monkeypatch.setattr(fused_ops, "has_kernels", lambda _, answer=has_kernels: answer)
        videos.append(pipe.vae.decode(z).sample)
    assert relative_error(*videos) < 5e-3


def test_it_can_be_undone_and_leaves_the_weights_and_the_encoder_alone(tmp_path):
    pipe, z = decoding_pipeline(), latents(1)
    attributes = [set(vars(part)) for part in (pipe.vae.decoder, pipe.video_processor)]
    stock, fused = stock_and_fused(pipe, z)
    fuse_decoder(pipe)  # again
    pipe.vae.save_pretrained(tmp_path)
    saved = AutoencoderKLWan.from_pretrained(tmp_path).to(DEVICE)
    assert torch.equal(saved.decode(z).sample, stock)
    assert torch.equal(*(vae.encode(fused).latent_dist.mean for vae in (saved, pipe.vae)))
    unfuse_decoder(pipe)
    assert torch.equal(pipe.vae.decode(z).sample, stock)
    assert attributes == [set(vars(part)) for part in (pipe.vae.decoder, pipe.video_processor)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))])
def test_a_copy_is_fused_and_has_its_own_weights(duplicate):
    pipe, z = decoding_pipeline(), latents(1)
    _, fused = stock_and_fused(pipe, z)
    other = duplicate(pipe)
    pipe.vae.decoder.conv_out.bias += 0.1
    assert not torch.equal(pipe.vae.decode(z).sample, fused)
    assert torch.equal(other.vae.decode(z).sample, fused)
    unfuse_decoder(other)
    assert "postprocess_video" in vars(pipe.video_processor).keys() - vars(other.video_processor).keys()


def test_it_stays_fused_when_the_whole_model_is_offloaded():
    pipe, z = decoding_pipeline(), latents(1)
    _, fused = stock_and_fused(pipe, z)
    cpu_offload_with_hook(pipe.vae, DEVICE)
    assert torch.equal(pipe.vae.decode(z).sample, fused)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda vae: cpu_offload(vae, torch.device(DEVICE)), "hooks"),
        (lambda vae: vae.enable_group_offload(torch.device(DEVICE), offload_type="leaf_level"), "hooks"),
        (
            lambda vae: vae.decoder.conv_in.register_forward_hook(lambda _, args, out: 2 * out),
            "conv_in has hooks",
        ),
        (lambda vae: setattr(vae.decoder, "nonlinearity", nn.GELU()), "GELU"),
    ],
    ids=["sequential", "group", "hook", "layer"],
)
def test_what_it_does_not_know_keeps_diffusers_code(change, reason):
    stock, pipe, z = decoding_pipeline(), decoding_pipeline(), latents(1)
    fuse_decoder(pipe)
    for vae in stock.vae, pipe.vae:
        change(vae)
    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(pipe.vae.decode(z).sample, stock.vae.decode(z).sample)
    (whole := tiny_wan_pipeline()).vae = stock.vae
    with pytest.raises(ValueError, match=reason):
        apply_preset(whole, None, decode="fast", device=DEVICE)


def test_another_vae_is_an_obstacle():
    with pytest.raises(ValueError, match="for Wan's VAE alone"):
        apply_preset(tiny_ltx_pipeline(), None, decode="fast", device="cpu")


def test_gradients_flow_as_in_diffusers():
    stock, pipe, z = decoding_pipeline(), decoding_pipeline(), latents(1).requires_grad_()
    fuse_decoder(pipe)
    torch.testing.assert_close(*(torch.autograd.grad(x.vae.decode(z).sample.sum(), z) for x in (stock, pipe)))
