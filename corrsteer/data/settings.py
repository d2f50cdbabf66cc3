"""The settings of a pack's `task`, `guards` and `general_prompts` sections."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from corrsteer.graders.base import Grader
from corrsteer.graders.registry import GRADER_SETTINGS, GRADERS, get_grader_class
from corrsteer.limits import MAX_TASK_LABELS
from corrsteer.prompts.formatting import PromptFormat
from corrsteer.prompts.template import LETTERS_FIELD, OPTIONS_FIELD, Template, list_template_fields
from corrsteer.utils.settings import Settings

FUNCTION_REFERENCE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")
ROLES = ("system", "user", "assistant")

UnitFraction = Annotated[float, Field(gt=0, le=1)]
Split = Literal["fit", "validation", "test"]


class SplitSettings(Settings):
    fit: float = Field(0.45, gt=0)
    """The fraction of examples that features and coefficients are fitted on."""
    validation: float = Field(0.15, gt=0)
    """The fraction that one candidate is selected on."""
    test: float = Field(0.40, gt=0)
    """The fraction that the selected candidate is evaluated on."""

    @model_validator(mode="after")
    def _validate_sum(self) -> Self:
        if not math.isclose(self.fit + self.validation + self.test, 1):
            raise ValueError("fit, validation and test must add up to 1")
        return self


class SourcePartition(Settings):
    files: str | None = None
    """For a directory: a glob pattern of file names at any depth, such as `test/*.csv`."""
    config: str | None = None
    """For a Hub data set: its configuration."""
    split: str | None = None
    """For a Hub data set: its split."""
    use: Literal["train"] | Split | None = None
    """The split that these rows go to. By default they are split by hash."""
    required: bool = True
    """Whether it is an error if no file matches."""


class SourceSettings(Settings):
    data: str
    """A file or a directory, read in place, or a Hub id. A path is relative to the project."""
    revision: str | None = None
    """A branch, tag or commit of a Hub data set. By default the newest commit of `main`."""
    parts: list[SourcePartition] = Field([])
    """Which files of a directory, or splits of a Hub data set, to read. By default all."""
    header: list[str] = Field([])
    """The columns' names, for files that have no header row."""
    sheet: str | None = None
    """The sheet of a workbook. By default the one that has the columns."""
    rename: dict[str, str] = Field({})
    """New names for columns, by their names in the data."""
    optional: list[str] = Field([])
    """Columns that some parts lack. They are empty there."""
    where: dict[str, str | list[str]] = Field({})
    """Only the rows with these values in these columns are used."""


class TaskSettings(SourceSettings):
    benchmark: str | None = None
    """A name from the catalogue, or a YAML file. It provides defaults for the other settings."""
    prompt: Template = ""
    """Text, or a list of `role` and `content`. `{column}` is that column; `{{` is a brace."""
    messages: str | None = None
    """Instead of `prompt`: a column of chat messages. A last assistant message is the answer."""
    options: str | list[str] | None = None
    """A column with a list of options, or a column for each. Fills `{options}` and `{letters}`."""
    first_option: Literal[0, 1] | None = None
    """Where answers are numbers, the number of the first option."""
    answer: str | None = None
    """The column that holds the right answer. Some graders need none."""
    answer_lists: bool | None = None
    """Whether a list in `answer` holds several right answers. By default, yes for text graders."""
    empty_answers: bool = False
    """Whether an empty `answer` means that the right reply is empty. If not, it is set aside."""
    grader: str = "exact"
    """A built-in grader, or `module:function`."""
    labels: list[str] = Field([])
    """The closed set of answers, for the `label` and `label_set` graders."""
    pattern: str | None = None
    """The regular expression, for the `regex` grader."""
    json_schema: dict[str, Any] | None = None
    """A JSON Schema, or the file that holds one, for the `json` grader."""
    grader_model: str | None = None
    """A Hub id or a directory: a classifier for `refusal`, or a cross-encoder for `similarity`."""
    threshold: float | None = Field(None, gt=0, le=1)
    """The minimum similarity that scores 1. By default the similarity itself is the score."""
    opener: str = ""
    """A prefix of the model's reply, such as `Topic:`. Ignored if `thinking_tokens` is set."""
    system: str | None = None
    """A system prompt."""
    chat: bool | None = None
    """Whether to use the chat template. By default, yes if the model has one."""
    max_new_tokens: int | None = Field(None, ge=1)
    """The reply's token limit. By default the longest label for `label` and `letter`, else 32."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field([])
    """Stop sequences, excluded from the reply. Base models need them to end a reply."""
    thinking_tokens: int = Field(0, ge=0, strict=True)
    """Additional tokens for a reasoning model's reasoning. 0 disables reasoning."""
    thought_tags: list[str] = Field(["<think>", "</think>"], min_length=2, max_length=2)
    """The tags that open and close the reasoning. Only the text after it is graded."""
    split: str | None = None
    """A column that puts each row in `train`, `validation` or `test`."""
    group: str | list[str] | None = None
    """Columns whose equal values stay in one split, and count as one in the gate's tests."""
    keep_repeats: bool = False
    """Whether repeats within a split stay, as in a published benchmark. They form one group."""
    sample: UnitFraction | dict[Split, UnitFraction] = 1.0
    """The fraction of rows to use, overall or by split. Sampled by hash: new rows evict none."""
    max_fit: int | None = Field(None, ge=1)
    """The maximum number of fit examples."""
    splits: SplitSettings = SplitSettings()

    @field_validator("grader")
    @classmethod
    def _validate_grader_name(cls, name: str) -> str:
        if name not in GRADERS and not FUNCTION_REFERENCE.fullmatch(name):
            raise ValueError(f"use one of {', '.join(GRADERS)}, or module:function")
        return name

    @field_validator("labels")
    @classmethod
    def _validate_label_count(cls, labels: list[str]) -> list[str]:
        if len(labels) > MAX_TASK_LABELS:
            raise ValueError(
                f"there are {len(labels):,}, and at most {MAX_TASK_LABELS:,} are allowed; "
                "merge some, or use grader: exact without labels"
            )
        return labels

    @field_validator("prompt")
    @classmethod
    def _validate_template(cls, prompt: Template) -> Template:
        if isinstance(prompt, list):
            if any(set(t) != {"role", "content"} or t["role"] not in ROLES for t in prompt):
                raise ValueError(f"each turn needs a content and a role: {', '.join(ROLES)}")
            if not prompt or prompt[-1]["role"] != "user":
                raise ValueError("the last turn must be the user's; opener starts the reply")
        return prompt

    @model_validator(mode="after")
    def _validate_prompt_settings(self) -> Self:
        fields = list_template_fields(self.prompt)
        if self.messages and (self.prompt or self.options):
            raise ValueError("give messages, or a prompt with any options, not both")
        if not self.messages and not fields:
            raise ValueError("prompt names no column; write one in braces, like {text}")
        if self.options and OPTIONS_FIELD not in fields:
            raise ValueError("prompt does not show the options; write {options} in it")
        if self.options and not self.grader_class.uses_options:
            raise ValueError("options are lettered, so set grader: letter")
        if self.answer and self.answer.casefold() in map(str.casefold, self.prompt_columns):
            raise ValueError(f'prompt gives the answer away: it uses the column "{self.answer}"')
        return self

    @model_validator(mode="after")
    def _validate_grader_settings(self) -> Self:
        for setting in GRADER_SETTINGS:
            if getattr(self, setting) and setting not in self.grader_class.settings:
                names = [name for name, grader in GRADERS.items() if setting in grader.settings]
                raise ValueError(f"{setting} is read only by grader: {' or '.join(names)}")
        if self.grader_class.needs_answers and not (self.answer or self.messages):
            raise ValueError(f"the {self.grader} grader needs answer, the column of right answers")
        self.grader_class.validate_settings(dict(self))
        # A chat without a last assistant message is unlabelled, so chats need the column too.
        for setting in ("answer_lists", "empty_answers"):
            if getattr(self, setting) and not self.answer:
                raise ValueError(f"{setting} is true, so set answer, the column of right answers")
        if self.empty_answers and not self.grader_class.allows_empty_answers:
            names = [name for name, grader in GRADERS.items() if grader.allows_empty_answers]
            raise ValueError(
                f"empty_answers is true, but the {self.grader} grader cannot score an empty reply; "
                f"use {', '.join(names)} or a function, or write absent values as "
                "a label or as JSON null"
            )
        return self

    @property
    def fields(self) -> list[str]:
        """The columns that the prompt template inserts as text."""
        derived = (OPTIONS_FIELD, LETTERS_FIELD) if self.options else ()
        return [name for name in list_template_fields(self.prompt) if name not in derived]

    @property
    def prompt_columns(self) -> list[str]:
        return [*self.fields, *as_list(self.options), *as_list(self.messages)]

    @property
    def grader_class(self) -> type[Grader]:
        return get_grader_class(self.grader)

    @property
    def grader_options(self) -> dict[str, Any]:
        """The value of `Grading.options`."""
        return self.model_dump(include=set(GRADER_SETTINGS) - {"labels"}, exclude_none=True)

    @property
    def has_custom_grader(self) -> bool:
        return self.grader not in GRADERS

    def build_prompt_format(self, has_chat_template: bool = True) -> PromptFormat:
        chat = has_chat_template if self.chat is None else self.chat
        # Without a prefix, a base model continues a benchmark's question instead of answering it.
        opener = self.opener or ("Answer:" if self.benchmark and not chat else "")
        return PromptFormat(
            f"{{{self.messages}}}" if self.messages else self.prompt,
            "" if self.thinking_tokens else opener,
            self.system,
            chat,
            conversation=bool(self.messages) or isinstance(self.prompt, list),
            thinking=self.thinking_tokens > 0,
            thought_tags=self.thought_tags,
            stop=self.stop,
        )


class GuardSettings(TaskSettings):
    anchor: bool = False
    """Whether its fit rows anchor D and T, and its validation rows constrain the selection."""


class GeneralPromptSettings(Settings):
    data: str | None = None
    """A file of off-task prompts. By default, those that are bundled with CorrSteer."""
    column: str = "prompt"
    """The column of that file that holds them."""


def as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []
