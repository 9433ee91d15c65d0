"""Each cure that an error of `token_stats` names is followed, and works."""

import re

import pytest
import torch

from rollgrad import UserError
from rollgrad.head import ExactKL, Logits, Support, token_stats

HIDDEN, LAYER, TARGETS = torch.ones(2, 4), torch.nn.Linear(4, 5), torch.tensor([1, 2])
SUPPORT = Support.from_ids([[1, 3], [2]])


def kl(policy_view):
    return {"support": SUPPORT, "exact": {"a": ExactKL(Logits(HIDDEN, LAYER.weight), policy_view, "sampled")}}


CURES = [
    ({"views": ["filtered"]}, "Choose from: raw, tempered, sampled", {"views": ["raw", "tempered", "sampled"]}),
    (kl("raw"), "Sample both", kl("sampled")),
    ({"weight": LAYER}, "pass layer.weight, and bias=layer.bias", {"bias": LAYER.bias}),
    ({"hidden": HIDDEN[None], "targets": TARGETS[None]}, "Flatten any batch dimension", {}),
    ({"support": Support.from_ids([[1]])}, "Give one each", {"support": SUPPORT}),
    ({"targets": torch.tensor([1, -100])}, "Leave out ignored", {"hidden": HIDDEN[:1], "targets": TARGETS[:1]}),
]


@pytest.mark.parametrize(("mistake", "advice", "cure"), CURES, ids=[row[1] for row in CURES])
def test_the_cure_works(mistake, advice, cure):
    arguments = {"hidden": HIDDEN, "weight": LAYER.weight, "targets": TARGETS}
    with pytest.raises(UserError, match=re.escape(advice)):
        token_stats(**arguments | mistake)
    assert token_stats(**arguments | cure).logprob.isfinite().all()
