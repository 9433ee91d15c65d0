"""What the estimate reads from a hybrid's config is what the probe measures."""

import pytest
import torch

from census.shrink import tiny_model
from rollgrad.models.probe import probe
from rollgrad.models.spec import model_spec


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "nemotron_h", "granitemoehybrid"])
def test_the_spec_counts_the_layers_with_keys_and_the_recurrent_state(kind):
    model = tiny_model(kind)
    spec, profile = model_spec(model, "model.name", False), probe(model, torch.float32, key="model.name").profile
    assert spec.kv_layers < spec.layers and spec.kv_layers * spec.kv_elements == profile.kv_elements
    assert spec.state_elements == profile.state_elements > 0
