"""The large matmuls, switched on whatever the processor, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from rollgrad.models.patches import linear
from rollgrad.native import library, matmul
from tests.plain import tiny
from tests.plain.replaying import SGD, check_against_reference, make_lines

pytestmark = pytest.mark.skipif(library.library() is None, reason="needs a C++ compiler with OpenMP")
SIZES = st.sampled_from([1, 5, 32, 71, 200, 577, 1100])


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    made = []
    monkeypatch.setattr(matmul, "_MIN_SIZE", 1)
    monkeypatch.setattr(matmul, "call", lambda *arguments: made.append(1) or library.call(*arguments))
    for module in (matmul, linear):
        monkeypatch.setattr(module, "beats_torch", lambda: True)
    yield made
    torch.set_num_threads(1)


def matrix(rows, columns, layout):
    if layout == "transposed":
        return torch.randn(columns, rows + 3)[:, 3:].T
    return torch.randn(rows, 2 * columns)[:, ::2] if layout == "strided" else torch.randn(rows, columns + 1)[:, 1:]


@settings(max_examples=60)
@given(SIZES, SIZES, SIZES, st.tuples(*[st.sampled_from(["rows", "transposed", "strided"])] * 2), st.integers(2, 7))
def test_any_shape_and_layout_gives_the_same_result_at_any_number_of_threads(
    calls, rows, depth, columns, layouts, threads
):
    torch.manual_seed(rows + depth)
    left, right = matrix(rows, depth, layouts[0]), matrix(depth, columns, layouts[1])
    expected, before, whole = left.double() @ right.double(), len(calls), torch.ones(rows + 2, columns + 2)
    torch.set_num_threads(1)
    alone = matmul.mm(left, right, torch.full((rows, columns), torch.nan))
    torch.set_num_threads(threads)
    assert torch.equal(matmul.mm(left, right), alone)
    torch.testing.assert_close(alone.double(), expected, rtol=1e-5, atol=3e-4)
    matmul.addmm_(whole[1:-1, 1:-1], left, right)
    torch.testing.assert_close(whole.double(), torch.nn.functional.pad(expected, [1] * 4) + 1, rtol=1e-5, atol=3e-4)
    assert len(calls) == before + 3


@settings(max_examples=20)
@given(SIZES, SIZES, SIZES, st.booleans())
def test_a_right_operand_in_bfloat16_gives_the_result_of_its_float32_copy(calls, rows, depth, columns, transposed):
    left, before = torch.randn(rows, depth), len(calls)
    right = torch.randn(columns, depth).bfloat16().T if transposed else torch.randn(depth, columns).bfloat16()
    assert torch.equal(matmul.mm(left, right), matmul.mm(left, right.float()))
    assert len(calls) == before + 2


def test_what_the_kernel_cannot_do_is_left_to_torch(calls):
    left, right = torch.randn(4, 5), torch.randn(5, 6)
    assert matmul.mm(left.clone().requires_grad_(), right).requires_grad
    assert matmul.mm(left.double(), right.double()).dtype == torch.float64
    torch.testing.assert_close(matmul.addmm_(torch.zeros(6, 4).T, left, right), left @ right)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        matmul.mm(left, left)
    assert not calls


@pytest.mark.parametrize(("family", "lora", "checkpointing"), [("llama", 0, 0), ("qwen2", 0, 1), ("qwen2", 1, 0)])
def test_the_update_is_the_dense_one(calls, family, lora, checkpointing):
    model = tiny.model(family)
    lines = make_lines(model)
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    keys = {
        "model": {"activation_checkpointing": bool(checkpointing)},
        "update": SGD | {"epochs": 2},
        "objective": {"anchors": {"start": {"coef": 0.3, "estimator": "exact"}}},
    }
    check_against_reference(model, lines, keys)
    assert len(calls) > 100


@pytest.mark.parametrize("layout", ["rows", "transposed"])
def test_a_large_row_or_column_costs_the_others_no_precision(layout):
    torch.manual_seed(0)
    left, right = matrix(50, 300, layout), matrix(300, 70, layout)
    left *= 10 ** (24 * torch.rand(50, 1) - 12)
    right *= 10 ** (24 * torch.rand(70) - 12)
    left[7], right[:, 9] = 0, 0
    left, right, result = left.double(), right.double(), matmul.mm(left, right)
    assert ((result - left @ right).abs() <= 1e-6 * left.norm(dim=1, keepdim=True) * right.norm(dim=0)).all()


@pytest.mark.parametrize("value", [-torch.inf, torch.nan])
def test_a_number_that_is_not_finite_stays_in_its_row_or_column(value):
    torch.manual_seed(0)
    left, right = torch.rand(50, 300) + 0.1, torch.rand(300, 70) + 0.1
    left[3, 200] = right[5, 40] = value
    expected = (left.double() @ right.double() + 1).float()
    torch.testing.assert_close(
        matmul.addmm_(torch.ones(50, 70), left, right), expected, rtol=1e-5, atol=0, equal_nan=True
    )
