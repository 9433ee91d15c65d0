"""One step on a CUDA device, real or pretend, against the same step on the CPU."""

import copy
import logging
from importlib.util import find_spec

import pytest
import torch

import rollgrad
from tests.plain import tiny

# SimKO, top-k and top-p log-probs, sampled and exact KL, mini-batches and epochs, and importance sampling.
ALL_METHODS = {
    "sampling": {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "max_new_tokens": 6},
    "objective": {
        "simko": {},
        "correction": {},
        "anchors": {"sampled": {"coef": 0.2}, "exact": {"coef": 0.3, "estimator": "exact"}},
    },
    "update": {"optimizer": "sgd", "lr": 0.02, "max_grad_norm": None, "minibatches": 2, "epochs": 2},
}
needs_bitsandbytes = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")


def tiny_model(family, dtype, **changes):
    if family == "mixtral" and dtype == "bfloat16":  # or rounding would send some tokens to other experts
        changes["num_experts_per_tok"] = 3
    return tiny.model(family, **changes)


def with_changes(keys, changes):
    merged = {key: with_changes(keys[key], changes[key]) for key in changes if isinstance(keys.get(key), dict)}
    return keys | changes | merged


def trained_weights(trainer):
    weights = [weight for _, weight in sorted(trainer.model.named_parameters()) if weight.requires_grad]
    return torch.cat([weight.detach().cpu().double().flatten() for weight in weights])


def check_against_cpu(folder, dtype, changes, caplog, tolerance=None):
    """Samples and trains on the device. The CPU, in float32, must make the same update from that rollout.

    Returns the model that was trained on the device.
    """
    keys = with_changes(tiny.run_keys(folder, None) | ALL_METHODS, changes)
    del keys["out"]
    if dtype == "bfloat16":  # or rounding would decide whether a token at the edge is clipped
        keys = with_changes(keys, {"objective": {"clip_low": 1.0, "clip_high": 100.0}})
    with rollgrad.Trainer(**with_changes(keys, {"model": {"device": "cuda", "dtype": dtype}})) as trainer:
        start, rollout = trained_weights(trainer), trainer.collect()
        metrics = trainer.update(trainer.score(copy.deepcopy(rollout)))
        update, trained = trained_weights(trainer) - start, trainer.model
    warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    with rollgrad.Trainer(**keys) as trainer:
        trainer.update(trainer.score(rollout))
        expected = trained_weights(trainer) - start

    assert not [warning for warning in warnings if "cut off at the length limit" not in warning]
    assert metrics["mismatch/mean_abs"] < (1e-4 if dtype == "float32" else 0.05)
    assert expected.norm() > 1e-4
    error = float((update - expected).norm() / expected.norm())
    assert error < (tolerance or (1e-4 if dtype == "float32" else 0.1)), error
    return trained
