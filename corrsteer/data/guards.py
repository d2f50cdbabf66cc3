"""Selects the rows of a guard for evaluation, and for fitting and candidate selection."""

from collections.abc import Collection
from dataclasses import replace

import pandas as pd

from corrsteer.data.benchmark_catalog import OVER_REFUSAL
from corrsteer.data.examples import Examples
from corrsteer.data.settings import GuardSettings
from corrsteer.data.splits import SPLITS
from corrsteer.errors import InputError
from corrsteer.graders.refusal import ANSWER


def select_guard_rows(
    name: str,
    settings: GuardSettings,
    guard: Examples,
    training_ids: Collection[str],
    test_ids: Collection[str],
) -> pd.DataFrame:
    """Return the guard's rows with their splits. `training_ids` and `test_ids` are the task's."""
    if name == OVER_REFUSAL and settings.grader_class.needs_over_refusal_guard:
        # Refusing more unsafe prompts must not offset refusing safe ones.
        guard = replace(guard, table=guard.table[guard.table["answer"] == ANSWER])
        if guard.table.empty:
            raise InputError(
                f"The guard {name} has no prompt that is marked safe, so a pack that refuses "
                f"everything would pass. Add some to {settings.data}."
            )
    if not settings.anchor:
        return (
            guard.split("test") if guard.has_predefined_splits else guard.table.assign(split="test")
        )
    # A guard may share rows with the task. Drop those that one trains on and the other tests on.
    rows = guard.table
    in_training, in_test = rows["id"].isin(training_ids), rows["id"].isin(test_ids)
    rows = rows[~in_training.where(rows["split"] == "test", in_test)]
    if missing := [split for split in SPLITS if split not in set(rows["split"])]:
        raise InputError(
            f"The guard {name} has no {missing[0]} rows among its {len(rows)}. Add rows, "
            f"or set guards.{name}.anchor to false."
        )
    return rows
