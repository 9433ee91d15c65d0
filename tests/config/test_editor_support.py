"""The JSON schema, the typed keywords, and peft's own config."""

import ast
from pathlib import Path

import jsonschema
import peft
import pytest
import torch
import yaml
from mypy import api as mypy

import rollgrad
from rollgrad import UserError
from rollgrad.config import keywords
from rollgrad.config.json_schema import json_schema
from rollgrad.config.keyword_source import keywords_source
from rollgrad.config.saving import config_to_dict
from rollgrad.recipes import RECIPES, configure
from tests.plain import tiny

ROOT = Path(__file__).parents[2]
FILES = [*RECIPES.values(), *sorted(ROOT.glob("examples/*/*.yaml"))]
VALIDATOR = jsonschema.Draft7Validator(json_schema())


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_the_schema_accepts_every_recipe_and_example_as_written_and_as_saved(file):
    VALIDATOR.validate(yaml.safe_load(file.read_text()))
    VALIDATOR.validate(config_to_dict(configure(file, [{"model": {"name": "m"}}])))


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("{data: rows.jsonl, rewards: math, environment: game.py:Game, eval: null, update: {lr: 1e-5}}", True),
        ("{data: {train: {a: [a.csv], b: {source: b.csv, rewards: [{function: math}]}}}, update.lr: 1}", True),
        ("{objective: {simko: true, anchors: {a: {coef: 1}}}, eval: {k: 4}, callbacks: early_stopping}", True),
        ("{stpes: 1}", False),
        ("{update: {learning_rate: 1.0}}", False),
        ("{update: {lr: fast}}", False),
        ("{update: {betas: [0.9]}}", False),
        ("{rollout: {prompts: 0}}", False),
        ("{algorithm: gpro}", False),
        ("{rewards: [{function: math, wieght: 2}]}", False),
        ("{data: {train: {a: {source: a.csv, wieght: 2}}}}", False),
    ],
)
def test_the_schema_agrees_with_rollgrad(text, is_valid):
    keys = {"model": "m"} | yaml.safe_load(text)
    assert VALIDATOR.is_valid(keys) == is_valid
    if is_valid:
        configure(keys, [])
    else:
        with pytest.raises(UserError):
            configure(keys, [])


def test_the_schema_is_valid_and_describes_its_keys():
    jsonschema.Draft7Validator.check_schema(schema := json_schema())
    assert schema["definitions"]["UpdateConfig"]["properties"]["lr"]["description"].startswith("The learning rate")


def test_the_typed_keywords_are_those_of_the_schema():
    assert ast.dump(ast.parse(Path(keywords.__file__).read_text())) == ast.dump(ast.parse(keywords_source())), (
        "make docs"
    )


PROGRAM = """
from pathlib import Path
import rollgrad

def reward(completions: list[str]) -> list[float]: ...

rollgrad.train("quickstart", steps=1, rewards=[reward, {"function": "math", "weight": 2}], out=Path("x"))
rollgrad.train(model={"name": "m", "lora": True}, data={"train": {"a": {"source": [{"prompt": "a"}]}}}, eval={"k": 1})
rollgrad.train(stpes=1)  # wrong
rollgrad.train(update={"learning_rate": 1e-5})  # wrong
rollgrad.evaluate(algorithm="gpro")  # wrong
rollgrad.Trainer(rollout={"prompts": "8"})  # wrong
"""


def test_a_type_checker_catches_a_misspelt_keyword(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # Only the modules with the signatures: following the rest into torch would take a minute.
    followed = "[mypy-rollgrad.api,rollgrad.config.keywords,rollgrad,pathlib]\nfollow_imports = silent\n"
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nmypy_path = {ROOT / 'src'}\nfollow_imports = skip\n{followed}")
    options = [
        "--config-file",
        tmp_path / "mypy.ini",
        "--cache-dir",
        tmp_path / "cache",
        "--disable-error-code=empty-body",
    ]
    report, *_ = mypy.run([*map(str, options), str(tmp_path / "program.py")])
    found = {int(line.split(":")[1]) for line in report.splitlines() if "program.py" in line and ": error:" in line}
    assert found == {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}, report


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"r": 2, "lora_alpha": 5, "target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.05},
        {"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [1], "rank_pattern": {"o_proj": 3}},
        {"target_modules": ["q_proj"], "use_dora": True, "modules_to_save": ["norm"], "task_type": "CAUSAL_LM"},
    ],
)
def test_a_lora_config_gives_the_adapter_that_peft_would_and_its_run_resumes(options, tmp_path, caplog):
    def described(model):
        scales = [layer.scaling for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]
        return scales, {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}

    base = tiny.model("llama").bfloat16()
    keys = tiny.run_keys(tiny.save(tmp_path / "base", base), tmp_path / "run") | {"steps": 1, "update.lr": 0}
    keys |= {"data": "review_openings", "rewards": "length"}
    result = rollgrad.train(keys, peft_config=peft.LoraConfig(**options))
    torch.testing.assert_close(tiny.logits(result.model.float()), tiny.logits(base.float().eval()), atol=0.05, rtol=0)
    assert described(result.model) == described(peft.get_peft_model(base, peft.LoraConfig(**options)))
    assert ("lora_dropout has no effect" in caplog.text) == ("lora_dropout" in options)
    assert len(rollgrad.train(result.out / "config.yaml", steps=2).metrics) == 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.IA3Config(), "is no LoraConfig"),
        (peft.LoraConfig(init_lora_weights="pissa"), "rewrites the base's weights"),
        ({"options": {"use_dorra": True}}, "arguments of peft's LoraConfig"),
        ({"options": {"r": 2}}, "the keys are `rank`"),
    ],
)
def test_another_adapter_is_refused_with_the_way_to_use_it(keys, config, message):
    with pytest.raises(UserError, match=message):
        rollgrad.Trainer(keys, peft_config=config)
