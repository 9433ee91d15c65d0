"""The built-in tasks, whose rows are generated."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

from rollgrad.errors import UserError
from rollgrad.image_files import NEEDS_PILLOW

_COLOURS = ("red", "green", "blue", "orange", "purple", "black")
_TRAINED_NOUNS = (
    "dog cat bird horse child teacher farmer doctor river garden window table book letter apple bread boat train "
    "bridge mountain rain moon fire door road tree key song coffee market girl king sailor artist forest beach "
    "kitchen school chair lamp cake milk car bicycle snow wind star hat ball flower clock box fish cow hill street "
    "bed cup shoe picture"
)
_HELD_OUT_NOUNS = (
    "rabbit lion duck mouse boy queen nurse baker lake island castle library wall desk map candle soup cheese truck "
    "ship cloud storm sun coat drum leaf basket mirror field village"
)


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


def _word_sentences(nouns: str, most: int, rows: int) -> list[dict[str, Any]]:
    """Asks for a sentence with two to `most` nouns in turn. No two rows have the same set of them."""
    draw = random.Random(0).random
    sets: dict[frozenset[str], list[str]] = {}
    while len(sets) < rows:
        words = sorted(nouns.split(), key=lambda _: draw())[: 2 + len(sets) % (most - 1)]
        sets.setdefault(frozenset(words), words)
    return [
        {
            "prompt": [
                {"role": "system", "content": "Use simple words and no commas."},
                {"role": "user", "content": f"Put these words in one short sentence: {', '.join(words)}"},
            ],
            "words": " ".join(words),
        }
        for words in sets.values()
    ]


def _count_shapes(rows: range) -> list[dict[str, Any]]:
    """Asks how many shapes a picture has, from 1 to 5 in turn. A row's number seeds its picture."""
    question = [{"type": "image"}, {"type": "text", "text": "How many shapes are there? Answer with a number."}]
    counts = {row: 1 + row % 5 for row in rows}
    return [
        {"prompt": [{"role": "user", "content": question}], "images": [_shapes(count, row)], "answer": str(count)}
        for row, count in counts.items()
    ]


def _shapes(count: int, seed: int) -> Any:
    """A picture of circles, squares and triangles of random sizes and colours, each in its own cell of a grid."""
    try:
        from PIL import Image, ImageDraw
    except ImportError:
        raise UserError(NEEDS_PILLOW) from None

    draw, cell = random.Random(seed).random, 64
    picture = Image.new("RGB", (4 * cell, 4 * cell), "white")
    canvas = ImageDraw.Draw(picture)
    for place in sorted(range(16), key=lambda _: draw())[:count]:
        size = 28 + int(24 * draw())
        x, y = (cell * index + 4 + int((cell - size - 8) * draw()) for index in divmod(place, 4))
        colour, kind = _COLOURS[int(len(_COLOURS) * draw())], int(3 * draw())
        if kind == 0:
            canvas.ellipse((x, y, x + size, y + size), colour)
        elif kind == 1:
            canvas.rectangle((x, y, x + size, y + size), colour)
        else:
            canvas.polygon([(x, y + size), (x + size, y + size), (x + size // 2, y)], colour)
    return picture


BUILTIN_TASKS: dict[str, Callable[[], list[dict[str, Any]]]] = {
    "count_shapes": partial(_count_shapes, range(200, 200 + 1000)),
    "count_shapes:train": partial(_count_shapes, range(200, 200 + 1000)),
    "count_shapes:test": partial(_count_shapes, range(200)),
    "largest_number": partial(_largest_number, slice(64, 64 + 4096)),
    "largest_number:train": partial(_largest_number, slice(64, 64 + 4096)),
    "largest_number:test": partial(_largest_number, slice(0, 64)),
    "review_openings": partial(_review_openings, False),
    "review_openings:train": partial(_review_openings, False),
    "review_openings:test": partial(_review_openings, True),
    "word_sentences": partial(_word_sentences, _TRAINED_NOUNS, 4, 3000),
    "word_sentences:train": partial(_word_sentences, _TRAINED_NOUNS, 4, 3000),
    "word_sentences:test": partial(_word_sentences, _HELD_OUT_NOUNS, 5, 300),  # 5 keeps pass@64 below 100%
}
