from pathlib import Path

from corrsteer.config.loading import parse_pack
from corrsteer.evaluation.summary import LabelMetrics, Metrics, Summary
from corrsteer.refit.result import build_recommendations

TASK = {"data": "rows.csv", "prompt": "{text}", "answer": "topic"}


def format_recommendations(steered, labels, **settings):
    summary = Summary.model_construct(
        test=Metrics.model_construct(steered=steered),
        labels={label: LabelMetrics.model_construct(steered=s) for label, s in labels.items()},
    )
    pack = parse_pack("a", {"model": {"id": "a/b"}, "task": TASK} | settings, Path())
    return "\n".join(build_recommendations(summary, pack))


def test_no_recommendations_if_every_label_reaches_the_threshold():
    assert format_recommendations(0.7, {"a": 0.5, "b": 0.9}) == ""


def test_labels_below_the_threshold_are_listed_in_ascending_order():
    text = format_recommendations(0.6, {"a": 0.3, "b": 0.9, "c": 0.1}, variants=["D"])
    assert "wrong: c (10% right), a (30% right)." in text
    assert "task_only" in text and "add D" not in text
    assert "e (0% right), 3 more." in format_recommendations(0, dict.fromkeys("abcdefgh", 0))


def test_only_settings_that_are_not_enabled_are_recommended():
    text = format_recommendations(0.2, {}, variants=["A"], task_only=True)
    assert "Most answers" in text and "add D" in text and "task_only" not in text
