import json
import shlex
from dataclasses import replace

import pytest
import torch
from transformers import TopPLogitsWarper

from studies import exhibits, runs
from studies.__main__ import SHOWN, exhibit, page_of
from studies.enumerated import models, task, top_p
from studies.enumerated.tree import Tree
from studies.plan import OUT, STUDIES
from studies.tables import percent

PROMPTS = ["127", "080", "219"]


@pytest.mark.parametrize("name", SHOWN)
def test_the_docs_show_what_the_kept_results_give(name, tmp_path):
    page, text = tmp_path / "page.md", page_of(name).read_text(encoding="utf-8")
    page.write_text(text.replace(f"<!-- {name}: start -->", f"<!-- {name}: start --> outdated"), encoding="utf-8")
    exhibit(name).publish(name, page)
    assert page.read_text(encoding="utf-8") == text
    assert (tmp_path / "figures" / f"study-{name}.png").exists() == (f"study-{name}.png" in text)


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_the_command_on_the_page_is_the_one_that_runs(study):
    shown = shlex.split(exhibits.command(study).replace("\\\n", ""))
    assert shown == ["rollgrad", "sweep", study.source, *study.overrides(OUT)]


def test_a_study_keeps_what_its_sweep_logged(llama, tmp_path):
    data, reward = [{"prompt": "a cat"}, {"prompt": "why"}], {"function": "regex", "args": {"pattern": "[a-h]"}}
    keys = {"model": {"name": str(llama), "dtype": "float32"}, "data": {"train": data, "eval": data}, "steps": 2}
    (source := tmp_path / "tiny.yaml").write_text(
        json.dumps(keys | {"rewards": [reward], "sampling": {"max_new_tokens": 4}})
    )
    records = [*runs.sweep(replace(STUDIES["reuse"], source=str(source), seeds=2), tmp_path)]
    assert [(each["arm"], each["seed"]) for each in records[1:3]] == [("one update", 1), ("4 mini-batches", 0)]
    folder = tmp_path / "top-p" / "update.minibatches=4+seed=0"
    logged = json.loads((folder / "eval.jsonl").read_text())
    assert 0 < logged["pass@1"] == pytest.approx(sum(records[2]["successes"]) / 32)
    assert sum(records[2]["distinct"]) / 2 == logged["completion/distinct_right"]
    entropies = [json.loads(line)["entropy"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert records[2]["curves"]["entropy"] == pytest.approx(entropies, rel=1e-3)


def test_a_right_answer_has_the_sum_and_lacks_the_digit():
    assert task.right_answers(["127"])[0, [345, 660, 723, 344]].tolist() == [True, True, False, False]


@pytest.mark.parametrize("mass", [1.0, 0.8])
@torch.no_grad()
def test_enumeration_agrees_with_one_row_for_each_completion(mass):
    model = models.untrained().eval()
    rows = task.ids([prompt + completion for prompt in PROMPTS for completion in task.TRIPLES])
    logprobs = TopPLogitsWarper(mass)(None, model(rows).logits[:, 2:5].flatten(0, 1).double()).log_softmax(-1)
    plain = logprobs.gather(1, rows[:, 3:].reshape(-1, 1)).view(3, -1, 3).sum(2).exp()
    torch.testing.assert_close(Tree.of(model, PROMPTS).filtered(mass).completions(), plain, rtol=1e-4, atol=1e-9)


def test_only_the_sampled_view_gives_the_true_gradient_under_top_p():
    (found,) = top_p.measure([0.7], draws=1, prompts=3, steps=5)
    assert found["sampled"]["error"] < 1e-4 and found["tempered"]["error"] > 1e-2


def test_a_spread_is_the_sample_standard_deviation():
    assert percent([0.1, 0.2, 0.3]) == "20.0 ± 10.0"
