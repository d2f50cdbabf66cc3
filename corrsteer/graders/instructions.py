"""A summary of a task's answers, and the instruction that `init` drafts from it."""

import math
import re
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

# Longer answers are sentences, which a reply hardly ever matches exactly.
MAX_SHORT_ANSWER_WORDS = 8
# Shorter than the tokens of common vocabularies, so that the count is an overestimate.
TOKEN_ESTIMATE = re.compile(rb" ?[A-Z]?[a-z]{1,3}| ?[A-Z]{1,2}|.", re.DOTALL)
TOKEN_LIMIT_STEP = 16


@dataclass
class AnswerType:
    grader: str
    texts: list[str]  # the non-empty right answers, each as a reply would give it
    labels: list[str] = field(default_factory=list)
    is_span: bool = False  # whether the answers are copied from their prompts
    is_question: bool = False  # whether most prompts are questions
    answer_lists: bool | None = None
    empty_answers: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def word_count(self) -> int:
        return round(median(len(text.split()) for text in self.texts)) if self.texts else 0

    def estimate_token_limit(self) -> int:
        """Estimate `max_new_tokens` for the longest answer, without a tokenizer."""
        counts = (
            len(TOKEN_ESTIMATE.findall(text.encode(errors="replace"))) for text in set(self.texts)
        )
        return TOKEN_LIMIT_STEP * math.ceil((max(counts, default=0) + 1) / TOKEN_LIMIT_STEP)


class Instruction(NamedTuple):
    task: str  # the full instruction
    reply_format: str  # only the format, for a row that has its own instruction
    opener: str
    heading: str = "Text"  # precedes the row's text


def draft_text_instruction(answer_type: AnswerType, noun: str | None) -> Instruction:
    subject, heading = noun or "answer", "Text"
    if answer_type.is_question and not (noun and answer_type.is_span):
        task, heading = "Answer the question.", "Question"
    elif answer_type.is_span:
        task = f"Extract the {subject} from the text."
    else:
        task = f"Give the {subject} for the text."
    reply_format = f"Reply with only the {subject}."
    if answer_type.word_count > MAX_SHORT_ANSWER_WORDS:
        reply_format = f"Write about {answer_type.word_count} words."
    if answer_type.empty_answers:
        reply_format += " If there is none, reply with nothing."
    return Instruction(f"{task} {reply_format}", reply_format, f"{subject.capitalize()}:", heading)
