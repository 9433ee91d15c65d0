"""Hybrid models with all five methods, alone and on two ranks, against the float64 reference."""

import pytest
import torch

import rollgrad
from census.shrink import tiny_model
from rollgrad import UserError
from tests.parallel.on_ranks import FILTERS, Checks
from tests.plain import tiny
from tests.plain.forked_ranks import on_two_ranks
from tests.plain.replaying import SGD, check_against_reference, make_lines, replaying

ALL_FIVE = {
    "sampling": FILTERS,
    "objective": {
        "simko": {"alpha": 0.2, "top1_penalty": 1.5},
        "anchors": {"whole": {"estimator": "exact", "coef": 0.3}, "start": {"coef": 0.3}},
        "correction": {"level": "geometric", "mode": "mask", "low": 0.8, "high": 1.3, "normalize": True},
    },
    "update": SGD | {"lr": 0.02, "epochs": 2, "minibatches": 2, "micro_batch_tokens": 24},
}


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_alone_the_update_is_the_references(family, caplog):
    model = tiny.model(family)
    check_against_reference(model, make_lines(model, sampling=FILTERS), ALL_FIVE)
    assert "plain path" not in caplog.text


def test_on_two_ranks_it_is_too_or_the_layout_is_refused(tmp_path):
    def work():
        torch.set_num_threads(1)
        data, tensor, context = (Checks(tmp_path, "hybrid", *sizes) for sizes in ((1, 1), (2, 1), (1, 2)))
        for family, checks in (("qwen3_5", data), ("mamba2", data), ("qwen3_5", tensor)):
            model = tiny.model(family)
            keys = ALL_FIVE | {"model": {"activation_checkpointing": family == "qwen3_5"}}
            checks.check_update(model, make_lines(model, sampling=FILTERS), keys)

        folder = data.saved(model := tiny.model("qwen3_5"))
        for checks in (data, tensor):
            with rollgrad.Trainer(tiny.run_keys(folder, checks.place()) | checks.layout) as trainer:
                assert trainer.update(trainer.score(trainer.collect()))["mismatch/mean_abs"] < 1e-5
        with pytest.raises(UserError, match=r"parallel\.context .* has recurrent layers\. Set it to 1"):
            replaying(folder, make_lines(model), context.layout)
        with pytest.raises(UserError, match="shares weights between its layers"):
            replaying(tiny_model("zamba2", num_mem_blocks=1), make_lines(model), {})

    on_two_ranks(work, tmp_path)
