import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from demo import transformer, vae
from demo.clips import Painter
from demo.latents import LatentCode
from demo.model import build_pipeline, build_tokenizer
from demo.training import Budget, MuonWithAdam, train
from demo.transformer import Batches, embed_tokens, predict
from vsa_pipelines.demo.prompts import PROMPTS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def pipe():
    """With no silent branch, as after training."""
    torch.manual_seed(0)
    pipe = build_pipeline()
    with torch.no_grad():
        for network in (pipe.vae, pipe.transformer, pipe.text_encoder):
            for parameter in network.parameters():
                parameter += 0.03 * torch.randn_like(parameter) * parameter.requires_grad
    return pipe


@torch.no_grad()
def test_two_chunks_equal_diffusers_frame_by_frame_vae(pipe):
    clips, latents = torch.randn(1, 3, 17, 16, 16), torch.randn(1, 8, 5, 2, 2)
    close = {"atol": 1e-4, "rtol": 1e-4}
    encoded, decoded = pipe.vae.encode(clips).latent_dist.mode(), pipe.vae.decode(latents).sample
    torch.testing.assert_close(vae.encode_at_once(pipe.vae, clips), encoded, **close)
    torch.testing.assert_close(vae.decode_at_once(pipe.vae, latents).clamp(-1, 1), decoded, **close)


@torch.no_grad()
@pytest.mark.parametrize("text_length", [8, 512])
def test_the_training_forward_equals_diffusers(pipe, text_length):
    prompts, latents = ["a red circle moving up", "a square"], torch.randn(2, 8, 2, 3, 4)
    timesteps = torch.tensor([990.0, 120.0])
    embeddings, _ = pipe.encode_prompt(prompts, None, False, max_sequence_length=text_length)
    expected = pipe.transformer(latents, timesteps, embeddings).sample

    tokens = pipe.tokenizer(prompts, padding="max_length", max_length=8, return_tensors="pt").input_ids
    bias = torch.tensor([[1.0] * 7 + [text_length - 7]] * 2).log()
    text = embed_tokens(pipe.text_encoder, tokens)
    velocity, _ = predict(pipe.transformer, latents, timesteps, text, bias, torch.float32)
    torch.testing.assert_close(velocity, expected, atol=1e-4, rtol=1e-4)


def test_targets_show_the_prompt_and_are_the_clean_clip_at_low_noise():
    painter, tokenizer = Painter(64, 9), build_tokenizer()
    batches = Batches(painter, tokenizer, 256)
    batch = batches.draw()
    clean = batch.noisy - batch.sigmas.view(-1, 1, 1, 1, 1) * batch.velocity
    complete = batch.tokens[:, :3].all(1)
    assert 0.6 < complete.float().mean() < 0.95
    quiet = (complete & (batch.sigmas < 0.15)).nonzero().flatten()
    assert len(quiet) > 3
    for index in quiet:
        label = torch.tensor([PROMPTS.index(tuple(tokenizer.convert_ids_to_tokens(batch.tokens[index, :3])))])
        midpoint = 0.5 + (batch.path_coordinates - batch.shape_coordinates)[index, :1, :2] / 2
        expected = LatentCode()(painter(label, midpoint)[:, :, ::4])[0]
        torch.testing.assert_close(clean[index], expected, atol=0.1, rtol=0)


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("stage", [vae, transformer])
def test_a_step_reaches_every_parameter_without_the_host(pipe, stage, monkeypatch):
    def one_step(losses, optimizer, budget):
        optimizer.zero_grad()
        with OperatorLog() as log:
            sum(losses().values()).backward()
        assert all(parameter.grad.isfinite().all() for parameter in optimizer.parameters)
        return log.names

    monkeypatch.setattr(stage, "train", one_step)
    arguments = Painter(16, 5), Budget(1, 2, 0)
    names = vae.train_vae(pipe.vae, *arguments) if stage is vae else stage.train_transformer(pipe, *arguments)
    assert "randn_like" in names
    assert not names & {"_local_scalar_dense", "item", "is_nonzero", "lift_fresh", "nonzero", "equal"}


@pytest.mark.parametrize("device", DEVICES)
def test_the_loop_fits_a_linear_map(device, monkeypatch):
    ticks = iter(range(1000))
    monkeypatch.setattr("demo.training.monotonic", lambda: next(ticks))
    teacher, student = (torch.nn.Linear(8, 16, device=device) for _ in range(2))

    def losses():
        inputs = torch.randn(32, 8, device=device)
        return {"error": (student(inputs) - teacher(inputs).detach()).square().mean()}

    figures = train(losses, MuonWithAdam(list(student.parameters()), [student.weight]), Budget(60, 32, 0.03))
    assert figures["steps"] == 300
    torch.testing.assert_close(student.state_dict(), teacher.state_dict(), atol=0.01, rtol=0)


def test_a_loss_that_is_not_finite_stops_the_loop():
    layer = torch.nn.Linear(2, 2)
    optimizer = MuonWithAdam(list(layer.parameters()), [layer.weight])
    with pytest.raises(FloatingPointError, match="not finite at step 5"):
        train(lambda: {"error": layer(torch.ones(2)).sum() * torch.nan}, optimizer, Budget(60, 1, 0.01))
