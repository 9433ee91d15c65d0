import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

from rollgrad.head import torch_kernels
from rollgrad.head.backend import probe_triton

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def check(argument, **environment):
    command = [sys.executable, "-m", "tests.head.triton_checks", argument]
    done = subprocess.run(
        command, env=os.environ | environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_kernels_match_dense_autograd_under_the_interpreter():
    check("interpret", TRITON_INTERPRET="1")


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_the_kernels_compile(architecture, tmp_path):
    check(architecture, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))


def test_kernels_that_disagree_are_set_aside_with_a_message(caplog):
    wrong = mock.Mock(wraps=torch_kernels, topk=lambda tile, k: torch_kernels.topk(-tile, k))
    with mock.patch("rollgrad.head.backend.import_module", return_value=wrong):
        assert probe_triton(torch.device("cpu")) is torch_kernels
    assert "failed their check" in caplog.text
