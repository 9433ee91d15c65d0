"""Every method, alone and together, against the dense float64 reference."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.plain import tiny
from tests.plain.reference import Reference
from tests.plain.replaying import SGD, check_against_reference, distance, make_lines, replay, with_two_rewards

MODEL = tiny.model("llama")
TWO_EPOCHS = SGD | {"epochs": 2, "lr": 0.3}
FILTERS = {"temperature": 0.7, "top_k": 12, "top_p": 0.9, "min_p": 0.05}


@cache
def lines_for(sampling=(), steps=1, supports=True):
    return make_lines(MODEL, sampling=dict(sampling), steps=steps, supports=supports)


def kl(**anchor):
    return {"anchors": {"ref": {"model": "other", "coef": 0.5} | anchor}}


def with_folder(objective, other):
    """The objective with the fixture's folder wherever it says "other"."""
    if isinstance(objective, dict):
        return {key: with_folder(value, other) for key, value in objective.items()}
    return other if objective == "other" else objective


GAE = {"baseline": "gae", "value_coef": 0.5}
# Each method's keys, and the same keys with that one feature off.
METHODS = {
    "clip_low": ({}, {"clip_low": 1.0}),
    "clip_high": ({}, {"clip_high": 100.0}),
    "dual_clip": ({"dual_clip": 1.02}, {}),
    "gspo": ({"ratio": "sequence"}, {}),
    "cispo": ({"surrogate": "cispo"}, {"surrogate": "cispo", "clip_high": 100.0}),
    "sapo": ({"surrogate": "sapo"}, {"clip_low": 1.0, "clip_high": 100.0}),
    "dppo_low": (
        {"surrogate": "dppo", "clip_low": 0.02, "clip_high": 1},
        {"surrogate": "dppo", "clip_low": 1, "clip_high": 1},
    ),
    "dppo_high": (
        {"surrogate": "dppo", "clip_low": 1, "clip_high": 0.02},
        {"surrogate": "dppo", "clip_low": 1, "clip_high": 1},
    ),
    "dppo_not_on_the_ratio": ({"surrogate": "dppo"}, {}),
    "sft": ({"surrogate": "sft"}, {}),
    "maxrl": ({"advantage": {"scale": "mean"}}, {"advantage": {"scale": "none"}}),
    "gdpo": ({"advantage": {"per_reward": True}}, {}),
    "gdpo_leave_one_out": (
        {"advantage": {"per_reward": True, "baseline": "leave_one_out", "scale": "batch"}},
        {"advantage": {"per_reward": True}},
    ),
    "sequence_mean": ({"aggregate": "sequence_mean"}, {}),
    "constant": ({"aggregate": "constant"}, {}),
    "leave_one_out": ({"advantage": {"baseline": "leave_one_out"}}, {}),
    "batch_scale": ({"advantage": {"scale": "batch"}}, {}),
    "no_scale": ({"advantage": {"scale": "none"}}, {}),
    "untrained_truncated": ({"train_truncated": False}, {}),
    "entropy_bonus": ({"entropy_bonus": 0.1}, {}),
    "simko": ({"simko": {}}, {}),
    "simko_smoothing": ({"simko": {"alpha": 0.3}}, {"simko": {"alpha": 0.0}}),
    "simko_top_k": ({"simko": {"alpha": 0.3, "top_k": 14}}, {"simko": {"alpha": 0.3}}),
    "simko_penalty": ({"simko": {"top1_penalty": 2.0}}, {"simko": {"top1_penalty": 1.0}}),
    "simko_gate": ({"simko": {"alpha": 0.3, "entropy_quantile": 0.5}}, {"simko": {"alpha": 0.3}}),
    "sampled_view": ({}, {"views": {"loss": "tempered"}}),
    "tempered_view": ({"views": {"loss": "tempered"}}, {"views": {"loss": "raw"}}),
    "raw_view": ({"views": {"loss": "raw"}}, {}),
    "k3": (kl(), kl(coef=0.0)),
    "k3_to_the_start": (kl(model="initial"), kl(model="initial", coef=0.0)),
    "k3_plain": (kl(estimator="k3_plain"), kl()),
    "k2": (kl(estimator="k2"), kl(coef=0.0)),
    "exact": (kl(estimator="exact"), kl()),
    "kl_in_reward": (kl(placement="reward"), kl(coef=0.0)),
    "exact_logged_in_reward": (kl(placement="reward", estimator="exact"), kl(coef=0.0)),
    "kl_sampled": (kl() | {"views": {"kl_policy": "sampled"}}, kl()),
    "kl_raw_anchor": (kl() | {"views": {"kl_anchor": "raw"}}, kl()),
    "kl_sampled_anchor": (kl() | {"views": {"kl_anchor": "sampled"}}, kl()),
    "exact_sampled": (kl(estimator="exact") | {"views": {"kl_policy": "sampled"}}, kl(estimator="exact")),
    "exact_sampled_to_raw": (
        kl(estimator="exact") | {"views": {"kl_policy": "sampled", "kl_anchor": "raw"}},
        kl(estimator="exact") | {"views": {"kl_policy": "sampled"}},
    ),
    "correction": ({"correction": {}}, {}),
    "truncate_high": ({"correction": {"high": 1.2}}, {"correction": {"high": 100.0}}),
    "truncate_low": ({"correction": {"low": 0.8}}, {"correction": {}}),
    "mask": ({"correction": {"mode": "mask", "low": 0.7, "high": 1.3}}, {"correction": {"low": 0.7, "high": 1.3}}),
    "sequence_level": ({"correction": {"level": "sequence"}}, {"correction": {}}),
    "geometric_level": ({"correction": {"level": "geometric"}}, {"correction": {"level": "sequence"}}),
    "veto": ({"correction": {"veto": 0.6}}, {"correction": {}}),
    "normalize_tokens": ({"correction": {"high": 1.0, "normalize": True}}, {"correction": {"high": 1.0}}),
    "normalize_completions": (
        {"correction": {"level": "sequence", "mode": "mask", "high": 1.5, "normalize": True}},
        {"correction": {"level": "sequence", "mode": "mask", "high": 1.5}},
    ),
    "gae": ({"advantage": GAE}, {"advantage": GAE | {"value_coef": 0.0}}),
    "gae_discount": ({"advantage": GAE | {"gamma": 0.8, "lambda": 0.5}}, {"advantage": GAE}),
    "value_clip": ({"advantage": GAE | {"value_clip": 0.05}}, {"advantage": GAE | {"value_clip": 100.0}}),
    "gae_kl_in_reward": ({"advantage": GAE} | kl(placement="reward"), {"advantage": GAE}),
    "critic": ({"advantage": GAE | {"critic": "other"}}, {"advantage": GAE}),
    "kl_target": (kl(target=0.01, horizon=4), kl()),
}


@pytest.mark.parametrize("method", METHODS)
def test_each_method_matches_the_reference_and_would_not_if_it_were_off(method, other):
    on, off = (with_folder(objective, other) for objective in METHODS[method])
    steps = 2 if method in ("critic", "kl_target") else 1  # these act on the policy from the second step on
    lines = lines_for(tuple(FILTERS.items()), steps)
    lines = with_two_rewards(lines) if method.startswith("gdpo") else lines
    keys = {"sampling": FILTERS | {"max_new_tokens": 9}, "update": TWO_EPOCHS, "objective": on}
    reference = check_against_reference(MODEL, lines, keys)
    without, _ = replay(MODEL, lines, keys | {"objective": off})
    assert distance(MODEL, without, reference.model) > 1e-3


ALL_FIVE = {
    "sampling": FILTERS,
    "update": TWO_EPOCHS | {"minibatches": 2, "micro_batch_tokens": 14, "lr": 0.1},
    "objective": kl(estimator="exact")
    | {"simko": {"alpha": 0.2, "top1_penalty": 1.5}, "correction": {"mode": "mask", "low": 0.6, "high": 1.6}},
}


@pytest.mark.parametrize(
    "off",
    [
        {"objective.simko": None},
        {"objective.views.loss": "tempered"},
        {"objective.anchors.ref.coef": 0},
        {"update.minibatches": 1},
        {"update.epochs": 1},
        {"objective.correction": None},
    ],
    ids=lambda off: next(iter(off)),
)
def test_all_five_together_match_the_reference_and_each_of_them_counts(off, other):
    keys, lines = with_folder(ALL_FIVE, other), lines_for(tuple(FILTERS.items()))
    reference = check_against_reference(MODEL, lines, keys)
    assert distance(MODEL, replay(MODEL, lines, keys | off)[0], reference.model) > 1e-3


def test_supports_that_the_engine_did_not_report_come_from_the_old_policy_once():
    lines = lines_for(tuple(FILTERS.items()), steps=2, supports=False)
    keys = {"sampling": FILTERS, "update": TWO_EPOCHS | {"minibatches": 2}}
    check_against_reference(MODEL, lines, keys)
    first, second = replay(MODEL, lines, keys)[1]
    assert first["support/added"] == 0
    assert second["support/added"] > 0  # the lines were sampled before the first step changed the weights


def test_recorded_and_missing_supports_mix_in_one_batch():
    lines = [dict(line) for line in lines_for(tuple(FILTERS.items()))]
    for line in lines[::2]:
        del line["support"]
    for sampling in ({"top_k": 5}, {}):
        check_against_reference(MODEL, lines, {"sampling": sampling, "update": TWO_EPOCHS})


def test_the_gradient_is_clipped_to_its_norm():
    keys = {"update": SGD | {"lr": 2.0, "max_grad_norm": 0.05}}
    assert check_against_reference(MODEL, lines_for(), keys).metrics[0]["first_grad_norm"] > 0.1


PRESETS = {
    "grpo": {"aggregate": "sequence_mean"},
    "dr_grpo": {"aggregate": "constant", "advantage": {"scale": "none"}},
    "dapo": {"clip_high": 0.28, "train_truncated": False},
    "gspo": {"ratio": "sequence", "aggregate": "sequence_mean", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"surrogate": "cispo", "clip_high": 4},
    "sapo": {"surrogate": "sapo"},
    "rloo": {"advantage": {"baseline": "leave_one_out", "scale": "none"}, "aggregate": "constant"},
    "simko": {"simko": {}},
    "ppo": {"advantage": {"baseline": "gae"}},
    "dppo": {"surrogate": "dppo"},
    "maxrl": {"advantage": {"scale": "mean"}},
    "gdpo": {"advantage": {"per_reward": True}},
    "sft": {"surrogate": "sft"},
}


@pytest.mark.parametrize("algorithm", PRESETS)
def test_each_preset_trains_as_its_keys_say(algorithm):
    keys = {"update": TWO_EPOCHS, "sampling": {"max_new_tokens": 9}}
    lines = with_two_rewards(lines_for()) if algorithm == "gdpo" else lines_for()
    reference = Reference(MODEL, keys | {"objective": PRESETS[algorithm]}).train(lines)
    assert distance(MODEL, replay(MODEL, lines, keys | {"algorithm": algorithm})[0], reference.model) < 1e-4


def test_maxrl_learns_nothing_from_a_group_whose_mean_is_not_positive():
    shifts = {7: -2, 0: 0, 3: 0, 12: 0}
    lines = [x | {"reward": x["reward"] and x["reward"] + shifts[x["group"]]} for x in lines_for()]
    keys = {"update": SGD, "objective": {"advantage": {"scale": "mean"}}}
    reference = check_against_reference(MODEL, lines, keys)
    flat = [x | {"reward": x["reward"] and 1} if x["group"] == 7 else x for x in lines]
    assert distance(MODEL, replay(MODEL, flat, keys)[0], reference.model) < 1e-4


def test_gdpo_takes_a_total_that_its_parts_do_not_explain_as_one_reward():
    keys, lines = {"update": SGD, "objective": {"advantage": {"per_reward": True}}}, lines_for()
    reference = Reference(MODEL, keys).train([line | {"rewards": {"only": line["reward"]}} for line in lines])
    for parts in ({}, {"rewards": {"a": 100.0}}, {"rewards": [1, 2], "row": "another program's", "source": {}}):
        assert distance(MODEL, replay(MODEL, [line | parts for line in lines], keys)[0], reference.model) < 1e-4


def choices(**options):
    return st.fixed_dictionaries({key: st.sampled_from(values) for key, values in options.items()})


VIEWS = ["raw", "tempered", "sampled"]
ANCHORS = choices(
    model=["initial", "other"],
    coef=[0.0, 0.2],
    estimator=["k3", "k3_plain", "k2", "exact"],
    placement=["loss", "loss", "reward"],
)


@st.composite
def objectives(draw):
    objective = draw(
        choices(
            surrogate=["clip", "cispo", "sapo", "dppo"],
            ratio=["token", "sequence"],
            clip_low=[0.05, 0.2],
            clip_high=[0.05, 0.28],
            aggregate=["token_mean", "sequence_mean", "constant"],
            train_truncated=[True, False],
            entropy_bonus=[0.0, 0.05],
        )
    )
    objective["dual_clip"] = draw(st.sampled_from([None, 1.05])) if objective["surrogate"] == "clip" else None
    by_group = choices(baseline=["mean", "leave_one_out"], scale=["group", "batch", "mean", "none"])
    objective["advantage"] = draw(by_group | choices(baseline=["gae"], gamma=[1.0, 0.9], critic=[None, "other"]))
    objective["simko"] = draw(st.none() | choices(alpha=[0.01, 0.3], top_k=[1, 3, 8], entropy_quantile=[0.0, 0.5, 0.8]))
    levels = ["token", "sequence", "geometric"]
    bounds = {"low": [0.0, 0.5], "high": [1.5, 4.0], "veto": [None, 0.45], "normalize": [False, True]}
    objective["correction"] = draw(st.none() | choices(level=levels, mode=["truncate", "mask"], **bounds))
    objective["anchors"] = draw(st.dictionaries(st.sampled_from(["a", "b"]), ANCHORS))
    objective["views"] = views = draw(choices(loss=VIEWS, kl_policy=VIEWS, kl_anchor=VIEWS))
    if views["kl_anchor"] == "sampled" and any(a["estimator"] == "exact" for a in objective["anchors"].values()):
        views["kl_policy"] = "sampled"
    return objective


@settings(max_examples=60)
@given(
    objective=objectives(),
    sampling=st.sampled_from([{}, {"temperature": 1.3}, {"top_p": 0.8}, FILTERS]),
    supports=st.booleans(),
    update=choices(epochs=[1, 2], minibatches=[1, 2, 3], micro_batch_tokens=[1, 17, "auto"]),
)
def test_any_combination_of_keys_matches_the_reference(objective, sampling, supports, update, other):
    lines = lines_for(tuple(sampling.items()), supports=supports)
    keys = {"objective": objective, "sampling": sampling | {"max_new_tokens": 9}, "update": SGD | update}
    check_against_reference(MODEL, lines, with_folder(keys, other))
