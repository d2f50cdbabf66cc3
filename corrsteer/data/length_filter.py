"""Sets aside the examples whose prompt or answer exceeds a model's token limits."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

from corrsteer.data.examples import Examples
from corrsteer.data.row_errors import RowError
from corrsteer.data.settings import TaskSettings
from corrsteer.data.task_format import TaskFormat
from corrsteer.errors import InputError
from corrsteer.graders.base import list_answers

TOKENIZER_BATCH_SIZE = 1024
LONG_ANSWER = "answer is longer than a reply may be"


def set_aside_oversized(
    examples: Examples, task_format: TaskFormat, tokenizer: Any, context_length: int | None
) -> Examples:
    """Set aside the examples whose prompt the model cannot accept. Raises if most are."""
    messages = examples.table["message"].tolist()
    return examples.exclude(find_prompt_errors(messages, task_format, tokenizer, context_length))


def find_prompt_errors(
    messages: Sequence[str], task_format: TaskFormat, tokenizer: Any, context_length: int | None
) -> dict[int, RowError]:
    """Find, by position, the prompts that exceed the context or that the chat template rejects."""
    max_tokens = context_length and context_length - task_format.max_new_tokens
    if max_tokens is not None and max_tokens < 1:
        raise InputError(
            f"A reply of {task_format.max_new_tokens:,} tokens fills the model's context length "
            f"of {context_length:,}. Lower max_new_tokens or thinking_tokens."
        )
    errors = {}
    for positions in batched(range(len(messages)), TOKENIZER_BATCH_SIZE, strict=False):
        lengths = _count_tokens([messages[i] for i in positions], task_format, tokenizer)
        for position, length in zip(positions, lengths, strict=True):
            if isinstance(length, RowError):
                errors[position] = length
            elif max_tokens is not None and length > max_tokens:
                errors[position] = RowError(
                    "prompt is too long",
                    f"it has {length:,} tokens, and the context allows {max_tokens:,} before "
                    f"a reply of {task_format.max_new_tokens:,} (max_new_tokens). Shorten it.",
                )
    return errors


def set_aside_long_answers(
    examples: Examples, task: TaskSettings, task_format: TaskFormat, tokenizer: Any
) -> Examples:
    """Set aside the examples for which no right answer fits in `max_new_tokens`."""
    if not task_format.answers_are_replies or task.grader_class.allows_partial_replies:
        return examples
    table, limit = examples.table, task_format.max_new_tokens
    rows = [list_answers(*cells) for cells in table[["answer", "alternatives"]].to_numpy().tolist()]
    texts = list({text for row in rows for text in row})
    token_counts = map(len, task_format.prompt.encode_answers(tokenizer, texts))
    lengths = dict(zip(texts, token_counts, strict=True))
    too_long = {
        i: n for i, row in enumerate(rows) if (n := min(map(lengths.__getitem__, row))) > limit
    }
    if not too_long:
        return examples
    summary = (
        f"{len(too_long):,} answers are longer than a reply may be ({limit} tokens), so they "
        "could never be right."
    )
    if task.benchmark:  # `max_new_tokens` is part of the benchmark's protocol.
        return replace(examples, notes=[*examples.notes, summary])
    advice = f"Set max_new_tokens to {max(too_long.values())} or more."
    # Setting these aside would remove a whole label from the task.
    if any(rows[position][0] in examples.labels for position in too_long):
        raise InputError(f"{task.data}: {summary} {advice}")
    errors = {
        position: RowError(LONG_ANSWER, f"it has {n:,} tokens, and the limit is {limit}. {advice}")
        for position, n in too_long.items()
    }
    return examples.exclude(errors)


def _count_tokens(
    messages: list[str], task_format: TaskFormat, tokenizer: Any
) -> list[int | RowError]:
    try:
        return list(map(len, task_format.prompt.encode(tokenizer, messages)))
    except InputError as error:
        if not task_format.prompt.conversation:
            raise  # Every row has the same turns, so the cause is a setting.
        if len(messages) == 1:
            return [RowError("chat template rejects the turns", str(error))]
    return [_count_tokens([message], task_format, tokenizer)[0] for message in messages]
