import pytest
from hypothesis import given
from hypothesis import strategies as st

from corrsteer.graders.letter import parse_letter
from tests.graders.properties import build_grader, seeded

grade_letter = build_grader("letter").score
LETTERS = "ABCDEFGHIJ"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (" B", "B"),
        ("(c)", "C"),
        ("d", "D"),
        ("I", "I"),
        ("A. A cat", "A"),
        ("A Paris", None),
        ("**D**) Paris", "D"),
        ("b) Paris", "B"),
        ("B Paris", "B"),
        ("B, a cat", "B"),
        ("C. Vitamin D", "C"),
        ("B. Paris\n\nOption A is wrong", "B"),
        ("B. Paris\nC. Rome", "B"),
        ("A is correct", "A"),
        ("I think B fits", "B"),
        ("Answer: b", "B"),
        ("Answer: A Paris", "A"),
        ("Answer: A 12 volts", "A"),
        ("The answer is A 3.5 m/s. B ignores drag.", "A"),
        ("Answer: A $40\nC omits the tax.", "A"),
        ("Answer: A 9-volt battery", None),
        ("The answer is B. Option D is incorrect.", "B"),
        ("The answer is A because plants need light.", "A"),
        ("The answer is B because a car moves.", "B"),
        ("The answer is B, A is too small.", "B"),
        ("The answer is A. No, the answer is D.", "D"),
        ("I would pick B, a safe choice over C.", "B"),
        ("The correct option is (D), unlike B.", "D"),
        ("The correct answer is:\n\n**D. Rome**\n\nB is a village.", "D"),
        ("### Final Answer\nD\n\nB is a village.", "D"),
        ("C is near.\n__Answer__: _D_", "D"),
        ("C is near.\nAnswer: `D`", "D"),
        ("C is near. <answer>D</answer>", "D"),
        ('{"reason": "C is near", "answer": "D"}', "D"),
        (r"C is near, so $\boxed{\text{(D) Rome}}$", "D"),
        (r"With \boxed{\Delta E} known, the answer is \(\mathbf{D}\)", "D"),
        ("C is near. The answer is choice **d**.", "D"),
        ("Antwort:\n\nAntwort: C", "C"),
        ("B不对\uff0c答案是C。", "C"),
        ("正解は\uff23です", "C"),
        ("A cat is a mammal, so the answer is C.", "C"),
        ("A 9-volt battery fits, hence D.", "D"),
        ("A GPU is faster: B", "B"),
        ("A **cat** is a mammal: B", "B"),
        ('A "prime" has two divisors (C)', "C"),
        ("A French city, so B", "B"),
        ("The answer is a mammal, C", "C"),
        ("Answer: A 5 kg mass falls faster, so D.", "D"),
        ("Option A describes it", "A"),
        ("A is wrong. B is correct.", "B"),
        ("A and B are wrong, which leaves D.", "D"),
        ("B is too slow and C is too big, so D.", "D"),
        ("Not A. It is C.", "C"),
        ("It is C, not option B.", "C"),
        ("The U.S. uses 20 \u00b0C: B", "B"),
        ("An X-ray finds it (B)", "B"),
        ("The answer is **A** 12 volts", "A"),
        ("The answer is A due to drag, unlike B", "A"),
        ("B is tempting, but it is C.", "C"),
        ("B ignores drag. **C**", "C"),
        ("**B** is tempting.\n\n**C. 12 N**", "C"),
        ("Option A: wrong\nOption B: right", "B"),
        ("A \u03b2-blocker: B", "B"),
        ("B, since it is larger than C.", "B"),
        ("A 9-volt battery", None),
        ("The answer is not B", None),
        ("I'm not sure", None),
        ("I would need more facts", None),
        ("Either B or C", None),
        ("B or C", None),
        ("Answer: A, B, C, D", None),
        ("Because", None),
        ("", None),
    ],
)
def test_a_reply_selects_one_letter_or_none(reply, expected):
    assert parse_letter(reply) == expected


@seeded
@given(
    st.permutations(LETTERS),
    st.sampled_from(["Answer: ", "**Answer**: ", "**ANSWER:** ", "The answer is option "]),
    st.sampled_from(["%s", "**%s**", "$%s$", "(%s)", r"\boxed{%s}", r"\(\text{%s}\)", "[%s]"]),
    st.sampled_from(["", ".", "\nA DNA test confirms it."]),
)
def test_a_named_answer_in_any_markup_overrides_other_letters(letters, marker, markup, suffix):
    expected, distractor = letters[:2]
    reply = f"{distractor} is tempting.\n{marker}{markup % expected}{suffix}"
    assert [letter for letter in LETTERS if grade_letter(reply, letter)] == [expected]
