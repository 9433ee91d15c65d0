"""Each cure that a message about the configuration, a sweep or a rollouts file names is followed, and works."""

import re
from pathlib import Path

import pytest

import rollgrad
from rollgrad import UserError
from rollgrad.config import parse_override
from rollgrad.config.validation_errors import _OTHER_TRAINERS_KEYS
from rollgrad.engines.replay import Replay
from rollgrad.preflight.checks import check_for_evaluation, check_for_training, checked_samples_file
from rollgrad.recipes import configure
from rollgrad.sweep import run_sweep
from rollgrad.sweep.plan import assign_folders, plan
from tests.plain import tiny
from tests.plain.replaying import line, write_lines

BASE = {"model": "m", "data": "d.jsonl", "rewards": ["f"]}
VLLM, URL = "rollout.engine=vllm rollout.vllm", "rollout.vllm.urls=http://127.0.0.1:1"
SIX_KEYS = ("seed", "steps", "update.lr", "update.epochs", "sampling.top_k", "rollout.prompts")
ANCHOR, ADVANTAGE = "objective.anchors.a", "objective.advantage"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(overrides, source=BASE):
    config = configure(source, [parse_override(override) for override in overrides.split()])
    check_for_training(config)
    return config


def cured(mistake, cure):
    """The overrides after a cure, in which `-name` removes the one whose key ends with that name."""
    removed = tuple(word[1:] for word in cure.split() if word.startswith("-"))
    kept = [word for word in mistake.split() if not word.partition("=")[0].endswith(removed)]
    return " ".join(kept + [word for word in cure.split() if not word.startswith("-")])


# The mistake, the advice in its message, and each way to follow that, separated by |.
ERRORS = [
    ("steps", "Write key=value", "-steps steps=1"),
    ("sampling.temprature=1", "Did you mean sampling.temperature?", "-temprature sampling.temperature=1"),
    ("rewards.0.weight=2", "Give the whole list", "-weight rewards=[f,g]"),
    ("sampling.top_k=0", "null turns it off", "sampling.top_k=null"),
    ("update=3", "Write update.<key>=<value>", "update.epochs=3"),
    ("steps=2000000000", "the limit is 1,000,000,000. Lower it", "steps=1000000000"),
    ("update.lr=1e39", "limit of 3.4e+38. Use a smaller", "update.lr=3.4e38"),
    ("update.lr=1e-39", "limit of 1e-38. Use a larger", "update.lr=1e-38"),
    ("sampling.temperature=1e-21", "limit of 1e-20. Use a larger", "sampling.temperature=1e-20"),
    ("rollout.prompts=2000 rollout.group_size=1024", "1,048,576. Lower one of them", "rollout.prompts=1024"),
    ("sampling.temperature=0", "set eval.sampling.temperature=0", "-temperature eval.sampling.temperature=0"),
    ("update.value_lr=1", "Set algorithm=ppo or remove it", "algorithm=ppo|-value_lr"),
    ("data.train=null", "as in data.train=prompts.jsonl", "data.train=prompts.jsonl"),
    ("rewards=[]", "as in rewards=[reward.py:score]", "rewards=[reward.py:score]"),
    ("eval.rewards=[f]", "needs data.eval", "data.eval=e.jsonl"),
    ("eval.every=2", "needs data.eval", "data.eval=e.jsonl"),
    ("eval.k=[16]", "Raise eval.samples", "eval.samples=16"),
    ("rollout.group_size=1", "Use 2 or more, or algorithm=ppo", "rollout.group_size=2|algorithm=ppo"),
    (
        "algorithm=ppo rollout.group_size=1 rollout.resample=1",
        "Set it to 0, or raise rollout.group_size",
        "rollout.resample=0|rollout.group_size=2",
    ),
    ("update.minibatches=65", "the 64 completions of a step. Lower it", "update.minibatches=64"),
    ("rollout.engine=replay", "needs rollout.path", "rollout.path=r.jsonl"),
    ("rollout.path=r", "or to write one, remove it and set", "rollout.engine=replay|-path rollout.save=true"),
    ("rollout.vllm.retries=1", "Set rollout.engine=vllm, or remove it", "rollout.engine=vllm|-retries"),
    ("rollout.engine=vllm rollout.cache_gb=1", "its own flag", "-cache_gb rollout.vllm.args=--kv-cache-memory=1"),
    (f"{VLLM}.start=true {URL}", "Give one of the two", "-start|-urls"),
    (
        "rollout.engine=vllm data.eval=e.jsonl eval.sampling.temperature=3",
        "eval.sampling.temperature: vLLM takes no value above 2",
        "eval.sampling.temperature=2|rollout.engine=builtin",
    ),
    (f"{VLLM}.sleep=true {URL}", "Remove it, or remove `urls`", "-sleep|-urls"),
    (f"{VLLM}.sleep=true rollout.max_staleness=1", "cannot `sleep`. Remove one", "-sleep|-max_staleness"),
    (f"{VLLM}.servers=2 rollout.vllm.port=1", "Remove it, or set servers=1", "-port|rollout.vllm.servers=1"),
    (f"{VLLM}.start=false", "needs `urls`", URL),
    (f"{VLLM}.port=1 {URL}", "Remove it, or remove `urls`", "-port|-urls"),
    (f"{VLLM}.python=p rollout.vllm.command=c", "Give one of the two", "-python|-command"),
    (f"{VLLM}.args=[--port,1]", "Set `port`, not --port", "-args rollout.vllm.port=1"),
    (f"{VLLM}.urls=localhost", "such as http://127.0.0.1:8000", "rollout.vllm.urls=http://127.0.0.1:8000"),
    (f"{VLLM}.urls=[http://127.0.0.1:1,http://127.0.0.1:1/v1]", "Remove one", URL),
    (f"{ADVANTAGE}.function=f {ADVANTAGE}.scale=none", "Remove one of them", "-function|-scale"),
    (f"{ADVANTAGE}.function=f algorithm=rloo", "For no preset, set algorithm=null", "algorithm=null"),
    (f"{ADVANTAGE}.gamma=0.9", "Set baseline=gae or remove it", f"{ADVANTAGE}.baseline=gae|-gamma"),
    ("objective.correction.low=3", "Swap them", "objective.correction.low=2 objective.correction.high=3"),
    ("objective.correction.function=f objective.correction.low=1", "Remove one of them", "-function|-low"),
    ("objective.surrogate=sapo objective.dual_clip=3", "Remove one of them", "-surrogate|-dual_clip"),
    (f"{ANCHOR}.target=1 {ANCHOR}.coef=0", "Remove it or raise it", f"-coef|{ANCHOR}.coef=1"),
    ("objective.anchors.coef=1", "anchors: {start: {coef: ...}}", "-coef objective.anchors.start.coef=1"),
    ("objective.anchors.a/b={}", "Use letters, digits, _ and -", "-a/b objective.anchors.a-b_1={}"),
    (
        f"objective.views.kl_anchor=sampled {ANCHOR}.estimator=exact",
        "Set views.kl_policy=sampled too, or use k3",
        f"objective.views.kl_policy=sampled|{ANCHOR}.estimator=k3",
    ),
    ("data.train=[a[:1],b]", "Put quotes around", "-train data.train=['a.jsonl[:1]',b.jsonl]"),
    ("data.train=[*.jsonl]", "Put quotes around a glob", "-train data.train=['*.jsonl']"),
]


@pytest.mark.parametrize(("mistake", "advice", "cures"), ERRORS, ids=[row[0] for row in ERRORS])
def test_the_cure_for_an_error_works(mistake, advice, cures):
    with pytest.raises(UserError, match=re.escape(advice)):
        check(mistake)
    for cure in cures.split("|"):
        check(cured(mistake, cure))


@pytest.mark.parametrize(
    ("reward", "advice", "removed"),
    [
        ({"function": "f", "model": "m"}, "Give exactly one", "model"),
        ({"function": "f", "label": "good"}, "belongs to a reward model. Remove it", "label"),
        ({"model": "m", "timeout": 1}, "not a reward model. Remove it", "timeout"),
        ({"function": "f", "args": {"x": 1}, "columns": {"x": "y"}}, "Remove it from one", "args"),
        ({"function": "f", "workers": 2}, "or remove `workers`", "workers"),
    ],
)
def test_a_reward_is_accepted_without_the_key_that_was_named(reward, advice, removed):
    with pytest.raises(UserError, match=advice):
        check("", BASE | {"rewards": [reward]})
    check("", BASE | {"rewards": [{key: value for key, value in reward.items() if key != removed}]})


def test_several_values_for_a_key_are_sent_to_a_sweep_which_takes_them_outside_torchrun(monkeypatch):
    with pytest.raises(UserError, match="use rollgrad sweep"):
        check("seed=0,1")
    with monkeypatch.context() as torchrun, pytest.raises(UserError, match="Start it without"):
        torchrun.setenv("WORLD_SIZE", "2")
        run_sweep("quickstart", ["seed=0,1"])
    assert [run.config.seed for run in plan("quickstart", ["seed=0,1"])[1]] == [0, 1]


@pytest.mark.parametrize(
    "mistake",
    [
        "algorithm=cispo objective.clip_low=0.1",
        "algorithm=sapo objective.clip_high=0.1",
        f"algorithm=ppo {ADVANTAGE}.scale=none",
        "objective.views.kl_policy=raw",
        f"{ANCHOR}.coef=1 {ANCHOR}.horizon=5",
        f"{ANCHOR}.placement=reward {ANCHOR}.estimator=k2",
        "data.prompt_template=a{b} data.prompt_column=q",
        "eval.samples=4",
        "checkpoint.every=null checkpoint.keep=5",
        "algorithm=dapo rollout.engine=replay rollout.path=r rollout.max_staleness=1",
        "rollout.engine=replay rollout.path=r rewards=[] data.eval=e.jsonl",
        f"{VLLM}.nccl_host=127.0.0.2",
    ],
)
def test_a_key_with_no_effect_is_named_until_it_is_removed(mistake, caplog):
    key = mistake.split()[-1].partition("=")[0]
    check(mistake)
    check(cured(mistake, f"-{key}"))
    (warning,) = caplog.messages
    assert re.fullmatch(rf"{key} has no effect .*\. Remove it\.", warning)


@pytest.mark.parametrize(
    ("keys", "algorithm"),
    [({"objective.simko": None}, "simko"), ({"objective.train_truncated": True}, "dapo")],
)
def test_a_cancelled_preset_applies_once_the_key_is_added_or_removed(keys, algorithm, caplog):
    check(f"algorithm={algorithm}", BASE | keys)
    addition = re.search(r"Remove the key, or add (\S+)\.$", caplog.messages[0])[1]
    assert check(f"algorithm={algorithm} {addition}", BASE | keys) == check(f"algorithm={algorithm}")
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("key", _OTHER_TRAINERS_KEYS)
def test_the_key_that_is_suggested_for_another_trainers_exists(key):
    values = {"reward_funcs": "f", "gradient_checkpointing": "true", "target_modules": "q", "processing_class": "t"}
    values |= {"environment_factory": "game.py:Game", "peft_config": "{}", "adam_beta1": "[0,0]", "adam_beta2": "[0,0]"}
    value = (values | dict.fromkeys(["metric_for_best_model", "load_best_model_at_end"], "pass@1")).get(key, "2")
    with pytest.raises(UserError) as error:
        check(f"{key}={value}")
    check(f"data.eval=e.jsonl {re.search(r'Did you mean (.*)[?]', str(error.value))[1].replace('<name>', 'a')}={value}")


@pytest.mark.parametrize(
    ("text", "advice", "old", "new"),
    [
        ("model:\n\tname: m\n", "Indent with spaces", "\t", "  "),
        ("```\nmodel: m\n```\n", "Remove the ``` lines", "```\n", ""),
        ("model:\n  name:\xa0m\n  dtype: auto\n", "type an ordinary one", "\xa0", " "),
        ("model: m\ndata: *.jsonl\n", "Put quotes around a glob", "*.jsonl", "'*.jsonl'"),
        ("model: m\ndata: &a [*a]\n", "Flatten it", "&a [*a]", "[a]"),
        ("- model m\n", "lines of `key: value`", "- model", "model:"),
        ("steps: 1\n", "model.name is missing. Set it in the file", "steps", "model: m\nsteps"),
        ("model: <Llama, not stored>\n", "Set it, or use the program", "<Llama, not stored>", "m"),
    ],
)
def test_the_cure_for_a_file_works(text, advice, old, new):
    Path("c.yaml").write_text(text, "utf-8")
    with pytest.raises(UserError, match=re.escape(advice)):
        configure("c.yaml", [])
    Path("c.yaml").write_text(text.replace(old, new), "utf-8")
    configure("c.yaml", [])


def test_the_cures_for_ranks_and_evaluation_work(monkeypatch):
    with pytest.raises(UserError, match="--nproc-per-node 2"):
        check("parallel.tensor=2")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match=r"as in data\.eval=test\.jsonl"):
        check_for_evaluation(check("parallel.tensor=2"))
    check_for_evaluation(check("data.eval=test.jsonl"))
    Path("notes").write_text("mine")
    with pytest.raises(UserError, match="Name another file"):
        checked_samples_file("notes")
    assert checked_samples_file("samples")


def test_a_run_folder_given_as_the_config_names_what_to_give(keys):
    Path("d.jsonl").write_text('{"prompt": "why"}\n')
    keys |= {"data": {"train": "d.jsonl", "eval": "d.jsonl"}, "rewards": ["tests.plain.tiny:vowels"], "steps": 1}
    trained = rollgrad.train(keys, progress=False)
    with pytest.raises(UserError) as error:
        rollgrad.train(trained.out)
    file = re.search(r"name (\S+)\.$", str(error.value))[1]
    assert rollgrad.evaluate(trained.out)["reward/mean"] == trained.evaluations[-1]["reward/mean"]
    assert len(rollgrad.train(file, steps=2, progress=False).metrics) == 2


@pytest.mark.parametrize(
    ("mistake", "advice", "cure"),
    [
        ("seed=0,1 seed=2", "Give all its values at once", "seed=0,1,2"),
        ("seed=0,1 out=a,b", "If its name has a comma, quote it", "seed=0,1 out='a,b'"),
        ("sampling.top_k=1,", "Remove its comma, or write null", "sampling.top_k=1,null"),
        ("seed=0,1,1", "twice. Remove one", "seed=0,1"),
        ("objective.simko=null,true,{}", "Remove one", "objective.simko=null,{}"),
        ("seed=0,1 out=single/run.json/x", "Set another out", "seed=0,1 out=another"),
        (" ".join(f"{key}=1,2,3,4,5,6,7" for key in SIX_KEYS), "Give fewer values", "seed=1,2 steps=1,2"),
        ("seed=0,1 out=single", "set another out", "seed=0,1 out=another"),
    ],
)
def test_the_cure_for_a_sweep_works(mistake, advice, cure):
    def start(overrides):
        out, runs = plan("quickstart", overrides.split())
        return assign_folders(runs, out)

    Path("single").mkdir()
    Path("single/run.json").touch()
    with pytest.raises(UserError, match=advice):
        start(mistake)
    assert len(runs := start(cure)) > 1 and all(run.config for run in runs)


def test_runs_that_differ_only_in_their_presets_name_differ_once_its_keys_are_removed(caplog):
    plan("all_five", ["algorithm=null,simko", "seed=0,1"])
    assert "algorithm=null+seed=0 and algorithm=simko+seed=0 are the same run" in caplog.text
    caplog.clear()
    plan("quickstart", ["algorithm=null,simko"])
    assert not caplog.text


@pytest.mark.parametrize(
    ("mistake", "advice", "cure"),
    [
        ({"step": 10**6}, "Number the steps 1, 2, 3", {"step": 2}),
        ({"action_mask": [1]}, "Give one each", {"action_mask": [1, 1]}),
        ({"support": ["7", [2]]}, "Give a list of ids", {"support": [[7], [2]]}),
        ({"prompt_ids": [1] * 20}, "Shorten or remove it", {"prompt_ids": [1] * 14}),
        ({"reward": 1e16}, "or none for an unscored", {"reward": None}),
    ],
)
def test_the_cure_for_a_rollouts_file_works(mistake, advice, cure):
    def load(change):
        Replay(Path(write_lines("r.jsonl", [line([7, 2], 1.0), line([7, 2], 0.0) | change]))).check_fits(40, 16)

    with pytest.raises(UserError, match=advice):
        load(mistake)
    load(cure)


def test_steps_without_a_line_are_named_until_the_steps_are_renumbered(caplog):
    for step in (4, 2):
        Replay(Path(write_lines("r.jsonl", [line([7], 1.0), line([7], 0.0, step=step)])))
    (warning,) = caplog.messages
    assert "no line for 2 of its 4 steps, from step 2" in warning


def test_a_replay_runs_once_its_file_model_and_steps_fit(keys, llama):
    replay = {"rollout": {"engine": "replay", "path": "r.jsonl"}, "steps": 2, "out": "replayed"}
    Path("r.jsonl").touch()
    with pytest.raises(UserError, match=r"Write it with rollout\.save=true"):
        rollgrad.train(model=llama, **replay)
    replay["rollout"]["path"] = rollgrad.train(keys, steps=1, rollout={"save": True}).out / "rollouts.jsonl"
    with pytest.raises(UserError, match="Set steps=1"):
        rollgrad.train(model=llama, **replay)
    replay["steps"] = 1
    with pytest.raises(UserError, match="Replay with the model that the ids belong to"):
        rollgrad.train(model=tiny.model("llama", vocab_size=9), **replay)
    assert rollgrad.train(model=llama, **replay).metrics[0]["grad_norm"] > 0
