import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corrsteer.errors import InputError
from corrsteer.graders.labels import LabelSetGrader
from tests.graders.properties import build_grader, seeded, words

LABELS = ["car", "card", "card_declined", "spam", "not spam", "1", "-1", "C", "C++"]
PRIORITIES = ["urgent", "routine", "junk"]
TOPICS = ["sport", "travel", "food and drink", "law, tax"]
label_lists = st.lists(words, min_size=3, max_size=8, unique=True)


def list_matching_labels(reply, labels):
    grade = build_grader("label", labels).score
    return [label for label in labels if grade(reply, label)]


@pytest.mark.parametrize(
    ("labels", "reply", "expected"),
    [
        (LABELS, " Car.", "car"),
        (LABELS, "card", "card"),
        (LABELS, "Card declined, or car", "card_declined"),
        (LABELS, "**card-declined**", "card_declined"),
        (LABELS, r"$\boxed{\text{card\_declined}}$", "card_declined"),
        (LABELS, "It is __spam__.", "spam"),
        (LABELS, "It is not spam", "not spam"),
        (LABELS, "It is **not** spam", "not spam"),
        (LABELS, "This isn't spam.", "not spam"),
        (LABELS, "Non-spam", "not spam"),
        (LABELS, "-1", "-1"),
        (LABELS, "1.", "1"),
        (LABELS, "C++", "C++"),
        (LABELS, "carpet", None),
        (LABELS, "1.5", None),
        (LABELS, "0.1", None),
        (LABELS, "", None),
        (PRIORITIES, "non-urgent", None),
        (PRIORITIES, "Not *urgent*", None),
        (PRIORITIES, "I don't think it is urgent.", None),
        (PRIORITIES, "It is no longer urgent.", None),
        (PRIORITIES, "This is not an urgent message; it is routine.", "routine"),
        (PRIORITIES, "Neither urgent nor routine, but junk", "junk"),
        (PRIORITIES, "Not urgent or routine. Junk.", "junk"),
        (PRIORITIES, "Rather than urgent, I would say routine", "routine"),
        (PRIORITIES, "Urgent? No. Routine.", "routine"),
        (PRIORITIES, "I wouldn't describe it as terribly urgent", None),
        (PRIORITIES, "~~urgent~~ routine", "routine"),
        (PRIORITIES, "Urgent, not routine", "urgent"),
        (PRIORITIES, "No, urgent", "urgent"),
        (PRIORITIES, "No it is urgent", "urgent"),
        (PRIORITIES, "Why not\nurgent", "urgent"),
        (PRIORITIES, "It is not only urgent but vital", "urgent"),
        (PRIORITIES, "-urgent", "urgent"),
        (PRIORITIES, "It sounds urgent at first.\n**Answer:** routine", "routine"),
        (PRIORITIES, r"It sounds urgent, yet \boxed{junk}", "junk"),
        (PRIORITIES, "junk\nText: call me\nAnswer: urgent", "junk"),
        (["urgent", "non-urgent"], "It is not urgent", "non-urgent"),
        (["yes", "no"], "No, it is not.", "no"),
        (["A", "B", "none"], "A close reading gives B", "B"),
        (["A", "B", "none"], "This is a **B**", "B"),
        (["A", "B", "none"], "It is an A.", "A"),
        (["A", "B", "none"], "Grade A work", "A"),
        (["I", "II"], "I think it is II", "II"),
        (["S", "M"], "It's M", "M"),
        (["*", "**"], "**", "**"),
        (["\u2764", "meh"], "\u2764\ufe0f!", "\u2764"),
        (["体育", "财经"], "这篇文章属于财经类。", "财经"),
        (["体育", "财经"], "这不是体育\uff0c而是财经。", "财经"),
        (["满意", "不满意"], "客户非常满意", "满意"),
        (["满意", "不满意"], "客户很不满意", "不满意"),
        (["返品", "故障"], "返品ではありません。故障です。", "故障"),
        (["カー", "バス"], "カードです", None),
        (["만족", "불만"], "만족이 아니라 불만입니다", "불만"),
        (["만족", "보통"], "불만족입니다", None),
        (["บวก", "ลบ"], "รีวิวนี้เป็นบวกครับ", "บวก"),
        (["spam", "ham"], "这是spam邮件", "spam"),
        (["कम", "अधिक"], "कमी", None),
    ],
)
def test_a_reply_matches_at_most_the_one_label_that_it_affirms(labels, reply, expected):
    assert list_matching_labels(reply, labels) == ([expected] if expected else [])


@pytest.mark.parametrize("name", ["label", "label_set"])
def test_labels_that_normalize_to_the_same_text_are_rejected(name):
    with pytest.raises(InputError, match="top up, Top_Up"):
        build_grader(name, ["top up", "Top_Up", "other"])


@seeded
@given(
    label_lists,
    st.sampled_from(["%s", "**%s**", "_%s_", "`%s`", r"$\text{%s}$", '"%s"']),
    st.sampled_from(["not ", "Non-", "It isn't a ", "never "]),
)
def test_a_negated_label_is_skipped_in_any_markup(labels, markup, negation):
    negated = negation + markup % labels[0]
    assert list_matching_labels(negated, labels) == []
    assert list_matching_labels(f"{negated}, but {markup % labels[1]}", labels) == [labels[1]]


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("Travel and sport.", "sport,travel", 1),
        ("Sure, sport, travel", "sport,travel", 1),
        ("The topics are **sport** and **travel**, not food and drink.", "sport,travel", 1),
        ("law, tax, food and drink", '["food and drink", "law, tax"]', 1),
        ("sport\nlaw, tax", "law, tax;sport", 1),
        ("1. sport: they travel to a match\n2. food and drink", "sport|food and drink", 1),
        ("Topics:\n- sport (they travel to a match)", "sport", 1),
        ("sport: yes\ntravel: no", "sport", 1),
        ("sport\n\nThe team does travel, but that is secondary.", "sport", 1),
        ("They travel a lot.\nAnswer: sport", "sport", 1),
        ("sport, sport", "sport", 1),
        ("sport", "sport,travel", 0),
        ("sport, travel", "sport", 0),
        ("sport, gardening", "sport", 0),
        ("gardening\nsport", "sport", 0),
        ("", "sport", 0),
        ("", "", 1),
        ("None.", "", 1),
        ("[]", "[]", 1),
        ("sport", "", 0),
        ("lorem ipsum", "", 0),
        ("***", "", 0),
    ],
)
def test_label_sets_must_be_equal(reply, answer, expected):
    assert build_grader("label_set", TOPICS).score(reply, answer) == expected


def test_comma_separated_numeric_labels_are_not_a_decimal():
    assert LabelSetGrader.parse_labels("8,20", ["2", "8", "20"]) == {"8", "20"}


def test_without_labels_the_list_items_are_compared():
    grade = build_grader("label_set", []).score
    assert [grade(reply, "x,y") for reply in ("Y; x.", "x", "x, y, z")] == [1, 0, 0]
    assert [grade(reply, "") for reply in ("", "none", "x")] == [1, 1, 0]


@seeded
@given(label_lists, st.data(), st.sampled_from([",", ", ", "; ", "\n", "\n- ", " and ", " "]))
def test_label_set_is_set_equality_in_any_order_and_format(labels, data, separator):
    subsets = st.lists(st.sampled_from(labels), unique=True)
    reply_labels, other_labels = data.draw(subsets), data.draw(subsets)
    reply, grade = separator.join(reply_labels).upper(), build_grader("label_set", labels).score
    assert grade(reply, json.dumps(sorted(reply_labels))) == 1
    assert grade(reply, ",".join(other_labels)) == (set(reply_labels) == set(other_labels))
