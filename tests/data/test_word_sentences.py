from rollgrad.data.builtin_tasks import BUILTIN_TASKS
from rollgrad.rewards import uses_words


def test_every_row_can_be_solved_and_no_held_out_word_is_trained_on():
    trained, held_out = (BUILTIN_TASKS[f"word_sentences:{split}"]() for split in ("train", "test"))
    words = [row["words"].split() for row in trained + held_out]
    assert len({frozenset(each) for each in words}) == 3300
    assert [len(each) for each in words[2997:3005]] == [2, 3, 4, 2, 3, 4, 5, 2]
    assert not {word for each in words[:3000] for word in each} & {word for each in words[3000:] for word in each}
    for row, each in zip(trained + held_out, words, strict=True):
        assert row["prompt"][-1]["content"].endswith(", ".join(each))
        sentence = " ".join(map("{} the {}".format, ("Yesterday", "saw", "near", "by", "in"), each)) + "."
        assert uses_words([sentence], [row["words"]]) == [1]
