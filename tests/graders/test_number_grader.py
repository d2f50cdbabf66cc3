import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corrsteer.graders.number import find_final_literal, parse_number_answer
from tests.graders.number_replies import NUMBER_REPLIES
from tests.graders.properties import build_grader, seeded
from tests.shared import SHARED_DATA, needs_shared_data

grade_number = build_grader("number").score
TEMPLATES = [
    "%s",
    "It comes to %s m^2.",
    "Take 3 and 4.\n#### %s",
    "The answer is %s, because 15 - 3 = 12.",
    r"Not \boxed{71} but \boxed{%s}, as 8 + 1 = 9.",
    "**Final answer**: %s\nCheck: 2 * 2 = 4",
]
templates = st.sampled_from(TEMPLATES)


@pytest.mark.parametrize(("reply", "expected"), NUMBER_REPLIES)
def test_the_final_answer_is_selected_and_evaluated(reply, expected):
    literal = find_final_literal(reply)
    assert (literal and literal.value) == (expected and Fraction(expected))


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("$18", 18),
        ("1,200", 1200),
        ("45%", 45),
        ("12 apples", 12),
        ("20 m^2", 20),
        ("x = -5", -5),
        ("1e-05", Fraction(1, 100_000)),
        (r"\frac{3}{4}", Fraction(3, 4)),
        ("The answer is 15.", 15),
        ("12 * 100 = <<12*100=1200>>1200\n#### 1,200", 1200),
        (r"Since 2 + 3 = 5, we get $\boxed{5}$.", 5),
        *((text, None) for text in ["7:30", r"3\sqrt{2}", "3,5", "1.200,50", "2 or 3", "N/A", ""]),
        *((text, None) for text in ["3-4", "2024-01-05", "1.2.3", "(1, 2)", "2x", "#### 7:30"]),
    ],
)
def test_a_right_answer_must_be_exactly_one_number(answer, expected):
    assert parse_number_answer(answer) == expected


def test_a_scale_word_is_a_factor_or_the_unit():
    scores = [grade_number("It is $4 million.", answer) for answer in ("4000000", "4", "4000")]
    assert scores == [1, 1, 0]


def test_a_reply_without_a_number_never_matches_an_answer_without_one():
    assert grade_number("none", "none") == 0


@seeded
@given(
    st.integers(-(10**12), 10**12),
    st.sampled_from([("", "."), (",", "."), (" ", ","), (".", ","), ("'", "."), ("{,}", ".")]),
    templates,
)
def test_an_amount_in_any_locale_matches_only_its_value(cents, separators, template):
    formatted = f"{abs(cents) // 100:,}.{abs(cents) % 100:02}"
    localized = formatted.translate(str.maketrans(dict(zip(",.", separators, strict=True))))
    reply = template % ("-" * (cents < 0) + localized)
    assert grade_number(reply, str(Fraction(cents, 100))) == 1
    assert grade_number(reply, str(Fraction(cents + 1, 100))) == 0


@seeded
@given(st.integers(-999, 999), st.integers(-999, 999).filter(bool), st.booleans(), templates)
def test_a_latex_fraction_keeps_every_sign(numerator, denominator, is_negated, template):
    reply = template % ("-" * is_negated + rf"\frac{{{numerator}}}{{{denominator}}}")
    expected = Fraction(numerator, denominator) * (-1 if is_negated else 1)
    assert grade_number(reply, str(expected)) == 1
    assert grade_number(reply, str(-expected)) == (expected == 0)


@needs_shared_data
@pytest.mark.parametrize("split", ["train", "test"])
def test_every_gsm8k_solution_gives_its_final_number(split):
    for line in (SHARED_DATA / f"gsm8k/{split}.jsonl").read_text().splitlines():
        solution = json.loads(line)["answer"]
        expected = int(solution.rpartition("####")[2].replace(",", ""))
        assert parse_number_answer(solution) == expected, solution
