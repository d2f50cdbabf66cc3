"""The trigger that `init` writes, its validation, and its effect on default guards."""

from pathlib import Path

import pytest

from corrsteer.config.loading import list_pack_names, load_pack_settings, parse_pack
from corrsteer.errors import InputError
from corrsteer.refit.result import build_upgrade_advice
from tests.projects import ProjectFixture
from tests.synthetic_model import build_synthetic_rows, write_rows

DATA = ["--data", "rows.csv", "--answer-column", "colour"]
TASK = {"data": "rows.csv", "prompt": "Colour of: {text}", "answer": "colour"}


def parse_settings(task=TASK, **settings):
    return parse_pack("a", {"model": {"id": "a/b"}, "task": task} | settings, Path())


@pytest.mark.parametrize(
    ("arguments", "trigger", "min_kept"),
    [
        ([], "template", 0.98),
        ([*DATA, "--prompt-column", "text"], "template", 0.98),
        ([*DATA, "--prompt", " {text}\n"], "probe", 0.98),
        ([*DATA, "--prompt", "{text}", "--variants", "T"], "none", 0.8),
        (["--data", "rows.csv", "--prompt", "Help: {text}", "--grader", "refusal"], "none", 0.8),
        (["--benchmark", "harmbench"], "none", 0.8),
        (["--benchmark", "mmlu"], "template", 0.98),
        (["--paper", "gemma-2-2b", "--benchmark", "mmlu"], "none", 0.8),
    ],
)
def test_init_writes_a_trigger_and_its_drift_limit(tmp_path, arguments, trigger, min_kept):
    write_rows(tmp_path / "rows.csv", build_synthetic_rows(40))
    workspace = ProjectFixture(tmp_path)
    result = workspace.run_cli("init", ".", *arguments)
    assert result.status == 0, result.err
    settings = load_pack_settings(workspace.project, *list_pack_names(workspace.project))
    assert (settings.trigger, settings.gate.min_kept) == (trigger, min_kept)
    assert build_upgrade_advice(settings) == []
    if not {"--variants", "--paper"} & set(arguments):
        assert settings.variants == ["S", "A", "P", "D"]


def test_settings_without_a_trigger_keep_their_behaviour_and_get_advice():
    settings = parse_settings()
    assert (settings.trigger, settings.variants) == ("none", ["S", "A", "P", "T"])
    (advice,) = build_upgrade_advice(settings)
    assert "variants: [S, A, P, D]; trigger: template; gate.min_kept: 0.98" in advice
    assert "trigger: probe" in build_upgrade_advice(parse_settings(TASK | {"prompt": "{text}"}))[0]


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ({"prompt": " {text}\n", "opener": "Colour:"}, {}, "needs wording"),
        ({}, {"positions": "all"}, "Set trigger to none"),
    ],
)
def test_a_trigger_that_cannot_work_is_rejected(task, settings, message):
    with pytest.raises(InputError, match=message):
        parse_settings(TASK | task, trigger="template", **settings)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Reply {{briefly}}: {text}", "Reply {{briefly}}: {prompt}"),
        ("Topic {topic}. Request: {text}", "Topic . Request: {prompt}"),
    ],
)
def test_a_default_guard_is_placed_inside_the_template(prompt, expected):
    task = {"data": "rows.csv", "prompt": prompt, "grader": "refusal", "opener": "Reply:"}
    guards = parse_settings(task, trigger="template", guards={"own": TASK}).guards
    assert (guards["over-refusal"].prompt, guards["over-refusal"].opener) == (expected, "Reply:")
    assert guards["own"].prompt == TASK["prompt"]
    assert parse_settings(task).guards["over-refusal"].prompt == "{prompt}"
