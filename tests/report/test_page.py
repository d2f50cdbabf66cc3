"""The HTML report, in a real browser."""

from contextlib import contextmanager
from dataclasses import replace

import pandas as pd
import pytest
from playwright.sync_api import expect

from corrsteer.promotion.report_sync import load_version_report_data
from corrsteer.registry.client import open_store
from corrsteer.registry.references import resolve_version
from corrsteer.report.html import write_page
from tests.projects import PACK
from tests.report.conftest import ESCAPED_MARKUP, MARKUP

PHONE_VIEWPORT = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def report(gated_project):
    with open_store(gated_project.project) as store:
        return load_version_report_data(
            gated_project.project, store, resolve_version(store, f"{PACK}/2")
        )


@pytest.fixture
def open_report(browser, tmp_path):
    """Open a report. Fail if it sends a request, logs a message or overflows the viewport."""

    @contextmanager
    def open_in_browser(report):
        path, events = tmp_path / "report.html", []
        write_page(path, report)
        with browser.new_context(viewport=PHONE_VIEWPORT, offline=True) as context:
            page = context.new_page()
            page.on("request", lambda request: events.append(request.url))
            for kind in ("console", "pageerror", "dialog"):
                page.on(kind, lambda event: events.append(event))
            page.goto(path.as_uri())
            yield page
            assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
        assert events == [path.as_uri()]

    return open_in_browser


def test_the_variant_selector_shows_that_variants_features(gated_project, report, open_report):
    finalists = pd.read_parquet(gated_project.build_directory / "finalists.parquet")
    with open_report(report) as page:
        for variant in "ASP":
            page.get_by_role("radio", name=variant, exact=True).check()
            expected_rows = finalists[finalists["variant"] == variant]
            cells = page.locator(".cell:visible small").all_inner_texts()
            assert cells == list(expected_rows["feature"].astype(str))
            expect(page.locator("[id^=points-] use:visible")).to_have_count(len(expected_rows))
        expect(page.get_by_role("radio", name="T", exact=True)).to_be_disabled()


def test_search_filters_changed_answers_by_text_and_kind(report, open_report):
    evidence = report.evidence
    scores = evidence.answers.pivot(index="id", columns="arm", values="score")
    fixed = scores.index[scores[report.manifest.variant] > scores["unsteered"]]
    examples = evidence.examples[evidence.examples["id"].isin(fixed)]
    green = examples[examples["answer"] == "green"]
    assert 6 < len(green) < len(fixed)
    with open_report(report) as page:
        page.fill("#search", "GREEN bold")
        expect(page.locator("#found")).to_have_text(f"{len(green)} of {len(fixed)} changed answers")
        page.click("#more")
        assert page.locator("#changes p").all_text_contents() == [
            text.replace(MARKUP, ESCAPED_MARKUP) for text in green["message"]
        ]
        page.get_by_role("radio", name="broken").check()
        expect(page.locator("#changes article")).to_have_count(0)


@pytest.mark.parametrize(("other_answer", "expected"), [("red", "(empty)"), ("", "")])
def test_an_empty_right_answer_is_labelled_unless_the_task_has_no_answers(
    report, open_report, other_answer, expected
):
    examples = report.evidence.examples.assign(answer=other_answer)
    examples.loc[examples["message"].str.contains(" w4"), "answer"] = ""
    evidence = replace(report.evidence, examples=examples)
    with open_report(replace(report, evidence=evidence)) as page:
        page.fill("#search", "w4")
        assert expected in page.locator("#changes .right dd").all_text_contents()


def test_markup_in_prompts_replies_tokens_and_notes_is_shown_as_text(report, open_report):
    features = report.features.assign(
        active_tokens=[[MARKUP[:16]]] * len(report.features), neuronpedia="javascript:alert(1)"
    )
    study = {"transfer": {"title": MARKUP, "rows": [], "notes": [MARKUP], "seconds": 0}}
    with open_report(replace(report, features=features, study=study)) as page:
        for selector in ("#changes p", "#changes dd", "blockquote", "#study h3", "#study .note"):
            expect(page.locator(selector).first).to_contain_text(ESCAPED_MARKUP)
        expect(page.locator("#features code").first).to_have_text(MARKUP[:16])
        expect(page.locator("section a")).to_have_count(0)


def test_the_sweep_has_a_chart_per_cost_with_the_pareto_front_marked(report, open_report):
    guard, scales = "costs $x_$ <b>", report.evidence.summary.to_dict()["scales"]
    rows = [
        row | {"name": f"{benchmark} at {row['scale']}", "benchmark": benchmark} | extra
        for row in scales
        for benchmark, extra in (("test", {"pareto": row["scale"] > 0.5}), (guard, {}))
    ]
    study = {"sweep": {"title": "The sweep", "rows": rows, "notes": [], "seconds": 0}}
    with open_report(replace(report, study=study)) as page:
        expect(page.locator("#study tbody tr")).to_have_count(len(rows))
        drift, against_guard = page.locator("#study svg").all()
        expect(against_guard).to_contain_text(f"right on guard {guard}")
        expect(drift.locator("#ringed use")).to_have_count(len(scales) - 1)


def test_the_last_of_14000_changed_answers_can_be_found(report, open_report):
    evidence, ids = report.evidence, [f"{number:015x}" for number in range(14_000)]
    inputs = [f'{{"text": "{"word " * 100}row{number}."}}' for number in range(len(ids))]
    shared_columns = {"id": ids, "group": ids, "answer": "red"}
    answers = pd.concat(
        pd.DataFrame(shared_columns).assign(
            benchmark="test", arm=arm, reply=arm, score=float(arm != "unsteered")
        )
        for arm in evidence.answers["arm"].unique()
    )
    examples = pd.DataFrame(shared_columns).assign(inputs=inputs, alternatives="")
    large_evidence = replace(evidence, examples=examples, answers=answers)
    with open_report(replace(report, evidence=large_evidence)) as page:
        assert page.locator("body *").count() < 5000
        page.fill("#search", "row13999.")
        expect(page.locator("#found")).to_have_text("1 of 14,000 changed answers")
