"""What lets a rank load a model that it could never hold whole."""

from pathlib import Path

import psutil
import pytest
import torch
import transformers

from rollgrad.models.loading import load_model
from tests.plain import tiny


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_mapped_weights_stay_in_their_file_and_constants_stay_exact(tmp_path):
    folder = tiny.save(tmp_path, tiny.model("gemma2", hidden_size=24).bfloat16())
    mapped = load_model(folder, "model", False, trainable=True)
    copied = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if folder in line]
    ranges = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    assert all(any(weight.data_ptr() in span for span in ranges) for weight in mapped.parameters())
    torch.testing.assert_close(dict(mapped.named_buffers()), dict(copied.named_buffers()), rtol=0, atol=0)
