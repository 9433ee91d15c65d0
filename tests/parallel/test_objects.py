"""Python objects never travel over the groups that carry tensors, which on GPUs are NCCL's."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rollgrad.parallel import init_mesh
from tests.plain.forked_ranks import on_ranks


@pytest.mark.parametrize(("ranks", "tensor", "context"), [(2, 1, 1), (4, 2, 2)])
def test_every_group_gathers_objects_over_gloo_with_a_long_timeout(tmp_path, ranks, tensor, context):
    def work():
        mesh = init_mesh(torch.device("cpu"), tensor, context)
        for group in (mesh.data, mesh.context, mesh.tensor, mesh.fsdp):
            with mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather:
                assert group.all_gather_object(dist.get_rank()) == dist.get_process_group_ranks(group.handle)
            if group.size > 1:
                used = gather.call_args.args[2]
                assert used is not group.handle and dist.get_backend(used) == "gloo"
                assert used._get_backend(torch.device("cpu")).options._timeout > timedelta(days=1)

    on_ranks(ranks, work, tmp_path)
