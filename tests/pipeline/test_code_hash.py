"""A stage's code hash covers the code that the stage executes, and nothing else."""

import re
from importlib.util import find_spec

import pytest

from corrsteer.pipeline.stage_inputs import STAGE_INPUTS
from corrsteer.pipeline.stages.resolve import UNHASHED_MODULES, hash_stage_code
from corrsteer.utils.source_hash import compute_code_hash, compute_package_hash
from tests.sources import copy_package, edit_module

VARIANTS = ["S", "A", "P", "T"]


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    with copy_package(tmp_path_factory.mktemp("source")) as package:
        yield package


def find_changed_stages(edit_context, variants=VARIANTS):
    before = {stage: hash_stage_code(stage, variants) for stage in STAGE_INPUTS}
    with edit_context:
        return {stage for stage in before if hash_stage_code(stage, variants) != before[stage]}


@pytest.mark.parametrize(
    ("module", "expected_stages"),
    [
        *((f"corrsteer.pipeline.stages.{stage}", {stage}) for stage in STAGE_INPUTS),
        ("corrsteer.methods.gradient.trainer", {"tune"}),
        ("corrsteer.methods.variants.gradient", {"tune"}),
        ("corrsteer.methods.variants.correlation", {"calibrate"}),
        ("corrsteer.saes.training", {"saes"}),
        ("corrsteer.data.settings", set(STAGE_INPUTS)),  # It builds the prompt.
        ("corrsteer.cli.app", set()),
        ("corrsteer.executors.ray_pool", set()),
        ("corrsteer.config.loading", set()),
    ],
)
def test_an_edit_changes_the_stages_that_execute_the_module(package, module, expected_stages):
    assert find_changed_stages(edit_module(package, module)) == expected_stages


def test_gate_rules_are_not_hashed_before_evaluation(package):
    edit = edit_module(package, "corrsteer.gate.rules")
    assert find_changed_stages(edit) <= {"evaluate", "register"}


def test_a_method_that_the_pack_does_not_use_is_not_hashed(package):
    edit = edit_module(package, "corrsteer.methods.gradient.trainer")
    assert not find_changed_stages(edit, ["S", "A"])


@pytest.mark.parametrize(
    "edit",
    [
        lambda source: f"# A comment.\n\n{source}",
        lambda source: re.sub(r'"""(\w)', r'"""Reworded. \1', source),
        lambda source: source.replace(" = ", "  =  "),
    ],
    ids=["comment", "docstrings", "formatting"],
)
def test_comments_docstrings_and_formatting_change_no_hash(package, edit):
    assert not find_changed_stages(edit_module(package, "corrsteer.errors", edit))


def test_the_package_hash_covers_code_but_not_comments(package):
    before = compute_package_hash()
    with edit_module(package, "corrsteer.cli.app", lambda source: source + "# A comment.\n"):
        assert compute_package_hash() == before
    with edit_module(package, "corrsteer.cli.app"):
        assert compute_package_hash() != before


@pytest.mark.parametrize(
    ("statement", "is_followed"),
    [
        ("import corrsteer.errors", True),
        ("from corrsteer import errors", True),
        ("from .errors import InputError", True),
        ("def f():\n try: pass\n except OSError:\n  from . import errors", True),
        ("if TYPE_CHECKING:\n import corrsteer.errors", False),
        ("'import corrsteer.errors'", False),
    ],
)
def test_only_executed_imports_are_followed(package, statement, is_followed):
    with edit_module(package, "corrsteer.limits", lambda _: statement):
        before = compute_code_hash(["corrsteer.limits"])
        with edit_module(package, "corrsteer.errors"):
            assert (compute_code_hash(["corrsteer.limits"]) != before) == is_followed


def test_every_unhashed_module_exists():
    assert all(map(find_spec, UNHASHED_MODULES))
