"""Each row of docs/troubleshooting.md: its symptom is provoked, and its cure followed, on resume where it can be."""

import asyncio
import faulthandler
import logging
import multiprocessing
import os
import re
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest import mock

import pytest
import torch

import rollgrad
from rollgrad import UserError
from rollgrad.config import parse_keywords, resolve
from rollgrad.errors import UserCodeError
from rollgrad.models.spec import model_spec
from rollgrad.native.library import library
from rollgrad.preflight.memory import estimate
from rollgrad.run.trainer import Trainer
from tests.plain import tiny
from tests.plain.forked_ranks import on_two_ranks
from tests.plain.memory_limit import memory_for
from tests.plain.run_folders import OnCall, checkpoints, fail, rows

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
TESTS = Path(__file__).parents[1]

WARNING = "advice/test_diagnostics.py::test_a_warnings_cure_ends_it_in_a_real_run"
ON_RESUME = "advice/test_runs.py::test_a_key_that_is_advised_in_the_middle_of_a_run_takes_effect_on_resume"
NO_RESUME = "advice/test_runs.py::test_a_run_that_does_not_resume_does_once_the_advice_is_followed"
TEMPLATE = "advice/test_chat_templates.py::test_the_cure_works"
RUNS = "regressions/test_runs.py::"
# The start of each row of the page, and the tests in other files that follow its cure. `follows` adds those here.
FOLLOWED = {
    "`reward/flat_groups`": [WARNING, ON_RESUME],
    "`completion/truncated`": [WARNING, ON_RESUME],
    "`reward/unscored`": [WARNING],
    "`reward/timeouts`": [WARNING, RUNS + "test_a_reward_timeout_takes_effect_on_resume_and_is_logged"],
    '"the prompt ends with': [TEMPLATE],
    '"the chat template leaves out': [TEMPLATE],
    "every reply is a thought": [ON_RESUME, "regressions/test_chat_templates.py::test_thinking_can_be_turned_off"],
    '"the chat template does not read': [TEMPLATE],
    "entropy falls": [WARNING, ON_RESUME],
    "`mismatch/mean_abs`": [WARNING, ON_RESUME],
    "`update/skipped`": [
        "advice/test_runs.py::test_a_gradient_that_stays_not_finite_is_cured_by_smaller_rewards",
        "advice/test_runs.py::test_weights_without_a_gradient_leave_an_older_checkpoint_to_go_back_to",
    ],
    'a warning that the model "takes': ["models/test_families.py::test_the_update_is_that_of_the_models_own_forward"],
    '"The update ... overflowed': [RUNS + "test_weights_that_are_not_finite_are_never_saved_and_a_lower_rate_goes_on"],
    '"No space left': [
        RUNS + "test_a_full_disk_while_writing_the_model_is_a_message_with_the_path",
        "storage/test_resuming.py::test_a_full_disk_at_any_write_of_a_save_leaves_the_last_checkpoint_good",
    ],
    '"That is another experiment': [NO_RESUME],
    "`time/wait`": ["rollouts/test_pace.py::test_waiting_is_logged_and_its_warning_names_the_cure"],
    "a sandbox or server": [
        "rollouts/test_pace.py::test_a_failed_call_is_retried_and_then_stops_the_run_or_is_left_unscored"
    ],
    '"another run': ["advice/test_runs.py::test_a_run_goes_on_when_the_other_has_ended_or_with_more_steps"],
    "a warning that a checkpoint": [RUNS + "test_a_damaged_checkpoint_is_noticed_and_the_one_before_is_used"],
    '"There is no checkpoint before': [NO_RESUME],
    'a log "is damaged': [NO_RESUME],
    "a model needs `trust_remote_code`": ["advice/test_models.py::own_code"],
}


def follows(*starts):
    def register(test):
        for start in starts:
            FOLLOWED.setdefault(start, []).append(f"advice/test_troubleshooting.py::{test.__name__}")
        return test

    return register


def test_each_row_of_the_page_has_a_test():
    page = (TESTS.parent / "docs" / "troubleshooting.md").read_text()
    symptoms = re.findall(r"^\| (?!(?:symptom|message|---) \|)(.*?) \|", page, re.MULTILINE)
    starts = [next(filter(symptom.startswith, FOLLOWED), symptom) for symptom in symptoms]
    assert sorted(starts) == sorted(FOLLOWED)
    for file, name in (test.split("::") for tests in FOLLOWED.values() for test in tests):
        assert f"\ndef {name}(" in (TESTS / file).read_text()


@pytest.fixture
def train(keys):
    """Trains or resumes one run, and returns all its steps' metrics. Keys stay in force for later calls."""
    keys |= {"data": {"train": keys["data"]}}
    in_force = {}

    def train(steps, changes=()):
        in_force.update(changes)
        return rollgrad.train(keys, progress=False, steps=steps, **in_force).metrics

    return train


@pytest.fixture
def reward_file(tmp_path):
    file = tmp_path / "mine.py"

    def write(score, **settings):
        file.write_text(f"import os\ndef score(completions, prompts):\n    return [{score} for c in completions]\n")
        return {"rewards": [{"function": f"{file}:score", **settings}]}

    return write


def last(metrics, key, steps=3):
    return fmean(row[key] for row in metrics[-steps:])


def vowel(completions, **_):
    return [float(text[:1] in tuple("aeiou")) for text in completions]


def bonus(completions, **_):
    return [float(text[:1] in tuple("bcdfg")) for text in completions]


def weighted(weight):
    return {"rewards": [vowel, {"function": bonus, "weight": weight}]}


ONE_TOKEN = {"sampling.max_new_tokens": 1, "rollout.prompts": 2, "rollout.group_size": 16, "update.lr": 5e-3}


@follows("the reward never varies")
def test_a_reward_that_takes_messages_for_text_is_mended_on_resume(train, reward_file, keys, caplog):
    train(1, reward_file("'e' in c") | {"data.chat": True, "log.samples": 12})
    assert "the reward never varies" in caplog.text
    assert any("e" in sample["tokens"] and sample["reward"] == 0 for sample in rows(keys["out"], "samples.jsonl"))
    assert train(2, reward_file("'e' in c[0]['content']"))[-1]["reward/std"] > 0


@follows("the reward varies but")
def test_a_higher_learning_rate_makes_the_reward_rise(train):
    assert last(train(8, ONE_TOKEN | {"rewards": [vowel], "update.lr": 1e-6}), "reward/mean") < 0.3
    assert last(train(16, {"update.lr": 1e-2}), "reward/mean") > 0.6


@follows("learning starts later in bfloat16")
@pytest.mark.parametrize(("steps", "cure"), [(8, {}), (3, {"model.dtype": "float32"})], ids=["steps", "float32"])
def test_updates_below_a_bfloat16_rounding_step_show_later_or_in_float32(train, tmp_path, steps, cure):
    model = tiny.model("llama")
    for weight in model.parameters():  # half a rounding step is then 2**-11 or more for each
        weight.data = (weight.sign() * weight.abs().clamp(min=0.13)).bfloat16().float()
    # Embeddings and norms are not rounded. Their update flips roundings of activations, for a KL of about 5e-5 that
    # depends on the CPU. So the learning rate is as near to half a rounding step as is safe.
    changes = {"model.name": tiny.save(tmp_path / "rounded", model), "model.dtype": "bfloat16", "update.lr": 4e-4}
    changes |= {"objective.anchors.start": {"coef": 0, "estimator": "exact"}, "sampling.max_new_tokens": 4}
    before = train(2, changes)[-1]["kl/start"]
    after = train(steps, cure)[-1]["kl/start"]
    assert before < after / 10


@follows("`reward/crashes`", "a reward's \"process died")
def test_a_reward_that_crashes_is_mended_on_resume(train, reward_file, keys, caplog):
    def crashing(condition):
        return reward_file(f"os._exit(1) if {condition} else len(c)", timeout=60, workers=1)

    every_row = {"rollout.prompts": 5, "rollout.group_size": 2}
    assert train(1, crashing("prompts == ['why']") | every_row)[-1]["reward/crashes"] == 2
    assert "first on row 3" in caplog.text
    with pytest.raises(UserCodeError, match=r"process died on \d+ completions in a row"):
        train(2, crashing(True))
    assert [row["reward/unscored"] for row in train(2, crashing(False))] == [2, 0]


@follows("a segmentation fault")
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_timeout_keeps_a_segmentation_fault_from_ending_the_run(train):
    def faulty(completions, prompts):
        if "why" in prompts:
            faulthandler.disable()
            signal.raise_signal(signal.SIGSEGV)
        return tiny.vowels(completions)

    changes = {"rollout.prompts": 5, "rollout.group_size": 2, "rewards": [faulty]}
    trainer = multiprocessing.get_context("fork").Process(target=train, args=(1, changes))
    trainer.start()
    trainer.join(300)
    assert trainer.exitcode == -signal.SIGSEGV
    (step,) = train(1, changes | {"rewards": [{"function": faulty, "timeout": 60, "workers": 1}]})
    assert step["reward/crashes"] == 2 and step["update/tokens"] > 0


@follows('a reward or environment "raised')
def test_a_reward_that_raises_loses_no_step(train, keys):
    with pytest.raises(UserCodeError, match="raised ConnectionError"):
        train(3, {"rewards": [OnCall(2, fail)]})
    assert checkpoints(keys["out"]) == [1]
    assert [row["step"] for row in train(3, {"rewards": [OnCall()]})] == [1, 2, 3]


@follows('one reward "never moved')
def test_a_reward_that_a_bonus_leaves_behind_rises_once_the_bonus_weighs_less(train, caplog):
    hacked = train(12, ONE_TOKEN | weighted(2))
    assert re.search("the reward vowel has not improved.*Lower the `weight`", caplog.text)
    cured = train(30, weighted(0))
    assert last(hacked, "reward/vowel/mean") < 0.2 and last(cured, "reward/vowel/mean") > 0.5


@follows("pass@k is high")
@pytest.mark.parametrize("cure", [{"eval.rewards": [vowel]}, {"eval.threshold": 0.5}])
def test_a_bonus_no_longer_passes_once_success_is_defined(train, keys, caplog, cure):
    def always(completions):
        return [0.5] * len(completions)

    train(1, ONE_TOKEN | {"rewards": [vowel, always], "data.eval": ["so", "there"], "eval.samples": 16})
    assert "in eval.rewards, or set eval.threshold" in caplog.text
    caplog.clear()
    train(2, cure)
    *_, before, after = rows(keys["out"], "eval.jsonl")
    samples = rows(keys["out"], "eval_samples/step-000002.jsonl")
    assert before["pass@1"] == 1 > after["pass@1"] == fmean(vowel([each["completion"] for each in samples])) > 0
    assert "eval.threshold" not in caplog.text


@follows("the reward rises, but")
def test_a_kl_penalty_added_on_resume_pulls_a_hacking_policy_back(train):
    drifted = train(6, ONE_TOKEN | {"objective.anchors.start.estimator": "exact", "rewards": [bonus]})
    assert train(18, {"objective.anchors.start.coef": 5})[-1]["kl/start"] < drifted[-1]["kl/start"] / 2


@follows("held-out results have fallen")
@pytest.mark.parametrize(
    ("steps", "cure"), [(1, {}), (10, {"update.lr": 1e-5}), (10, None)], ids=["steps", "lr", "branch"]
)
def test_an_earlier_checkpoint_brings_back_held_out_results(train, keys, caplog, steps, cure):
    held_out = {"data.eval": [f"so {letter}" for letter in "abcdefghijklmnop"], "eval.rewards": [vowel]}
    train(1, ONE_TOKEN | held_out | {"rewards": [bonus], "eval.samples": 16, "update.lr": 1e-5})
    train(10, {"update.lr": 2e-2})
    out, (_, best, fallen) = Path(keys["out"]), rows(keys["out"], "eval.jsonl")
    assert "The model is getting worse" in caplog.text and checkpoints(out) == [1, 10]
    if cure is None:
        cure = {"update.lr": 1e-5, "branch_from": out / "checkpoints" / "step-000001", "out": (out := out / "branch")}
    else:
        shutil.rmtree(out / "checkpoints" / "step-000010"), shutil.rmtree(out / "model")
    assert len(train(steps, cure)) == steps
    assert rows(out, "eval.jsonl")[-1]["pass@1"] > 0.7 * best["pass@1"] > 2 * fallen["pass@1"]
    assert (out / "model" / "model.safetensors").exists()


@follows("the `clip/` fractions")
@pytest.mark.parametrize("key", ["update.epochs", "update.minibatches"])
def test_fewer_updates_for_each_rollout_clip_less(train, key):
    train(1, {key: 12, "update.lr": 1e-2})
    many, few = (sum(x for name, x in row.items() if name.startswith("clip/")) for row in train(2, {key: 2}))
    assert many > 0.1 and few < many * 0.8


MEMORY = 15_000  # room for about a dozen tokens
# No completion stops early, or skips its backward pass.
EVEN = {"data.train": ["a"], "rollout.prompts": 1, "sampling.top_k": 2, "objective.entropy_bonus": 0.01}
MANY = EVEN | {"rollout.group_size": 16, "sampling.max_new_tokens": 3}
LONG = EVEN | {"rollout.group_size": 2, "sampling.max_new_tokens": 16}


@follows("a warning that a micro-batch")
def test_the_micro_batch_size_in_the_warning_ends_the_retries(train, caplog):
    with memory_for(MEMORY):
        train(1, MANY)
        size = re.findall(r"starts over with update\.micro_batch_tokens=(\d+)", caplog.text)[-1]
        caplog.clear()
        train(2, {"update.micro_batch_tokens": int(size)})
    assert "out of memory" not in caplog.text


@follows('"A micro-batch')
def test_on_two_ranks_the_micro_batch_size_in_the_error_lets_the_run_go_on(train, tmp_path):
    train(1, MANY)

    def work():
        with memory_for(MEMORY):
            with pytest.raises(UserError, match=r"Set update\.micro_batch_tokens=\d+") as error:
                train(2)
            size = re.search(r"tokens=(\d+)", str(error.value))[1]
            assert len(train(2, {"update.micro_batch_tokens": int(size)})) == 2

    on_two_ranks(work, tmp_path)


@follows('"One sequence')
@pytest.mark.parametrize("cure", [{"model.activation_checkpointing": True}, {"sampling.max_new_tokens": 8}])
def test_a_sequence_that_does_not_fit_does_after_the_cure(train, cure):
    train(1, LONG)
    with memory_for(MEMORY):
        with pytest.raises(UserError, match=f"One sequence .* does not fit.*{next(iter(cure))}"):
            train(2, off := {"model.activation_checkpointing": False})
        assert len(train(2, off | cure)) == 2


@follows('"One sequence')
def test_a_sequence_that_does_not_fit_does_on_two_context_ranks(train, tmp_path):
    train(1, LONG)

    def work():
        with memory_for(MEMORY):
            assert len(train(2, {"parallel.context": 2, "update.micro_batch_tokens": 1})) == 2

    on_two_ranks(work, tmp_path)


@follows('"One sequence')
def test_lora_for_a_sequence_that_does_not_fit_is_a_new_run(train, tmp_path):
    train(1, LONG)
    with memory_for(MEMORY):
        with pytest.raises(UserError, match=r"model\.lora=\{\} with another out"):
            train(2, off := {"model.activation_checkpointing": False})
        cure = {"model.lora": {"rank": 1, "targets": ["down_proj"]}, "out": tmp_path / "new"}
        assert len(train(1, off | cure)) == 1


@follows("the process is `Killed`")
@pytest.mark.parametrize("cure", [{"update.micro_batch_tokens": 64}, {"rollout.cache_gb": 1e-3}])
def test_smaller_batches_lower_the_estimate_and_the_run_resumes(train, keys, llama, cure):
    def needs(changes):
        large = {"rollout.group_size": 64, "sampling.max_new_tokens": 100}
        config = resolve([parse_keywords(keys | large | changes)])
        memory = estimate(config, model_spec(llama, "", False, None), 10, torch.device("cpu"), torch.float32, 1)
        return sum(memory.sampling.values()) + sum(memory.learning.values())

    assert needs(cure) < needs({})
    assert len(train(1, ONE_TOKEN)) < len(train(2, cure))


@follows("`time/reward`")
def test_a_timeout_or_async_scores_completions_at_the_same_time(train):
    """Each score waits for another, so a reward that gave them one by one would never return."""
    barrier = multiprocessing.Barrier(2)

    def judge(completions):
        return [barrier.wait() for _ in completions]

    train(1, {"rollout.prompts": 1, "rollout.group_size": 2, "rewards": [{"function": judge, "timeout": 60}]})

    async def judge(completions):
        together = asyncio.Barrier(2)
        return await asyncio.gather(*(together.wait() for _ in completions))

    assert [row["reward/mean"] for row in train(2, {"rewards": [judge]})] == [0.5, 0.5]


class Hangs:
    """A reward and an environment that hang while `on`, as the user presses Ctrl-C so many times."""

    on, presses = False, 0

    def __call__(self, completions):
        self.step("")
        return tiny.vowels(completions)

    def reset(self):
        pass

    def step(self, reply):
        if Hangs.on:
            for _ in range(Hangs.presses):
                signal.raise_signal(signal.SIGINT)
            time.sleep(600)
        return "", len(reply), True


@follows("a step never finishes")
@pytest.mark.parametrize(
    ("hanging", "cure", "counted"),
    [
        ({"rewards": [Hangs()]}, {"rewards": [{"function": Hangs(), "timeout": 0.1}]}, "reward/timeouts"),
        ({"environment.function": Hangs}, {"environment.timeout": 0.1}, "environment/timeouts"),
    ],
    ids=["reward", "environment"],
)
def test_a_step_that_hangs_is_stopped_and_goes_on_with_a_timeout(train, keys, monkeypatch, hanging, cure, counted):
    def hang(trainer):
        Hangs.on = trainer.step == 1
        return collect(trainer)

    collect = Trainer.collect
    monkeypatch.setattr(Trainer, "collect", hang)
    Hangs.presses = 2
    with pytest.raises(KeyboardInterrupt):
        train(2, hanging | {"rollout.prompts": 1, "rollout.group_size": 2})
    assert checkpoints(keys["out"]) == [1]
    Hangs.presses = 0
    assert train(2, cure)[-1][counted] == 2


@follows('"The CPU kernels')
def test_the_kernels_load_once_cxx_names_a_compiler(monkeypatch, tmp_path, caplog):
    if library() is None:
        pytest.skip("needs a C++ compiler")
    compiler = os.environ.get("CXX", "c++")
    monkeypatch.setenv("CXX", str(tmp_path / "none"))
    with caplog.at_level(logging.INFO, "rollgrad"):
        assert library.__wrapped__() is None and "need a C++ compiler" in caplog.text
    monkeypatch.setenv("CXX", compiler)
    assert library.__wrapped__() is not None


@follows("bfloat16 is slower")
def test_auto_is_float32_on_a_cpu_that_emulates_bfloat16(train, tmp_path):
    emulating = dict.fromkeys(["_is_avx512_bf16_supported", "_is_amx_tile_supported"], lambda: False)
    with mock.patch.multiple(torch.cpu, **emulating):
        emulated, auto, float32 = (
            train(1, ONE_TOKEN | {"model.dtype": dtype, "out": tmp_path / dtype})[0]["entropy"]
            for dtype in ("bfloat16", "auto", "float32")
        )
    assert emulated != auto == float32


@follows("two runs on one machine")
def test_a_run_keeps_to_the_threads_that_torch_read_from_omp_num_threads(train, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    threads = {"rewards": [lambda completions: [torch.get_num_threads()] * len(completions)]}
    assert train(1, ONE_TOKEN | threads)[0]["reward/mean"] == 3


@follows('"Nothing was trained')
def test_a_finished_run_trains_with_more_steps_or_in_another_out(train, tmp_path, caplog):
    train(1), train(1)
    assert re.search("Nothing was trained.*Set another out to train anew, or raise steps", caplog.text)
    caplog.clear()
    assert len(train(2)) == 2 and len(train(1, {"out": tmp_path / "new"})) == 1
    assert "Nothing was trained" not in caplog.text
