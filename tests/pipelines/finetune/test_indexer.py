import pytest
import torch

from tests.models import cases
from tests.models.cases import indexer_parameters
from tests.oracle import relative_error
from tests.pipelines.finetune.runs import assert_same_run, metrics, weights, write_model
from tests.tiny import tiny_wan_transformer
from vsa_backend import apply_vsa
from vsa_backend.models import settings_of
from vsa_backend.models.watching import watch_layers
from vsa_pipelines import load_pipeline
from vsa_pipelines.finetune.losses import layer_loss


def test_the_loss_and_its_gradient_are_those_of_kl_to_dense_attention():
    model, inputs = cases.make("hunyuan")
    apply_vsa(model, mode="pooled")
    cases.train_indexers(model)
    views = []
    with watch_layers(model, lambda _, view: views.append(view)):
        cases.run(model, inputs)
    view, indexer = views[0], views[0].attn.vsa_indexer

    t, h, w = torch.meshgrid(*(torch.arange(size) // 4 for size in cases.GRID), indexing="ij")
    members = torch.nn.functional.one_hot((6 * t + 3 * h + w).flatten()).float()  # [video tokens, tiles]
    logits = torch.einsum("bihd,bjhd->bhij", view.inputs.q, view.inputs.k) * view.inputs.q.shape[-1] ** -0.5
    logits[..., len(members) :].masked_fill_(~view.inputs.text_mask[:, None, None], -torch.inf)
    mass = members.T @ logits.softmax(-1)[..., : len(members), : len(members)] @ members
    mass = mass / mass.sum(-1, keepdim=True)
    rows = (mass * (mass.log() - indexer.scores(*view.means, cases.GRID).log_softmax(-1))).sum(-1)
    want, got = (rows @ members.T).mean(), layer_loss(view)

    assert relative_error(got, want) < 1e-5
    gradients = (torch.autograd.grad(3 * loss, list(indexer.parameters())) for loss in (got, want))
    assert max(map(relative_error, *gradients)) < 1e-4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_prompts_train_only_the_indexers_and_the_loss_falls(runs, device):
    model = write_model(runs.folder / "model", attention_head_dim=64, num_layers=1)
    sharp = tiny_wan_transformer(attention_head_dim=64, num_layers=1)
    torch.nn.init.constant_(
        sharp.blocks[0].attn1.norm_q.weight, 8
    )  # or the means would leave nothing to learn
    sharp.save_pretrained(model / "transformer")
    (runs.folder / "prompts.txt").write_text("ant\nbee\n")
    output = runs.train(
        f"--model {model} --train indexer --prompt-file {runs.folder}/prompts.txt --steps 80 --batch-size 4 "
        f"--device {device} --mixed-precision bf16 --sample-every 80"
    )
    losses = metrics(output)
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5])
    assert set(metrics(output, "sparsity")) == {0.5}
    assert all(".vsa_indexer." in name for name in weights(output))
    pipe = load_pipeline(model, adapter=output, device="cpu")
    assert pipe.transformer.blocks[0].attn1.vsa_indexer.to_weights.any()
    assert (settings_of(pipe).mode, settings_of(pipe).dense_fraction) == ("pooled", 0.2)


def test_a_resumed_run_equals_an_unbroken_one(runs):
    runs.train("--train indexer --steps 2")
    assert_same_run(runs.train("--train indexer", "unbroken"), runs.train("--train indexer --resume"))


def test_indexers_join_an_adapter_and_leave_it_as_it_was(runs):
    adapter = runs.train("--steps 2", "adapter")
    output = runs.train(f"--train indexer --adapter {adapter} --steps 2")
    before, after = weights(adapter), weights(output)
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)
    pipe = load_pipeline(runs.model, adapter=output, device="cpu")
    assert settings_of(pipe).mode == "vsa"
    assert len(indexer_parameters(pipe.transformer)) == len(after) - len(before) > 0
    assert "--adapter has changed" in runs.refusal(
        f"--train indexer --resume --adapter {runs.train('--seed 1', 'other')}"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--train indexer --loss distill", "Leave out --loss"),
        ("--train indexer --mode grouped", "and --mode"),
        ("--train indexer --adapter nowhere", "there is no adapter"),
    ],
)
def test_mistakes_are_named(runs, options, message):
    assert message in runs.refusal(options)


def test_fsdp_is_refused(runs, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_VERSION", "2")
    assert "use DDP" in runs.refusal("--train indexer")
