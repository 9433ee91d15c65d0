from random import Random

import pytest

from rollgrad.engines.builtin.page_pool import PagePool, page_table

SIZE = 3


def common_length(a, b):
    return max(n for n in range(len(a) + 1) if a[:n] == b[:n])


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("capacity", [8, 10_000])
def test_a_found_prefix_is_really_in_its_pages_and_with_room_it_is_the_longest(seed, capacity):
    """Each slot holds all the tokens up to its own, which is what a key depends on."""
    random, pool, slots, live, committed = Random(seed), PagePool(capacity, SIZE), {}, [], [()]

    def write(table, tokens, start):
        slots.update({(table[at // SIZE], at % SIZE): tokens[: at + 1] for at in range(start, len(tokens))})

    def holds(table, tokens):
        return all(slots[table[at // SIZE], at % SIZE] == tokens[: at + 1] for at in range(len(tokens)))

    def more():
        return tuple(random.choices((0, 1), k=random.randint(1, 4)))

    for _ in range(300):
        if not live or (len(live) < 4 and random.random() < 0.4):
            table, tokens = page_table(), random.choice(committed)[: random.randrange(12)] + more()
            prefix = pool.find(tokens)
            assert capacity == 8 or prefix.length == max(common_length(tokens, each) for each in committed)
            if pool.grow(table, len(tokens), prefix):
                for at in range(prefix.length % SIZE if prefix.to_copy is not None else 0):
                    slots[table[len(prefix.pages)], at] = slots[prefix.to_copy, at]
                write(table, tokens, prefix.length)
                live.append((table, tokens))
        else:
            table, tokens = live.pop(random.randrange(len(live)))
            if random.random() < 0.6:
                pool.commit(table, tokens)
                committed.append(tokens)
            if random.random() < 0.6 and pool.grow(table, len(longer := tokens + more())):
                write(table, longer, len(tokens))
                live.append((table, longer))
            else:
                pool.release(table, keep=random.choice([0, 4, 100]) if capacity == 8 else 100)
        assert all(holds(*each) for each in live)
        assert pool.available == capacity - len({page for table, _ in live for page in table})


def test_a_page_that_will_be_asked_for_again_is_worth_more_memory_and_another_is_not():
    for keep, touched in ((0, 2), (6, 4)):
        pool, table = PagePool(100, SIZE), page_table()
        pool.grow(table, 6)
        pool.commit(table, (1,) * 6)
        pool.release(table, keep)
        pool.grow(table, 6)
        assert (pool.touched, pool.find((1,) * 6).length) == (touched, keep)
