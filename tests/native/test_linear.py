"""The decoding kernel, on weights of every format, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollgrad.native import library
from rollgrad.native.linear import StreamingLinear

pytestmark = pytest.mark.skipif(library.library() is None, reason="needs a C++ compiler with OpenMP")


def kernel_and_weight(form, outputs, inputs):
    if form != "nf4":
        weight = torch.randn(outputs, inputs).to(form)
        return StreamingLinear.of(weight), weight
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(torch.randn(outputs, inputs + -inputs % 64), quant_type="nf4")
    kernel = StreamingLinear.of_4bit(packed, state.shape, state.absmax, state.code, state.blocksize)
    return kernel, functional.dequantize_4bit(packed, state)


@settings(max_examples=120)
@given(
    form=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, "nf4"]),
    rows=st.sampled_from([1, 5, 8, 9, 16, 17, 40, 150]),
    outputs=st.integers(1, 100),
    inputs=st.sampled_from([1, 7, 64, 130, 1100]),
    threads=st.integers(1, 5),
    rank=st.sampled_from([0, 1, 16, 27]),
)
def test_each_row_has_the_exact_result_whatever_the_other_rows_and_the_threads(
    form, rows, outputs, inputs, threads, rank
):
    torch.manual_seed(rows + outputs)
    kernel, weight = kernel_and_weight(form, outputs, inputs)
    if rank:
        down, up = torch.randn(rank, weight.shape[1]), torch.randn(outputs, rank) / rank
        kernel, weight = kernel.with_adapter(down, up), weight.double() + up.double() @ down.double()
    x = torch.randn(1, rows, weight.shape[1])
    last = kernel(x[0, -1])
    torch.set_num_threads(threads)
    try:
        out = kernel(x)
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(out.double(), x.double() @ weight.double().T, rtol=1e-5, atol=3e-4)
    assert torch.equal(out[0, -1], last)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_is_widened_exactly(dtype):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    torch.testing.assert_close(
        StreamingLinear.of(weight)(torch.ones(1)), weight[:, 0].float(), rtol=0, atol=0, equal_nan=True
    )


def test_a_weight_that_it_cannot_read_is_left_to_torch():
    assert StreamingLinear.of(torch.randn(4, 5).T) is None
    assert StreamingLinear.of(torch.randn(4, 5).double()) is None
    assert StreamingLinear.of(torch.randn(4, 5)).with_adapter(torch.randn(2, 5), torch.randn(4, 3)) is None
