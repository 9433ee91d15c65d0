import random

import pytest
import torch

from rollgrad.records import Support, SupportBuilder, append_supports, support_builder
from rollgrad.records.support import pack_bits
from tests.plain.pretend_cuda import pretend_cuda


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("seed", range(8))
def test_each_builder_gets_its_rows_in_order(seed, device, monkeypatch):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    monkeypatch.setattr(support_builder, "_BLOCK_WORDS", rng.choice([1, 20, 2**18]))
    builders, sets = [SupportBuilder() for _ in range(4)], [[] for _ in range(4)]
    for _ in range(6):
        owners = rng.choices([None, 0, 1, 2], k=rng.randint(1, 12))
        kept = torch.rand(len(owners), rng.randint(1, 500), generator=generator) < rng.choice([0, 0.005, 0.9])
        bitmap = pack_bits(kept)
        with pretend_cuda():
            append_supports([None if i is None else builders[i] for i in owners], bitmap.to(device))
        for owner, row in zip(owners, kept, strict=True):
            if owner is not None:
                sets[owner].append(row.nonzero()[:, 0].tolist())
    for builder, expected in zip(builders, sets, strict=True):
        built = builder.build()
        assert built == Support.from_ids(expected)
        assert [x.dtype for x in (built.offsets, built.places, built.words)] == [torch.int64, torch.int32, torch.int64]


@pytest.mark.parametrize(("rows", "syncs"), [(8, 1), (200, 2)])
def test_appending_waits_for_the_device_at_most_twice(rows, syncs):
    with pretend_cuda() as gpu:
        append_supports([SupportBuilder()] * rows, torch.ones(rows, 2374, dtype=torch.int64, device="cuda"))
    assert gpu.syncs.total() == syncs


def test_building_makes_no_copy():
    builder = SupportBuilder()
    append_supports([builder], torch.tensor([[0, 5]]))
    first, second = builder.build(), builder.build()
    assert first.words.data_ptr() == second.words.data_ptr()


def test_whole_supports_are_appended_as_concat_joins_them():
    builder = SupportBuilder()
    parts = [Support.from_ids([[1, 99], [63]]), Support.unrestricted(2), Support.from_ids([]), Support.from_ids([[7]])]
    for part in parts:
        builder.extend(part)
    assert builder.build() == Support.concat(parts)
