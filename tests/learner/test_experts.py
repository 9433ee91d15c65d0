"""Routing replay and the router loss, against the dense float64 reference."""

from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence

from rollgrad import UserError
from rollgrad.learner import Batch
from rollgrad.models.routing.balance import RouterLoss
from rollgrad.preflight.inputs import Inputs
from rollgrad.recipes import configure
from rollgrad.records import Rollout, RoutedExperts, Trajectory
from rollgrad.records.images import Image, PromptImages
from rollgrad.run.gradient_check import comparison
from studies import routing
from tests.plain import experts, multimodal_checkpoints, tiny
from tests.plain.forked_ranks import on_two_ranks
from tests.plain.pretend_cuda import pretend_cuda
from tests.plain.replaying import SGD, distance, line, make_lines

FILTERS = {"temperature": 0.7, "top_k": 12, "top_p": 0.9, "min_p": 0.05}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
REPLAY = {"update": SGD, "objective": {"routing_replay": True}}
ALL_FIVE = {
    "sampling": FILTERS,
    "update": SGD | {"epochs": 2, "minibatches": 2, "micro_batch_tokens": 14},
    "objective": {
        "routing_replay": True,
        "anchors": {"start": {"coef": 0.5, "estimator": "exact"}},
        "simko": {"alpha": 0.2, "top1_penalty": 1.5},
        "correction": {"mode": "mask", "low": 0.6, "high": 1.6},
    },
}
LINES = [
    line([7, 8, 9, 20, 11], 1.0, prompt_ids=[5, 9, 12], action_mask=[1, 0, 1, 1, 0]),
    line([4], 0.0, prompt_ids=[5, 9, 12]),
    line([13, 6, 30], 0.3, prompt_ids=[5, 9, 12]),
    line([21, 22], 0.9, prompt_ids=[5, 9, 12]),
    line([17, 3, 8, 8], 0.5, group=1, prompt_ids=[14]),  # a group with no advantage
    line([9, 25], 0.5, group=1, prompt_ids=[14]),
]


@cache
def all_five():
    """The model, lines, records and reference. The file has no supports, so they come from a replayed pass."""
    made = experts.model("mixtral", **BALANCED)
    lines = make_lines(made, sampling=FILTERS, supports=False)
    records = experts.with_records(lines, made)
    return made, lines, records, experts.Reference(made, ALL_FIVE, records).train(lines)


def changed(keys, section, **changes):
    return keys | {section: keys.get(section, {}) | changes}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_all_five_methods_under_replay_match_the_reference(checkpointing):
    made, lines, records, expected = all_five()
    keys = changed(ALL_FIVE, "model", activation_checkpointing=checkpointing)
    metrics = experts.check(made, lines, keys, records, expected)
    assert metrics["mismatch/routing"] > 0.8 and 0 < metrics["mismatch/routing_missing"] < 0.5


def test_records_are_ignored_without_the_key():
    made, lines, records, expected = all_five()
    trained, metrics = experts.train(made, lines, changed(ALL_FIVE, "objective", routing_replay=False), records)
    assert distance(made, trained, expected.model) > 0.1 and "mismatch/routing" not in metrics


def test_replay_and_the_router_loss_are_the_same_on_two_ranks(tmp_path, monkeypatch):
    made, lines, records, expected = all_five()
    train = experts.train

    def train_and_gather(*arguments):
        trained, metrics = train(*arguments)
        whole = experts.model("mixtral")
        for weight, shard in zip(whole.parameters(), trained.parameters(), strict=True):
            shard = shard.full_tensor() if isinstance(shard, DTensor) else shard.data
            if split := [dim for dim in range(shard.ndim) if shard.shape[dim] != weight.shape[dim]]:
                parts = [None, None]
                torch.distributed.all_gather_object(parts, shard)
                shard = torch.cat(parts, split[0])
            weight.data = shard
        return whole, metrics

    def work():
        for parallel, checkpointing in [({}, False), ({}, True), ({"context": 2}, True), ({"tensor": 2}, False)]:
            keys = changed(ALL_FIVE, "model", activation_checkpointing=checkpointing) | {"parallel": parallel}
            experts.check(made, lines, keys, records, expected)

    monkeypatch.setattr(experts, "train", train_and_gather)
    on_two_ranks(work, tmp_path)


@pytest.mark.parametrize("kind", [kind for kind in experts.FAMILIES if kind != "mixtral"])
def test_each_kind_of_router_takes_the_recorded_experts_with_its_own_weights(kind):
    made = experts.model(kind)
    keys = changed(REPLAY, "model", activation_checkpointing=True)
    assert experts.check(made, LINES, keys, experts.with_records(LINES, made))["mismatch/routing"] > 0.7


def test_sequences_that_must_run_alone_are_replayed_and_balanced_too():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "factor": 4.0}
    rope["original_max_position_embeddings"] = 6
    made = experts.model("mixtral", head_dim=8, rope_parameters=rope, **BALANCED)
    experts.check(made, LINES, REPLAY, experts.with_records(LINES, made))


def test_replay_lowers_the_mismatch_of_a_bfloat16_sampler():
    made = experts.model("mixtral", num_local_experts=32, num_hidden_layers=3)
    rows = routing.measure(made, 1, tokenizer=tiny.tokenizer(), **{"rollout.group_size": 8})
    (without,), (replayed,) = rows.values()
    assert replayed["mismatch/routing"] > 0 == replayed["mismatch/routing_missing"]
    assert replayed["mismatch/mean_abs"] < 0.8 * without["mismatch/mean_abs"]
    assert replayed["mismatch/max_abs"] < 0.5 * without["mismatch/max_abs"]


def test_a_separate_critic_chooses_its_own_experts():
    made, critic = experts.model("mixtral"), experts.model("mixtral", seed=1)
    keys = changed(REPLAY, "objective", advantage={"baseline": "gae", "critic": critic})
    experts.check(made, LINES, changed(keys, "update", epochs=2), experts.with_records(LINES, made))


def test_replay_and_the_router_loss_add_no_host_sync_for_a_micro_batch():
    made, syncs = experts.model("mixtral", **BALANCED), []
    for tokens in (100, 6):
        keys = changed(REPLAY, "update", micro_batch_tokens=tokens) | {"model": {"device": "cuda"}}
        with pretend_cuda() as gpu:
            experts.train(made, LINES, keys, experts.with_records(LINES, made))
            syncs.append({site: n for site, n in gpu.syncs.items() if site.startswith(("learner.", "models.routing"))})
    assert syncs[0] == syncs[1]


@pytest.mark.parametrize(
    ("kind", "tokens", "disabled"),
    [
        ("mixtral", 1, ""),
        ("mixtral", 9, ""),
        ("gpt_oss", 100, ""),
        ("llama4_text", 9, ""),
        ("qwen3_moe", 16, "packing"),
    ],
)
def test_the_router_loss_is_the_models_own_on_the_whole_mini_batch(kind, tokens, disabled, monkeypatch):
    monkeypatch.setenv("ROLLGRAD_DISABLE", disabled)
    made = experts.model(kind, **BALANCED).eval()
    metrics = experts.check(made, LINES, {"update": SGD | {"micro_batch_tokens": tokens}}, {})
    ids = pad_sequence([torch.tensor(x["prompt_ids"] + x["completion_ids"]) for x in LINES], batch_first=True)
    if kind == "llama4_text":  # its config has the keys, and its forward leaves the loss out
        return
    own = made(input_ids=ids, attention_mask=(ids > 0).long()).aux_loss.item()
    assert metrics["loss/router"] == pytest.approx(0.5 * own, rel=1e-5)
    assert metrics["loss"] == pytest.approx(metrics["loss/policy"] + metrics["loss/router"], rel=1e-5)


def test_the_key_overrides_the_models_router_loss_and_is_refused_for_a_dense_model():
    def router_loss(made, coef):
        keys = {"update": SGD, "objective": {"router_aux_loss_coef": coef}}
        return experts.train(made, LINES, keys, {})[1].get("loss/router")

    asking, silent = experts.model("mixtral", **BALANCED), experts.model("mixtral")
    assert router_loss(silent, 1.0) == pytest.approx(2 * router_loss(asking, None))
    assert router_loss(silent, None) is router_loss(asking, 0) is None
    with pytest.raises(UserError, match="gives no router logits"):
        router_loss(tiny.model("llama"), 1.0)


def test_a_multimodal_model_takes_the_router_loss_from_its_text_config():
    made = multimodal_checkpoints.model("qwen3_5_moe")
    made.config.text_config.update(BALANCED)
    _, metrics = experts.train(made, LINES, changed(REPLAY, "update", micro_batch_tokens=9), {})
    ids = pad_sequence([torch.tensor(x["prompt_ids"] + x["completion_ids"]) for x in LINES], batch_first=True)
    own = made(input_ids=ids, attention_mask=(ids > 0).long(), output_router_logits=True).aux_loss.item()
    assert metrics["loss/router"] == pytest.approx(0.5 * own, rel=1e-5)


def test_the_gradient_check_follows_replay_and_finds_a_wrong_router_loss(keys, tmp_path, monkeypatch):
    def passes():
        with closing(Inputs(config, training=True, is_rank_zero=True)) as inputs:
            return comparison.compare(inputs.config, inputs).passes

    made = experts.model("mixtral", num_local_experts=32, **BALANCED)
    keys["model"]["name"], keys["rollout"]["precision"] = tiny.save(tmp_path / "model", made), "int8"
    config, part = configure(keys | REPLAY, []), RouterLoss.part
    assert passes()
    monkeypatch.setattr(RouterLoss, "part", lambda *arguments: 2 * part(*arguments))
    assert not passes()


def test_the_router_loss_trains_adapters(tmp_path):
    made = tiny.adapted(tiny.save(tmp_path, experts.model("mixtral", **BALANCED)))
    keys = changed(REPLAY, "model", activation_checkpointing=True)
    experts.check(made, LINES, changed(keys, "update", micro_batch_tokens=9), experts.with_records(LINES, made))


@pytest.mark.parametrize("config", [{}, BALANCED | {"router_aux_loss_coef": 0.0}])
def test_there_is_no_router_loss_unless_the_config_asks_for_it(config):
    assert "loss/router" not in experts.train(experts.model("mixtral", **config), LINES, {"update": SGD}, {})[1]


def test_a_router_loss_without_router_logits_is_announced_and_not_applied(caplog):
    _, metrics = experts.train(tiny.model("llama", **BALANCED), LINES, {"update": SGD}, {})
    assert "loss/router" not in metrics and "The loss is not applied" in caplog.text


def test_records_that_do_not_fit_the_model_are_refused():
    made, fitting = experts.model("mixtral"), np.tile(np.int16([3, 5]), (7, 2, 1))
    faults = {
        r"shape \[7, 1, 2\], and model.name has 2 routers": fitting[:, :1],
        "are for 5 tokens, and its prompt and completion have 8": fitting[:5],
        "are for 14 tokens": np.concatenate([fitting, fitting]),
        r"include \[6, 8\], and that router has 8 experts": fitting + 3,
        r"include \[-1, 1\]": fitting - 4,
        "one expert twice": fitting * 0,
    }
    with experts.replaying(made, LINES[:1], REPLAY) as trainer:
        rollout = trainer.collect()

        def score(ids):
            trajectory = rollout.trajectories[0].with_fields(routed_experts=RoutedExperts(ids))
            return trainer.score(replace(rollout, trajectories=(trajectory,)))

        for message, ids in faults.items():
            with pytest.raises(UserError, match=f"group 0 of step 1 .*{message}.*objective.routing_replay=false"):
                score(ids)
        fitting[3:] = -1
        assert trainer.update(score(fitting))["mismatch/routing_missing"] == pytest.approx(2 / 3)


def test_samples_that_differ_only_in_experts_or_images_have_one_order():
    plain = Trajectory(0, (5,), (7,))
    samples = [plain.with_fields(routed_experts=RoutedExperts(np.int16([[[i]]]))) for i in range(3)]
    samples += [plain, *(plain.with_fields(images=PromptImages((Image(name, b""),), "", 1)) for name in "ab")]
    forwards, backwards = (Batch.of(Rollout(1, tuple(each)), True).trajectories for each in (samples, samples[::-1]))
    assert forwards == backwards
