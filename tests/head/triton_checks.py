"""Run by test_triton.py in a process of its own, as Triton decides at import whether it interprets."""

import itertools
import math
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from rollgrad import token_stats
from rollgrad.head import triton_kernels
from rollgrad.head.backend import Backend, probe_triton
from tests.plain.dense_head import Case


def interpret():
    assert probe_triton(torch.device("cpu")) is triton_kernels
    with mock.patch("rollgrad.head.stats.backend_for", return_value=Backend(triton_kernels, rows=2, columns=50)):
        Case(3, 70, seed=0, kl_views=("sampled", "sampled")).check()
        Case(3, 70, seed=1, kl_views=("sampled", "raw"), softcap=5.0, scale=0.5).check()
        Case(3, 52, seed=2, support=False, temperature=1.0, top_k=5).check()

        weight = torch.tensor([[1.0], [-math.inf], [1.0], [1.0]], requires_grad=True)
        stats = token_stats(torch.ones(1, 1), weight, torch.tensor([0]), top_k=4)
        stats.entropy.sum().backward()
        assert math.isclose(stats.entropy.item(), math.log(3), rel_tol=1e-6)
        assert stats.top_ids.sort().values.tolist() == [[0, 1, 2, 3]]
        assert weight.grad.isfinite().all()


def compile_for(architecture):
    types = {"bitmap_bytes": "*u8", "indices": "*i64", "inv_temperature": "fp32", "anchor_inv_temperature": "fp32"}
    types |= dict.fromkeys(["out", "coefs", "tile", "anchor", "values"], "*fp32")
    kernels = (triton_kernels._reduce_tile, triton_kernels._gradient, triton_kernels._topk)
    for kernel, on in itertools.product(kernels, (False, True)):
        switches = {name: {"BLOCK": 8192, "K": 1 + 2 * on}.get(name, on) for name in kernel.arg_names if name.isupper()}
        signature = {name: "constexpr" if name.isupper() else types.get(name, "i32") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, switches)
        built = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": 16})
        assert built.asm["cubin"]
        assert f".target sm_{architecture}" in built.asm["ptx"]


if __name__ == "__main__":
    interpret() if sys.argv[1] == "interpret" else compile_for(int(sys.argv[1]))
