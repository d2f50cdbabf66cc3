"""Helpers, Hypothesis settings and strategies for the graders' tests."""

from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from corrsteer.graders.registry import load_grader
from corrsteer.pack.manifest import Grading

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow],
)
# Distinct words that are no articles, negators or other English words.
words = st.text("bcdfg", min_size=2, max_size=5).map("zq{}".format)
# Fragments that the graders' patterns react to.
FRAGMENTS = [
    *"019,.-/^{}()$*_:=\"'\n Aa",
    *["\\boxed{", "\\frac{", "\\text{", "####", "answer is ", "Answer:", "not ", " or ", "000"],
    *[" because ", "Check:", "is wrong", "it is ", "spam", "B", "e9", "\u00bd", "\u00b2", "万"],
]
arbitrary_replies = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=30).map(
    "".join
)


def build_grader(name, labels=(), **options):
    return load_grader(Grading(name, "answer", list(labels), 8, options), Path())
