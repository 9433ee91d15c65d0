import torch

from rollgrad.native.buffers import converted

WEIGHT = torch.randn(512, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()


def test_a_conversion_has_the_values_and_strides_of_torchs_own():
    for source in (WEIGHT, WEIGHT.T, WEIGHT[:, ::2], WEIGHT[:3]):
        torch.testing.assert_close(converted(source, torch.float32), source.float(), rtol=0, atol=0, check_stride=True)
    assert converted(WEIGHT, torch.bfloat16) is WEIGHT


def test_memory_is_used_again_only_when_no_view_or_saved_tensor_holds_it():
    x = torch.ones(512, requires_grad=True)
    first = converted(WEIGHT, torch.float32)
    address, product = first.data_ptr(), x @ first[:, :5]
    del first
    second = converted(-WEIGHT, torch.float32)
    assert second.data_ptr() != address
    product.sum().backward()
    torch.testing.assert_close(x.grad, WEIGHT[:, :5].float().sum(1))
    assert converted(WEIGHT, torch.float32).data_ptr() == address


def test_a_gradient_passes_through():
    weight = WEIGHT.clone().requires_grad_()
    converted(weight, torch.float32).sum().backward()
    assert torch.equal(weight.grad, torch.ones_like(weight))
