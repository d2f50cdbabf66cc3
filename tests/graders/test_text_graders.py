import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from tests.graders.properties import build_grader, seeded, words

grade_exact, grade_token_f1 = build_grader("exact").score, build_grader("token_f1").score
phrases = st.lists(words, min_size=1, max_size=6, unique=True)


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        (" Paris.\nQ: next", "paris", 1),
        ("a\nb\nc", "a\nb", 1),
        ('"Heroes"', '"Heroes"', 1),
        ("Heroes", '"Heroes"', 0),
        ("rockin", "rockin'", 0),
        ("Paris, Texas", "Paris", 0),
        (".5", "5", 0),
        ("-5", "5", 0),
        ("", "!", 0),
        (" \n", "", 1),
        ("none", "", 0),
        (".", "", 0),
        ('""', "", 0),
    ],
)
def test_exact_ignores_only_case_spacing_final_punctuation_and_later_lines(reply, answer, expected):
    assert grade_exact(reply, answer) == expected


@seeded
@given(phrases, st.sampled_from(['"%s"', "'%s'", "`%s`", "\u201c%s\u201d", "**%s**", '%s"']))
def test_exact_rejects_any_quotation_marks_or_markup(tokens, wrapper):
    answer = " ".join(tokens)
    assert grade_exact("  ".join(tokens).upper() + ".", answer) == 1
    assert grade_exact(wrapper % answer, answer) == 0


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("The Eiffel Tower!", "eiffel tower", 1),
        ("red red car", "red bus", 2 / 5),
        ("U.S. Navy's 1,000", "US navys 1000", 1),
        ("vitamin", "vitamin A", 2 / 3),
        ("5.3", "3.5", 0),
        ("-5", "5", 0),
        ("北京大学", "北京", 2 / 3),
        ("", "paris", 0),
        ("", "", 1),
        ("paris", "", 0),
        ("...", "", 0),
        ("?", "+", 0),
    ],
)
def test_token_f1_counts_shared_tokens(reply, answer, expected):
    assert grade_token_f1(reply, answer) == pytest.approx(expected)


@seeded
@given(st.data(), phrases)
def test_token_f1_equals_scikit_learns_f1(data, vocabulary):
    subsets = st.lists(st.sampled_from(vocabulary), min_size=1, unique=True)
    reply, answer = data.draw(subsets), data.draw(subsets)
    expected = f1_score(*([word in text for word in vocabulary] for text in (answer, reply)))
    assert grade_token_f1(", ".join(reply), " ".join(answer)) == pytest.approx(expected)


@seeded
@given(words, words)
def test_regex_requires_a_match_whose_first_group_is_the_answer(identifier, answer):
    grade = build_grader("regex", pattern=r"^id: (\w+)$").score
    assert grade(f" id: {identifier.upper()}\n", "") == 1
    assert grade(f" id: {identifier.upper()}\n", answer) == (identifier == answer)
    assert grade(f"no id: {identifier}", "") == 0
