"""Each refusal and warning of routing replay, followed by the cure that it names."""

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter

import rollgrad
from rollgrad import UserError
from rollgrad.monitoring.diagnostics import Diagnostics
from rollgrad.recipes import configure
from tests.plain import experts, tiny

KEY = "objective.routing_replay"


def step(keys, made, **changes):
    with rollgrad.Trainer(keys, tokenizer=tiny.tokenizer(), **{"model.name": made} | changes) as trainer:
        return trainer.update(trainer.score(trainer.collect()))


class SortingRouter(MixtralTopKRouter):
    def forward(self, hidden):
        logits = hidden.flatten(0, -2) @ self.weight.T
        ids = logits.argsort(descending=True)[:, : self.top_k]
        torch.topk(logits, self.top_k)  # which decides nothing
        return logits, logits.gather(1, ids).softmax(1), ids


def sorting():
    made = experts.model("mixtral")
    experts.routers(made)[1].__class__ = SortingRouter
    return made


def uneven():
    made = experts.model("mixtral")
    experts.routers(made)[1].top_k = 3
    return made


def unpackable():
    made = experts.model("mixtral")
    made.model.layers[0].register_forward_hook(lambda _, __, hidden: hidden.cumsum(1))  # mixes tokens without attention
    return made


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny.model("llama"), "is not a mixture of experts"),
        (lambda: experts.model("phimoe", experts.FAMILIES["mixtral"][0]), "does not choose its experts by top-k"),
        (sorting, "output does not follow a record"),
        (uneven, "the same number of experts"),
        (unpackable, "is not on the packed path"),
    ],
)
def test_a_model_that_replay_cannot_steer_is_refused_and_trains_without_it(keys, make, reason):
    with pytest.raises(UserError, match=f"{KEY} cannot work.*{reason}.*Set it to false"):
        step(keys, make(), **{KEY: True})
    assert step(keys, make(), **{KEY: False})["step"] == 1


def test_a_file_with_no_record_or_that_of_another_model_names_its_cure(keys, tmp_path, caplog):
    folder = tiny.save(tmp_path / "experts", experts.model("mixtral"))

    def sampled(replay):
        changes = {"model.name": folder, KEY: replay, "rollout.save": True, "out": tmp_path / str(replay), "steps": 1}
        path = rollgrad.train(keys, progress=False, **changes).out / "rollouts.jsonl"
        return {"rollout.engine": "replay", "rollout.path": path, "steps": 1}

    def warns(made, file, replay):
        caplog.clear()
        step(keys, made, **file | {KEY: replay})
        return "no recorded experts" in caplog.text

    bare, recorded, deeper = sampled(False), sampled(True), experts.model("mixtral", num_hidden_layers=3)
    assert warns(folder, bare, True)
    assert not warns(folder, bare, False) and not warns(folder, recorded, True)
    with pytest.raises(UserError, match=f"has 3 routers.*Use the model that sampled it, or set {KEY}=false"):
        warns(deeper, recorded, True)
    assert not warns(deeper, recorded, False)


@pytest.mark.parametrize("replay", [False, True])
def test_a_mismatch_from_rounding_suggests_replay_unless_it_is_on(keys, replay):
    rules = Diagnostics(configure(keys | {"objective": {"routing_replay": replay}}, []), "bfloat16")
    (found,) = rules.check({"step": 1, "mismatch/mean_abs": 0.2})
    assert (f"{KEY}=true" in found.fix) != replay
