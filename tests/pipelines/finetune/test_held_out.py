"""The comparison of sparse with dense that a run ends with."""

import statistics

import pytest
import torch

from tests.pipelines.finetune.runs import assert_same_run, metrics
from vsa_pipelines import load_pipeline
from vsa_pipelines.finetune import held_out
from vsa_pipelines.finetune.held_out import Gain


@pytest.fixture
def options(runs):
    (runs.folder / "list.txt").write_text("ant\nbee\ncat\ndog\n")
    recipe = "--sampling-steps 2 --sampler euler --guidance 1 --samples-per-prompt 2 --height 32 --width 512"
    return f"--prompt-file {runs.folder}/list.txt {recipe} --steps 2"


def test_the_figures_are_those_of_generating_a_prompt_that_was_never_trained_on(runs, options, monkeypatch):
    datasets, find = [], held_out.held_out_examples
    monkeypatch.setattr(held_out, "held_out_examples", lambda x: datasets.append(x) or find(x))
    output = runs.train(options)
    (prompt,) = {example.captions[0] for example in datasets[0].validation}
    assert len(datasets[0].examples) == 6 and (prompt,) not in {x.captions for x in datasets[0].examples}

    def videos(adapter=None, **settings):
        pipe = load_pipeline(runs.model, adapter=adapter, sampler="euler", device="cpu", **settings)
        seeds = [torch.Generator().manual_seed(2**63 + number) for number in range(4)]
        call = {
            "height": 32,
            "width": 512,
            "num_inference_steps": 2,
            "guidance_scale": 1,
            "output_type": "pt",
        }
        return (255 * pipe([prompt] * 4, generator=seeds, **call).frames).round()

    dense = videos(sparsity=0)
    before, after = (
        10 * (255**2 / (sparse - dense).square().flatten(1).mean(1)).log10()
        for sparse in (videos(sparsity=0.5, dense_fraction=0), videos(output))
    )
    found = [metrics(output, name)[0] for name in ("psnr_before", "psnr", "psnr_gain_error")]
    assert found == pytest.approx(
        torch.stack([before.mean(), after.mean(), (after - before).std() / 2]).tolist(), abs=0.1
    )
    assert "in 4 videos of held-out prompts" in runs.said and "Training gained nothing" in runs.said


def test_a_resumed_run_compares_with_its_start_and_comparing_disturbs_nothing(runs, options):
    options += " --width 64"
    unbroken = runs.train(f"{options} --mode vsa --ramp-fraction 0", "unbroken")
    runs.train(f"{options} --mode vsa --ramp-fraction 0 --steps 1")
    resumed = runs.train(f"{options} --resume")
    assert [metrics(resumed, name)[-1] for name in ("psnr_before", "psnr")] == [
        metrics(unbroken, name)[-1] for name in ("psnr_before", "psnr")
    ]
    plain = runs.train(
        f"{options} --mode vsa --ramp-fraction 0 --validate-every 0 --validation-clips 1", "plain"
    )
    assert_same_run(plain, unbroken)


def test_a_run_with_no_prompt_to_spare_says_so(runs):
    assert not metrics(runs.train(f"--steps 1 --validation-data {runs.data}"), "psnr")
    assert "No prompt was held out" in runs.said


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ([3, 4, 5, 4], "nearer"),
        ([9, -3, 4, -2], "gained nothing that"),
        ([-3, -4, -5, -4], "now further"),
        ([0] * 4, "gained nothing that"),
    ],
)
def test_the_verdict_goes_by_the_error_of_the_pairs(gains, verdict):
    before = [20, 30, 40, 50]
    gain = Gain.of(before, [early + change for early, change in zip(before, gains, strict=True)])
    assert gain.standard_error == statistics.stdev(gains) / 2 and verdict in str(gain)
