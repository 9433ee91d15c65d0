import numpy as np

from rollgrad.data.builtin_tasks import BUILTIN_TASKS


def test_each_picture_has_as_many_shapes_as_its_answer_and_none_is_in_both_splits():
    rows = BUILTIN_TASKS["count_shapes"]() + BUILTIN_TASKS["count_shapes:test"]()
    assert len({row["images"][0].tobytes() for row in rows}) == len(rows) == 1200
    for row in rows[::7]:
        drawn = (np.asarray(row["images"][0]) != 255).any(2).reshape(4, 64, 4, 64)
        assert drawn.any((1, 3)).sum() == int(row["answer"])
        assert not drawn[:, 0].any()  # no shape crosses from one cell to another
        assert not drawn[..., 0].any()
