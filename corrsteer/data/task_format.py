"""A task resolved for one tokenizer: its prompt format, its grading and its token limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError

from corrsteer.data.settings import TaskSettings
from corrsteer.errors import InputError
from corrsteer.graders.base import Grader
from corrsteer.graders.registry import get_grader_class
from corrsteer.pack.manifest import Grading, Manifest
from corrsteer.prompts.formatting import Message, PromptFormat
from corrsteer.prompts.template import list_template_fields, rename_field

DEFAULT_MAX_NEW_TOKENS = 32
COLUMN_SETTINGS = {
    "messages",
    "options",
    "first_option",
    "header",
    "rename",
    "optional",
    "answer_lists",
    "empty_answers",
}


@dataclass(frozen=True)
class TaskFormat:
    prompt: PromptFormat
    grading: Grading

    @classmethod
    def from_task(
        cls, task: TaskSettings, tokenizer: Any, labels: list[str], grader_pin: str | None = None
    ) -> Self:
        prompt = task.build_prompt_format(bool(tokenizer.chat_template))
        reply_labels = labels if task.grader_class.replies_are_labels else []
        # Unsteered models often capitalise a label, so the token limit must cover that spelling.
        spellings = [*reply_labels, *(label[:1].upper() + label[1:] for label in reply_labels)]
        # A reply after reasoning has no prefix, and embeds the label in a sentence.
        tokens = [] if prompt.thinking else prompt.encode_answers(tokenizer, spellings)
        max_label_tokens = max(map(len, tokens), default=DEFAULT_MAX_NEW_TOKENS)
        limit = task.max_new_tokens or max_label_tokens
        grading = Grading(
            task.grader,
            task.answer,
            labels,
            task.thinking_tokens + (max(limit, max_label_tokens) if prompt.thinking else limit),
            task.grader_options,
            grader_pin,
            task.model_dump(include=COLUMN_SETTINGS, exclude_defaults=True),
        )
        return cls(prompt, grading)

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        return cls(manifest.prompt, manifest.grading)

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        return cls(PromptFormat.from_dict(content["prompt"]), Grading.from_dict(content["grading"]))

    def to_dict(self) -> dict[str, Any]:
        """Return the content of a build's format.json."""
        return {"prompt": self.prompt.to_dict(), "grading": self.grading.to_dict()}

    @property
    def max_new_tokens(self) -> int:
        return self.grading.max_new_tokens

    @property
    def grader_class(self) -> type[Grader]:
        return get_grader_class(self.grading.grader)

    @property
    def answers_are_replies(self) -> bool:
        """Whether the verbatim text of an answer is a correct reply."""
        has_answers = self.grader_class.needs_answers or self.grading.answer_column is not None
        return has_answers and self.grader_class.answers_are_replies

    @property
    def starts_with_label(self) -> bool:
        has_labels = self.grader_class.replies_are_labels and bool(self.grading.labels)
        return has_labels and not self.prompt.thinking

    def build_task_settings(
        self, data: str, prompt_column: str | None, answer_column: str | None
    ) -> TaskSettings:
        """Return the settings that apply this task to `data`, optionally with other columns."""
        grading, template = self.grading, self.prompt.template
        if prompt_column and len(fields := list_template_fields(template)) > 1:
            raise InputError(
                f"This prompt has several fields ({', '.join(fields)}), so --prompt-column cannot "
                "name them. Give the data the same columns."
            )
        values = {"data": data, "grader": grading.grader, **grading.options, **grading.columns}
        values["answer"] = answer_column or grading.answer_column
        values["labels"] = grading.labels if "labels" in self.grader_class.settings else []
        if "messages" in values:
            values["messages"] = prompt_column or values["messages"]
        else:
            values["prompt"] = rename_field(template, prompt_column) if prompt_column else template
        try:
            return TaskSettings.model_validate(values)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"These columns cannot be used: {cause}.") from error

    def check_lengths(
        self, tokenizer: Any, messages: Sequence[Message], context_length: int | None, source: str
    ) -> None:
        if context_length is None:
            return
        max_prompt_tokens = context_length - self.max_new_tokens
        lengths = map(len, self.prompt.encode(tokenizer, messages))
        for message, length in zip(messages, lengths, strict=True):
            if length > max_prompt_tokens:
                ending = self.prompt.build_turns(message)[-1]["content"][-60:]
                raise InputError(
                    f"{source}: the prompt that ends {ending!r} has {length:,} "
                    f"tokens, and the context allows {max_prompt_tokens:,} before the reply. "
                    "Shorten or remove it."
                )
