"""The few-shot control: fit examples as earlier turns of the chat, with no steering."""

from collections.abc import Sequence

from corrsteer.data.task_data import Dataset
from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.batching import UNSTEERED
from corrsteer.engine.executor import Executor
from corrsteer.engine.inference import generate_texts
from corrsteer.prompts.formatting import Message, PromptFormat
from corrsteer.prompts.template import Turn

SHOT_COUNT = 8
# With more labels than `SHOT_COUNT`, each gets one example, up to this many.
MAX_SHOT_COUNT = 16
MAX_SHOT_TOKENS = 1024
# Without reference answers, examples come from the model's replies to this many fit rows.
MAX_GRADED_ROWS = 64


def select_shots(executor: Executor, dataset: Dataset) -> list[tuple[str, str]]:
    """Return (message, reply) pairs: reference answers, or the model's best graded replies."""
    fit, task_format, grader = dataset
    if task_format.answers_are_replies:
        rows = fit.assign(reply=fit["answer"])
        if task_format.grading.labels:  # Round-robin, so that every label is shown.
            rows = rows.iloc[rows.groupby("answer").cumcount().argsort(kind="stable")]
    else:
        rows, token_limit = fit.head(MAX_GRADED_ROWS), task_format.max_new_tokens
        (replies,) = generate_texts(
            executor, task_format.prompt, list(rows["message"]), token_limit, [UNSTEERED], "Shots"
        )
        rows = rows.assign(reply=replies, score=grader(replies, rows))
        rows = rows[rows["score"] > 0].sort_values("score", ascending=False, kind="stable")
    rows = rows.head(min(MAX_SHOT_COUNT, max(SHOT_COUNT, len(task_format.grading.labels))))
    return list(zip(rows["message"], rows["reply"], strict=True))


def build_few_shot_message(
    prompt_format: PromptFormat, shots: Sequence[tuple[str, str]], message: str
) -> list[Turn]:
    """Insert `shots` after the system turn of `message`, so that all prompts share them."""
    shot_turns = []
    for shot_message, reply in shots:
        separator = "" if prompt_format.opener[-1:].isspace() else " "
        content = f"{prompt_format.opener}{separator}{reply.strip()}".strip()
        shot_turns += [prompt_format.build_turns(shot_message)[-1]]
        shot_turns += [{"role": "assistant", "content": content}]
    turns = prompt_format.build_turns(message)
    start = int(turns[0]["role"] == "system")
    return [*turns[:start], *shot_turns, *turns[start:]]


def generate_few_shot_replies(
    executor: Executor,
    task_format: TaskFormat,
    shots: Sequence[tuple[str, str]],
    messages: Sequence[str],
    context_length: int | None,
) -> list[str] | None:
    """Return the replies with as many of `shots` as fit the context, or None if none does."""
    prompt_format, tokenizer = task_format.prompt, executor.tokenizer
    lengths = list(map(len, prompt_format.encode(tokenizer, messages)))
    longest = messages[lengths.index(max(lengths))]
    limit = max(lengths) + MAX_SHOT_TOKENS
    if context_length:
        limit = min(limit, context_length - task_format.max_new_tokens)
    for count in range(len(shots), 0, -1):
        turns = build_few_shot_message(prompt_format, shots[:count], longest)
        if len(prompt_format.encode(tokenizer, [turns])[0]) <= limit:
            chats: list[Message] = [
                build_few_shot_message(prompt_format, shots[:count], text) for text in messages
            ]
            token_limit = task_format.max_new_tokens
            (replies,) = generate_texts(
                executor, prompt_format, chats, token_limit, [UNSTEERED], "Few-shot"
            )
            return replies
    return None
