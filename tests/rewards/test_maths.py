"""The reward math, on a table of cases, on generated answers and on input that is costly to evaluate."""

import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from threading import Thread

import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st

from rollgrad import rewards

LINES = Path(__file__).with_name("maths_cases.txt").read_text("utf-8").splitlines()
CASES = [line.replace("⏎", "\n").split(" ¦ ") for line in LINES if line and not line.startswith("#")]
FRAMES = [
    r"We have $x=6$, so it is $\boxed{{{}}}$. That took 2 steps.",
    r"\boxed{{-77}}. Wait, it is \boxed{{{}}}.",
    "We have $x=6$. <answer>{}</answer>",
    "We have $x=6$.\n**Final answer:** ${}$",
    "<think>\\boxed{{-77}}</think>So we get ${}$.",
    "{}",
]


def mark(text, reference):
    return rewards.math([text], [reference])[0]


def test_each_case_of_the_table_gets_its_mark():
    assert len(CASES) > 600
    assert [case for case in CASES if mark(case[2], case[1]) != int(case[0])] == []


@given(st.integers(-(10**40), 10**40), st.integers(1, 10**40), st.integers(2, 9), st.sampled_from(FRAMES))
def test_a_fraction_equals_itself_in_any_terms_and_never_its_neighbour(above, below, factor, frame):
    reference = Fraction(above, below)
    assert mark(frame.format(rf"\frac{{{above * factor}}}{{{below * factor}}}"), reference) == 1
    assert mark(frame.format(rf"\frac{{{above * factor + 1}}}{{{below * factor}}}"), reference) == 0


@given(st.integers(-(10**20), 10**20), st.integers(0, 30), st.sampled_from(FRAMES))
def test_a_number_is_exact_at_any_scale(digits, places, frame):
    reference = rf"{digits} \times 10^{{-{places}}}"
    assert mark(frame.format(f"{digits}e-{places}"), reference) == 1
    assert mark(frame.format(f"{digits + 1}e-{places}"), reference) == 0
    assert mark(frame.format(f"{digits:,}"), digits) == 1


@given(st.lists(st.integers(-99, 99), min_size=2, max_size=5, unique=True), st.randoms(use_true_random=False))
def test_order_matters_in_a_tuple_and_not_in_a_set(items, draw):
    shuffled = draw.sample(items, len(items))
    listed, given = (", ".join(map(str, each)) for each in (items, shuffled))
    boxes = " and ".join(rf"$\boxed{{{item}}}$" for item in shuffled)
    assert mark(boxes, rf"\{{{listed}\}}") == 1
    assert mark(rf"\boxed{{({given})}}", f"({listed})") == (shuffled == items)
    assert mark(boxes.replace("and", "or"), shuffled[-1]) == 0


def formula(draw, depth):
    if not depth:
        return draw.choice([*sympy.symbols("x y"), sympy.pi, sympy.sqrt(3), sympy.Rational(draw.randint(1, 9), 4)])
    a, b = formula(draw, depth - 1), formula(draw, draw.randrange(depth))
    return draw.choice([a + b, a - 2 * b, a * b, a / (b**2 + 1), a**2, b * sympy.sin(a), a + sympy.sqrt(b**2 + 2)])


def test_a_formula_equals_what_sympy_expands_it_to_and_nothing_near_it():
    draw = random.Random(0)
    for _ in range(60):
        expression = formula(draw, 3)
        reference, expanded = sympy.latex(expression), sympy.latex(sympy.expand(expression))
        assert mark(rf"\boxed{{{expanded}}}", reference) == 1, (expanded, reference)
        assert mark(rf"\boxed{{{expression}}}", reference) == 1, (expression, reference)
        assert mark(rf"\boxed{{{expanded} + 10^{{-25}}}}", reference) == 0, reference


def test_a_damaged_answer_or_reference_gets_a_mark_and_never_an_error():
    draw = random.Random(0)

    def damaged(text):
        other, cut = draw.choice(CASES)[draw.choice((1, 2))], draw.randint(0, len(text))
        return text[:cut] + other[draw.randint(0, len(other)) :][:6] + draw.choice(("", text[cut:]))

    assert {mark(damaged(text), draw.choice((answer, damaged(answer)))) for _, answer, text in CASES * 3} == {
        0,
        1,
        None,
    }


@pytest.mark.parametrize(
    "costly",
    [
        "9^{9^{9^{9^9}}}",
        "9**9**9**9",
        "(10^{9})!",
        "1e999999999",
        r"\binom{10^9}{5 \cdot 10^8}",
        "e^{e^{e^{e^{e^x}}}}",
        r"\sin(10^{100000})",
        "(x+y+1)^{9999999}",
        pytest.param("(" * 400 + "1" + ")" * 400, id="nested"),
        pytest.param("9" * 100_000, id="digits"),
        pytest.param(r"\boxed{" * 20_000, id="boxes"),
        pytest.param("$1$ or " * 20_000, id="hedges"),
    ],
)
def test_a_costly_answer_is_marked_off_the_main_thread_where_no_alarm_could_end_it(costly):
    marks = []
    texts = [rf"\boxed{{{costly}}}", f"The answer is {costly}"]
    thread = Thread(target=lambda: marks.extend(rewards.math(texts, ["7", "x+1"])), daemon=True)
    thread.start()
    thread.join(120)
    assert marks == [0, 0]


def test_a_number_beyond_the_bounds_equals_the_same_formula():
    assert mark(r"\boxed{9^{9^{{9}^{9}}}}", "9^{9^{9^9}}") == 1


def test_threads_do_not_disturb_each_other():
    with ThreadPoolExecutor(4) as threads:
        marks = threads.map(lambda n: mark(rf"\boxed{{\tan {n} \cos {n}}}", rf"\sin {n}"), range(1, 200))
    assert set(marks) == {1}
