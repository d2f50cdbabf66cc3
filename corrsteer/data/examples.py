"""Converts the rows of a data source into examples with ids, groups and splits."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any, Self

import pandas as pd
import pandera.pandas as pa

from corrsteer.data.answers import ParsedAnswer, describe_answers, parse_answers
from corrsteer.data.row_errors import (
    METADATA_COLUMNS,
    NO_PROMPT,
    REASON,
    RowError,
    add_locations,
    check_usable_fraction,
    concat_set_aside_rows,
    drop_metadata,
    mark_row_errors,
    summarize_set_aside_rows,
)
from corrsteer.data.row_parsing import ParsedRows, get_task_columns, parse_rows
from corrsteer.data.settings import TaskSettings, as_list
from corrsteer.data.sources import PREDEFINED_SPLIT, list_skipped_files, read_source
from corrsteer.data.splits import (
    ID_DIGITS,
    SPLIT_NAMES,
    SPLITS,
    assign_splits,
    compute_near_copy_ids,
    compute_text_id,
    hash_to_unit_interval,
    merge_linked_groups,
)
from corrsteer.errors import InputError
from corrsteer.prompts.template import OPTIONS_FIELD, iterate_input_texts
from corrsteer.utils.parquet import build_table_schema

ID = pa.Check.str_matches(rf"^[0-9a-f]{{{ID_DIGITS}}}$")
TEXT = pa.Check.str_length(min_value=1)
SPLIT_PRIORITY = {"test": 0, "validation": 1}
# Above this fraction of rows, an unknown value of `task.split` is a split's name and not a typo.
MAX_UNKNOWN_SPLIT_FRACTION = 0.05
MAX_LISTED_FILES = 10

EXAMPLES = build_table_schema(
    "examples",
    {
        "id": pa.Column(str, ID, unique=True),
        "group": pa.Column(str, ID),
        "split": pa.Column(str, pa.Check.isin(SPLITS)),
        "inputs": pa.Column(str, TEXT),  # the prompt's values, as a JSON object
        "message": pa.Column(str, TEXT),
        "answer": pa.Column(str),  # empty where the grader needs none
        "alternatives": pa.Column(str, default=""),  # further right answers, as a JSON list
        "row": pa.Column(str, default=""),  # every column as JSON, for a user's grader only
    },
)


@dataclass(frozen=True)
class Examples:
    """The usable rows of a task, and the record of the rows that were set aside."""

    table: pd.DataFrame  # sorted by id, so that the file's order changes nothing
    locations: pd.DataFrame  # the metadata columns of `table`, with the same index
    set_aside_rows: pd.DataFrame  # the metadata columns of the other rows, in file order
    new_labels: dict[str, int]  # the row count of each answer that is not among the labels
    labels: list[str]  # the closed set of answers, if there is one
    has_predefined_splits: bool  # whether the data defines its test split
    notes: list[str]  # further notices
    source_messages: frozenset[str]  # of every parsed row, also those that no split holds

    @property
    def set_aside(self) -> dict[str, int]:
        """The number of rows for each reason."""
        return dict(Counter(self.set_aside_rows[REASON].tolist()))

    def exclude(self, errors: Mapping[int, RowError]) -> Self:
        """Set aside the examples at the positions in `errors`. Raises if that is most of them."""
        if not errors:
            return self
        locations = mark_row_errors(self.locations, errors)
        check_usable_fraction(locations)
        is_usable = locations[REASON] == ""
        return replace(
            self,
            table=self.table[is_usable].reset_index(drop=True),
            locations=locations[is_usable].reset_index(drop=True),
            set_aside_rows=concat_set_aside_rows([self.set_aside_rows, locations[~is_usable]]),
        )

    def split(self, name: str) -> pd.DataFrame:
        return self.table[self.table["split"] == name]

    @property
    def ids(self) -> tuple[list[str], list[str]]:
        """The ids of the fit and validation examples, and the ids of the test examples."""
        is_test = self.table["split"] == "test"
        return list(self.table["id"][~is_test]), list(self.table["id"][is_test])

    @property
    def counts(self) -> dict[str, int]:
        return {name: len(self.split(name)) for name in SPLITS}

    def list_notices(self) -> list[str]:
        new_labels = [describe_new_labels(self.new_labels)] if self.new_labels else []
        return [*summarize_set_aside_rows(self.set_aside_rows), *new_labels, *self.notes]


def describe_new_labels(rows_by_label: dict[str, int]) -> str:
    counts = ", ".join(f"{label!r} ({rows})" for label, rows in list(rows_by_label.items())[:10])
    return (
        f"New labels, whose rows were set aside: {counts}. Add them to task.labels and task.prompt."
    )


def load_examples(task: TaskSettings, root: Path, seed: int) -> Examples:
    examples = build_examples(read_source(task, root, get_task_columns(task)), task, seed)
    if skipped := list_skipped_files(task, root):
        examples = replace(examples, notes=[*examples.notes, _describe_skipped_files(skipped)])
    if examples.table.empty:
        advice = "Check which columns are the prompt and the answer."
        lines = [f"{task.data} has no usable rows. {advice}", *examples.list_notices()]
        raise InputError("\n".join(lines))
    return examples


def build_examples(rows: pd.DataFrame, task: TaskSettings, seed: int) -> Examples:
    """Parse, deduplicate and split `rows`. Without metadata columns, they are numbered from 1."""
    rows = _select_rows(rows if REASON in rows else add_locations(rows, task.data), task)
    rows, parsed = _check_rows(rows.reset_index(drop=True), task)
    metadata, set_aside = rows[METADATA_COLUMNS], [rows[rows[REASON] != ""]]

    def exclude_rows(
        table: pd.DataFrame, is_excluded: pd.Series[bool], reason: str
    ) -> pd.DataFrame:
        if not is_excluded.any():
            return table
        set_aside.append(metadata.loc[table.index[is_excluded]].assign(**{REASON: reason}))
        return table[~is_excluded]

    answers = _parse_answer_column(parsed, task)
    new_labels = Counter(label for answer in answers for label in answer.new_labels)
    table = _build_example_table(rows[rows[REASON] == ""], parsed.inputs, answers, task)
    source_messages = frozenset(table["message"].tolist())
    for reason in filter(None, table["reason"].unique()):
        table = exclude_rows(table, table["reason"] == reason, reason)
    table = table.assign(rank=table["predefined"].map(SPLIT_PRIORITY).fillna(len(SPLIT_PRIORITY)))
    tie_breakers = ["rank", "message", "answer", "alternatives", "group", "row"]
    # Only repeats need the tie breakers, and sorting by long texts is slow.
    is_repeat = table["id"].duplicated(keep=False)
    table = pd.concat([table[~is_repeat], table[is_repeat].sort_values(tie_breakers)])
    table = table.sort_values("id", kind="stable")
    if is_repeat.any() and not task.keep_repeats:
        has_conflict = table.groupby("id")["answer_key"].transform("nunique") > 1
        table = exclude_rows(table, has_conflict, "same prompt with different answers")
        table = exclude_rows(table, table.duplicated(["id", "row"]), "repeats another row")

    groups, predefined = table["group"].tolist(), table["predefined"].tolist()
    table = table.assign(split=assign_splits(groups, predefined, seed, task.splits))
    table = exclude_rows(table, _find_leaks(table), "its prompt or group is also in a later split")
    table = table.assign(group=merge_linked_groups(table["group"], table["near_copy"]))
    labels, has_predefined_splits = (
        _list_labels(table, task),
        bool((table["predefined"] == "test").any()),
    )
    table = _sample_rows(_make_ids_unique(table), task)
    if task.max_fit:
        is_fit = table["split"] == "fit"
        table = exclude_rows(
            table, is_fit & (is_fit.cumsum() > task.max_fit), "beyond task.max_fit"
        )
    return Examples(
        table[list(EXAMPLES.columns)].astype("str").reset_index(drop=True),
        metadata.loc[table.index].reset_index(drop=True),
        concat_set_aside_rows(set_aside),
        dict(new_labels.most_common()),
        labels,
        has_predefined_splits,
        describe_answers(task, table),
        source_messages,
    )


def _describe_skipped_files(files: list[str]) -> str:
    names = [*files[:MAX_LISTED_FILES], *["..."] * (len(files) > MAX_LISTED_FILES)]
    return (
        f"Files not read: {len(files)} ({', '.join(names)}). If one holds examples, give it the "
        "suffix of its format, such as .tsv or .csv.zip."
    )


def _select_rows(rows: pd.DataFrame, task: TaskSettings) -> pd.DataFrame:
    """Drop the blank rows, and those that `where` excludes."""
    rows = rows[(_get_cells(rows) != "").any(axis=1) | (rows[REASON] != "")]
    for column, values in task.where.items():
        matching = rows[column].str.casefold().isin([v.casefold() for v in as_list(values)])
        if not matching.any():
            actual_values = ", ".join(rows[column].unique()[:10])
            raise InputError(
                f'{task.data} has no row whose "{column}" is {values}. It has: {actual_values}.'
            )
        # An unreadable row may be one that `where` selects.
        rows = rows[matching | ((rows[column] == "") & ~rows[REASON].isin(["", NO_PROMPT]))]
    return rows


def _check_rows(rows: pd.DataFrame, task: TaskSettings) -> tuple[pd.DataFrame, ParsedRows]:
    """Return `rows` with their errors marked, and the parsed values of the rows that have none."""
    is_empty = rows[task.prompt_columns].isin(["", "[]"] if task.messages else [""]).all(axis=1)
    rows = mark_row_errors(rows, dict.fromkeys(rows.index[is_empty], RowError(NO_PROMPT)))
    rows = mark_row_errors(rows, _find_unknown_splits(rows, task))
    usable = rows[rows[REASON] == ""]
    parsed = parse_rows(usable, task)
    rows = mark_row_errors(rows, {usable.index[i]: error for i, error in parsed.errors.items()})
    check_usable_fraction(rows)
    return rows, parsed


def _find_unknown_splits(rows: pd.DataFrame, task: TaskSettings) -> dict[int, RowError]:
    if not task.split:
        return {}
    names = rows[task.split].str.casefold()
    unknown = names[~names.isin(["", *SPLIT_NAMES])]
    errors = {
        position: RowError(
            "split is not known",
            f'"{task.split}" holds {name!r}, which is not a split. Write train, validation or '
            "test, or leave the cell empty to have it chosen.",
        )
        for position, name in zip(unknown.index, unknown, strict=True)
    }
    if len(errors) > max(1, MAX_UNKNOWN_SPLIT_FRACTION * len(rows)):
        raise InputError(f"{task.data}: {errors[unknown.index[0]].detail}")
    return errors


def _parse_answer_column(parsed: ParsedRows, task: TaskSettings) -> list[ParsedAnswer]:
    if task.grader_class.uses_options:  # An answer depends on its options and on the other rows.
        options = [values.get(OPTIONS_FIELD) for values in parsed.inputs]
        return parse_answers(parsed.answers, task, options)
    cells = list(dict.fromkeys(parsed.answers))
    answer_by_cell = dict(zip(cells, parse_answers(cells, task), strict=True))
    return [answer_by_cell[cell] for cell in parsed.answers]


def _build_example_table(
    rows: pd.DataFrame,
    inputs: list[dict[str, Any]],
    answers: list[ParsedAnswer],
    task: TaskSettings,
) -> pd.DataFrame:
    # Ids hash the row's text without the template, so that editing the template changes no split.
    ids, groups, near_copies = [], [], []
    for values in inputs:
        texts = list(iterate_input_texts(values))
        group, near_copy = compute_near_copy_ids(texts)
        ids.append(compute_text_id(texts))
        groups.append(group)
        near_copies.append(near_copy)
    for index, cells in enumerate(rows[as_list(task.group)].to_numpy() if task.group else ()):
        if any(cells):
            groups[index] = compute_text_id(cells)
    encode_json = json.JSONEncoder(ensure_ascii=False).encode
    columns = {
        "id": ids,
        "group": groups,
        "near_copy": near_copies,
        "predefined": _get_predefined_splits(rows, task),
        "inputs": list(map(encode_json, inputs)),
        "message": list(map(task.build_prompt_format().build_message, inputs)),
        "answer": [answer.answer for answer in answers],
        "alternatives": [answer.alternatives for answer in answers],
        "answer_key": [answer.key for answer in answers],
        "reason": [answer.set_aside_reason for answer in answers],
        "row": list(map(encode_json, _get_cells(rows).to_dict("records")))
        if task.has_custom_grader
        else [""] * len(inputs),
    }
    return pd.DataFrame(columns, rows.index, dtype="str")


def _get_cells(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that come from the user's data."""
    return drop_metadata(rows).drop(columns=PREDEFINED_SPLIT, errors="ignore")


def _get_predefined_splits(rows: pd.DataFrame, task: TaskSettings) -> list[str]:
    if task.split:
        return [SPLIT_NAMES.get(name.casefold(), "") for name in rows[task.split].tolist()]
    return rows[PREDEFINED_SPLIT].tolist() if PREDEFINED_SPLIT in rows else [""] * len(rows)


def _find_leaks(table: pd.DataFrame) -> pd.Series[bool]:
    """Mark the rows whose near copy or group also occurs in a later split."""
    order = table["split"].map({split: index for index, split in enumerate(SPLITS)})
    by_text, by_group = (
        order.groupby(table[key]).transform("max") for key in ("near_copy", "group")
    )
    return (order < by_text) | (order < by_group)


def _make_ids_unique(table: pd.DataFrame) -> pd.DataFrame:
    if table["id"].is_unique:
        return table
    repeats = zip(table["id"].tolist(), table.groupby("id").cumcount().tolist(), strict=True)
    ids = [
        compute_text_id([example_id, str(number)]) if number else example_id
        for example_id, number in repeats
    ]
    return table.assign(id=pd.Series(ids, table.index, "str")).sort_values("id")


def _sample_rows(table: pd.DataFrame, task: TaskSettings) -> pd.DataFrame:
    if task.sample == 1:
        return table
    fractions = task.sample if isinstance(task.sample, dict) else dict.fromkeys(SPLITS, task.sample)
    draws = table["id"].map(hash_to_unit_interval).astype(float)  # With no rows, `map` gives text.
    return table[draws < table["split"].map(fractions).fillna(1.0)]


def _list_labels(table: pd.DataFrame, task: TaskSettings) -> list[str]:
    if task.options:
        counts = [len(json.loads(inputs)[OPTIONS_FIELD]) for inputs in table["inputs"]]
        return list(LETTERS[: max(counts, default=0)])
    if task.grader_class.answers_are_labels and table["answer"].nunique() > 1:
        return sorted(table["answer"].unique())
    return task.labels
