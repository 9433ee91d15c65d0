"""The built-in tasks, whose rows are generated."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any


def _largest_number(rows: slice) -> list[dict[str, Any]]:
    """Asks for the largest of four numbers. The splits are disjoint slices of one list without duplicates."""
    draw = random.Random(0).random  # the one method whose stream Python promises to keep
    questions: dict[frozenset[int], list[int]] = {}
    while len(questions) < rows.stop:
        numbers = [10 + int(90 * draw()) for _ in range(4)]
        if len(distinct := frozenset(numbers)) == 4 and distinct not in questions:
            numbers.remove(largest := max(numbers))
            numbers.insert(len(questions) % 4, largest)
            questions[distinct] = numbers
    return [
        {
            "prompt": [
                {"role": "user", "content": f"Which is the largest number: {', '.join(map(str, numbers))}?"},
                {"role": "assistant", "content": "The answer is"},
            ],
            "answer": str(max(numbers)),
        }
        for numbers in list(questions.values())[rows]
    ]


def _review_openings(held_out: bool) -> list[dict[str, Any]]:
    """The first words of reviews that could go either way. The held-out ones are about other things."""
    trained = "film book meal hotel concert album play game lecture tour show novel service room ending cast"
    things = ("restaurant series museum soundtrack flight podcast story cafe" if held_out else trained).split()
    openings = [
        "The {} was",
        "I thought the {} was",
        "My review of the {}: it is",
        "After the {}, I felt",
        "To be honest, this {} is",
        "What can I say about the {}? It",
    ]
    return [{"prompt": opening.format(thing)} for thing in things for opening in openings]


BUILTIN_TASKS: dict[str, Callable[[], list[dict[str, Any]]]] = {
    "largest_number": partial(_largest_number, slice(64, 64 + 4096)),
    "largest_number:train": partial(_largest_number, slice(64, 64 + 4096)),
    "largest_number:test": partial(_largest_number, slice(0, 64)),
    "review_openings": partial(_review_openings, False),
    "review_openings:train": partial(_review_openings, False),
    "review_openings:test": partial(_review_openings, True),
}
