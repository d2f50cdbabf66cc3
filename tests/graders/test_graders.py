"""Properties that every built-in text grader has."""

import time

import pytest
from hypothesis import given

from corrsteer.graders.base import GradingInput
from corrsteer.graders.refusal import REFUSE
from corrsteer.graders.registry import GRADERS
from tests.graders.properties import arbitrary_replies, build_grader, seeded

ANSWERS = {"number": "1", "letter": "B", "json": "{}", "json_fields": "{}", "refusal": REFUSE}
GRADER_NAMES = [name for name, grader in GRADERS.items() if grader.default_model is None]
REPEATED_UNITS = [
    *" \n1_-*({\u201c",
    *["1,", "1 ", "111 ", "a-", "A ", "not ", "spam or ", "answer is ", "\\boxed{", "\\frac{1}{"],
    *["#### ", "| ", "i cannot ", "B, "],
]


def grade_with(name, reply):
    grader = build_grader(name, ["spam", "not spam", "A"], pattern="spam")
    (score,) = grader.score_batch([GradingInput(reply, ANSWERS.get(name, "spam"))])
    return score


def measure_cpu_seconds(name, reply):
    start = time.thread_time()
    grade_with(name, reply)
    return time.thread_time() - start


@pytest.mark.parametrize("name", GRADER_NAMES)
@seeded
@given(reply=arbitrary_replies)
def test_any_reply_gets_a_score_from_zero_to_one(name, reply):
    assert 0 <= grade_with(name, reply) <= 1


@pytest.mark.parametrize("name", GRADER_NAMES)
def test_time_is_linear_in_the_length_of_a_repetitive_reply(name):
    for unit in REPEATED_UNITS:
        short, long = (
            measure_cpu_seconds(name, f"x{unit * (length // len(unit))}x 1 B")
            for length in (2_000, 16_000)
        )
        # The ratio is 8 for linear time and 64 for quadratic time.
        assert long < 24 * short + 0.1, unit
