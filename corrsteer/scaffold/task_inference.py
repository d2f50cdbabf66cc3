"""Drafts a task from a file: a prompt, a grader, and the settings that its answers need."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from corrsteer.data.columns import Columns
from corrsteer.data.examples import load_examples
from corrsteer.data.row_parsing import parse_turns
from corrsteer.data.settings import SourceSettings, TaskSettings, as_list
from corrsteer.data.sources import read_source
from corrsteer.data.splits import SPLITS, compute_sample_threshold
from corrsteer.data.task_format import DEFAULT_MAX_NEW_TOKENS
from corrsteer.errors import InputError
from corrsteer.graders.instructions import AnswerType
from corrsteer.graders.labels import compute_label_key
from corrsteer.graders.literals import parse_container
from corrsteer.graders.normalization import normalize_text
from corrsteer.graders.registry import get_grader_class
from corrsteer.prompts.template import escape_braces, list_template_fields
from corrsteer.scaffold.answer_inference import infer_answer_type
from corrsteer.utils.console import print_status

CHAT = re.compile(r"""\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL)
# Columns that form one prompt, in the order in which it shows them: Alpaca, Dolly and SQuAD.
COLUMN_PAIRS = (("instruction", "input"), ("instruction", "context"), ("context", "question"))
# Column names that do not say what the answers are.
GENERIC_COLUMN = re.compile(
    r"(?:(?:gold|correct|right|expected|reference|final|true) )?"
    r"(?:answer|label|target|output|response|completion|result|solution|value|text)s?"
    r"|gold|expected|reference|reply|ground truth"
)

type Notify = Callable[[str], None]


def infer_task(
    source: SourceSettings,
    root: Path,
    prompt_column: str | None,
    answer_column: str | None = None,
    grader: str | None = None,
    template: str | None = None,
    notify: Notify = print_status,
) -> dict[str, Any]:
    """Return the prompt and the grading for params.yaml. `notify` receives what was inferred."""
    columns = _validate_columns(prompt_column, answer_column, template)
    paired_columns = [] if template else _list_paired_columns(columns[0], answer_column)
    names = [*columns, *as_list(answer_column)]
    rows = read_source(
        source, root, Columns([*names, *paired_columns], [*names, *paired_columns], paired_columns)
    )
    rows = rows[~rows[[*columns, *paired_columns]].isin(["", "[]"]).all(axis=1)]
    if answer_column and _is_squad_column(rows[answer_column]):
        with suppress(InputError):  # A CSV cell has no keys.
            text_column = f"{answer_column}.text"
            return infer_task(source, root, prompt_column, text_column, grader, template, notify)
    is_chat = 2 * sum(bool(CHAT.match(cell)) for cell in rows[columns[0]]) > len(rows)
    if is_chat and template:
        raise InputError(
            f'"{columns[0]}" holds chat messages, which --prompt cannot show. Use '
            f"--prompt-column {columns[0]} alone."
        )
    if not is_chat:
        columns = _add_paired_column(columns, paired_columns, rows, notify)
    prompts = list(map("\n".join, rows[columns].to_numpy().tolist()))
    bare_template = "\n".join("{" + column + "}" for column in columns)
    task: dict[str, Any] = (
        {"messages": columns[0]} if is_chat else {"prompt": template or bare_template}
    )
    if answer_column:
        task["answer"], cells = answer_column, list(rows[answer_column])
    elif is_chat:
        prompts, cells = _split_chats(prompts)
    elif grader is None:
        raise InputError(
            "--data, --prompt-column and --answer-column go together. Give all three, or a "
            "--grader that needs no answers, such as json, refusal or module:function."
        )
    else:
        cells = []
    if grader in (None, "label") and len(set(map(compute_label_key, filter(None, cells)))) < 2:
        raise InputError(
            f'{source.data} has fewer than two different answers in "{names[-1]}", so there is '
            "nothing to tell apart. Name the column that holds the right answers."
        )
    grader_class = get_grader_class("exact" if grader is None else grader)
    # Inference needs answers that show what a reply looks like.
    if not grader_class.answers_are_replies or grader_class.uses_options or not any(cells):
        return task | _build_grading(AnswerType(str(grader), []))

    answer_type = infer_answer_type(cells, prompts, grader, is_reply=not answer_column)
    for note in answer_type.notes:
        notify(note)
    if not is_chat:
        task |= _draft_prompt(answer_type, rows[columns], names[-1], template, notify)
    return task | _build_grading(answer_type)


def compute_sample_fraction(task: TaskSettings, root: Path, limit: int) -> float | dict[str, float]:
    """Return the value of `task.sample` that retains `limit` of the current examples.

    Predefined splits are sampled separately, so that a large test split leaves enough fit rows.
    """
    examples = load_examples(task.model_copy(update={"sample": 1.0, "max_fit": None}), root, seed=0)
    if not examples.has_predefined_splits:
        return compute_sample_threshold(examples.table["id"], limit)
    if limit >= len(examples.table):
        return 1.0
    fractions = task.splits.model_dump()
    return {
        split: compute_sample_threshold(
            examples.split(split)["id"], max(1, round(limit * fractions[split]))
        )
        for split in SPLITS
    }


def _validate_columns(
    prompt_column: str | None, answer_column: str | None, template: str | None
) -> list[str]:
    """Return the columns that the prompt shows."""
    columns = as_list(prompt_column) if template is None else list_template_fields(template)
    if template is None:
        if re.search(r"[{}\n]", columns[0]):
            raise InputError(f'The column "{columns[0]}" cannot be named in a prompt. Rename it.')
    elif quoted := [column for column in columns if column.lstrip().startswith(('"', "'"))]:
        raise InputError(
            f"--prompt has {{{quoted[0]}}}, which would name a column. Write {{{{ and }}}} for "
            "literal braces."
        )
    elif not columns or (prompt_column or columns[0]).casefold() not in map(str.casefold, columns):
        raise InputError(
            f"--prompt {template!r:.80} does not show the row's text. Write a column in braces, "
            f"such as {{{prompt_column or 'text'}}}."
        )
    if (answer_column or "").casefold() in map(str.casefold, columns):
        raise InputError(
            f'The prompt and the answer must be different columns, but both use "{answer_column}".'
        )
    return columns


def _list_paired_columns(prompt_column: str, answer_column: str | None) -> list[str]:
    name = prompt_column.casefold()
    excluded = (name, (answer_column or "").casefold())
    return [
        other for pair in COLUMN_PAIRS if name in pair for other in pair if other not in excluded
    ]


def _add_paired_column(
    columns: list[str], paired_columns: Sequence[str], rows: pd.DataFrame, notify: Notify
) -> list[str]:
    paired_column = next((name for name in paired_columns if (rows[name] != "").any()), None)
    if paired_column is None:
        return columns
    (column,) = columns
    notify(f'The prompt shows the column "{paired_column}" as well as "{column}".')
    return (
        [column, paired_column]
        if (column.casefold(), paired_column) in COLUMN_PAIRS
        else [paired_column, column]
    )


def _is_squad_column(cells: pd.Series[str]) -> bool:
    """Whether the answers are SQuAD's objects, whose `text` lists the right answers."""
    values = map(parse_container, cells.head(1))
    return any(
        isinstance(value, dict) and set(value) == {"text", "answer_start"} for value in values
    )


def _split_chats(cells: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the prompt and the answer of each chat that ends with an assistant message."""
    prompts, answers = [], []
    for cell in cells:
        try:
            *context, last = parse_turns(cell)
        except InputError:
            continue  # `load_examples` sets the row aside and reports it.
        if last["role"] == "assistant" and last["content"].strip():
            prompts.append("\n".join(turn["content"] for turn in context))
            answers.append(last["content"].strip())
    return prompts, answers


def _draft_prompt(
    answer_type: AnswerType,
    inputs: pd.DataFrame,
    answer_column: str,
    template: str | None,
    notify: Notify,
) -> dict[str, str]:
    columns = list(inputs.columns)
    answer_type.is_question = bool(inputs[columns[-1]].str.contains("[?\uff1f]").mean() > 0.5)
    grader_class = get_grader_class(answer_type.grader)
    instruction = grader_class.draft_instruction(answer_type, _extract_noun(answer_column))
    if template:
        # A template such as "...\nCity:" ends with an opener of its own.
        return {} if template.rstrip().endswith(":") else {"opener": instruction.opener}
    if not grader_class.replies_are_labels:
        notify(
            "The prompt's instruction is a draft. Check it with `corrsteer preview`, and reword "
            "task.prompt in params.yaml, or pass your own with --prompt."
        )
    lines = ["{" + column + "}" for column in columns]
    if columns[0].casefold() == "instruction":
        lines.append(escape_braces(instruction.reply_format))
    else:
        lines = [
            escape_braces(instruction.task),
            *lines[:-1],
            f"{instruction.heading}: {lines[-1]}",
        ]
    return {"prompt": "\n".join(lines), "opener": instruction.opener}


def _extract_noun(column: str) -> str | None:
    """Return the name of `column` as a noun phrase, or None if it is generic or not a phrase."""
    name = normalize_text(column.rpartition(".")[2])
    is_noun = re.fullmatch(r"[a-z]{3,}( [a-z]+){0,2}", name) and not GENERIC_COLUMN.fullmatch(name)
    return name if is_noun else None


def _build_grading(answer_type: AnswerType) -> dict[str, Any]:
    grader_class = get_grader_class(answer_type.grader)
    token_limit = max(answer_type.estimate_token_limit(), grader_class.min_reply_tokens)
    needs_limit = not grader_class.replies_are_labels and token_limit > DEFAULT_MAX_NEW_TOKENS
    settings = {
        "answer_lists": answer_type.answer_lists,
        "empty_answers": answer_type.empty_answers,
        "grader": answer_type.grader,
        "labels": answer_type.labels,
        "max_new_tokens": token_limit if needs_limit else None,
    }
    return {name: value for name, value in settings.items() if value}
