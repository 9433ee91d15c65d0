from rollgrad.rollouts.prompt_stream import prompt_order


def test_each_epoch_is_a_new_shuffle_of_every_row():
    stream = prompt_order(20, 0, 0, 40)
    assert sorted(stream[:20]) == sorted(stream[20:]) == list(range(20))
    assert stream[:20] != stream[20:]
    assert stream != prompt_order(20, 1, 0, 40)


def test_order_does_not_depend_on_how_the_stream_is_cut():
    pieces = {start: prompt_order(5, 3, start, 7) for start in (14, 0, 7)}
    assert pieces[0] + pieces[7] + pieces[14] == prompt_order(5, 3, 0, 21)


def test_order_is_pinned_so_that_old_runs_resume():
    assert prompt_order(5, 0, 3, 9) == [0, 4, 2, 4, 0, 3, 1, 3, 0]
