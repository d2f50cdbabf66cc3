"""`PromptFormat`: converts an example to prompt tokens, and reply tokens to an answer."""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from corrsteer.errors import InputError
from corrsteer.prompts.template import (
    Template,
    Turn,
    fill_text,
    format_lettered_options,
    is_text,
    join_text_parts,
    list_template_fields,
    pin_template_date,
)

# A filled template in its stored form, or a list of complete turns.
Message = str | list[Turn]
# A caller's input: a string, the template's fields, or a list of chat messages.
Prompt = str | Mapping[str, Any] | list[dict[str, Any]]

# The current date for chat templates, equal to Llama 3's fallback. It is a constant, so that
# a build is reproducible on any day. Never change it: formats 1 and 2 store no date, and use it.
TEMPLATE_DATE = "2024-07-26"


@dataclass(frozen=True)
class PromptFormat:
    template: Template = "{prompt}"
    opener: str = ""
    system: str | None = None
    chat: bool = True
    conversation: bool = False  # whether a stored message is a JSON list of turns
    thinking: bool = False
    thought_tags: list[str] = field(default_factory=list)  # the delimiters of the reasoning
    stop: list[str] = field(default_factory=list)
    date: str = TEMPLATE_DATE  # ISO 8601

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        return cls(
            template=content["template"],
            opener=content["opener"],
            system=content["system"],
            chat=content["chat"],
            conversation=content.get("conversation", False),
            thinking=content.get("thinking", False),
            thought_tags=content.get("thought_tags", []),
            stop=content.get("stop", []),
            date=content.get("date", TEMPLATE_DATE),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the form stored in pack.json and in a build's format.json."""
        return {
            "template": self.template,
            "opener": self.opener,
            "system": self.system,
            "chat": self.chat,
            "conversation": self.conversation,
            "thinking": self.thinking,
            "thought_tags": self.thought_tags,
            "stop": self.stop,
            "date": self.date,
        }

    def build_message(self, prompt: str | Mapping[str, Any]) -> str:
        """Fill the template with one string, or with a value for each of its fields."""
        fields = list_template_fields(self.template)
        if isinstance(prompt, str) and len(fields) != 1:
            raise InputError(
                f"This prompt has several fields ({', '.join(fields)}), so one text cannot fill "
                "it. Give each in a dict, or the whole message (--raw on the command line)."
            )
        values = {fields[0]: prompt} if isinstance(prompt, str) else format_lettered_options(prompt)
        accepts_chat = self.conversation and isinstance(self.template, str)
        for name in fields:
            if not (is_text(values.get(name)) or (accepts_chat and is_chat(values.get(name)))):
                raise InputError(
                    f'This prompt needs a text for "{name}", not {values.get(name)!r:.80}.'
                )
        if not self.conversation:
            return fill_text(str(self.template), {name: str(values[name]) for name in fields})
        if isinstance(self.template, str):
            value: Any = values[fields[0]]
            turns = _parse_chat(value) if is_chat(value) else [build_user_turn(str(value))]
        else:
            texts = {name: str(values[name]) for name in fields}
            turns = [{**t, "content": fill_text(t["content"], texts)} for t in self.template]
        return json.dumps(turns, ensure_ascii=False)

    def build_messages(self, inputs: Prompt | Sequence[Prompt], raw: bool = False) -> list[Message]:
        """Build the message of one prompt, or of each in a list. `raw` omits the template."""
        is_single = isinstance(inputs, str | Mapping) or is_chat(inputs)
        if not (prompts := [inputs] if is_single else list(inputs)):
            raise InputError("There is no prompt to answer.")
        return [self._prompt_to_message(prompt, raw) for prompt in prompts]

    def build_turns(self, message: Message) -> list[Turn]:
        """Return the turns of `message`, with `system` first unless it has a system turn."""
        if isinstance(message, str):
            message = json.loads(message) if self.conversation else [build_user_turn(message)]
        assert not isinstance(message, str)
        if self.system and message[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *message]
        return message

    def render_plain_text(self, message: Message) -> str:
        """Render `message` without a chat template."""
        turns = self.build_turns(message)
        if all(turn["role"] != "assistant" for turn in turns) and not self.conversation:
            return "\n".join(filter(None, [*(turn["content"] for turn in turns), self.opener]))
        lines = [f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns]
        return "\n".join([*lines, f"Assistant: {self.opener}".rstrip()])

    def render(self, tokenizer: Any, message: Message) -> str:
        if not self.chat:
            return self.render_plain_text(message)
        if not tokenizer.chat_template:
            raise InputError(
                f"{tokenizer.name_or_path} has no chat template. Set the pack's task.chat to false."
            )
        from jinja2 import TemplateError

        try:
            text: str = tokenizer.apply_chat_template(
                self.build_turns(message),
                add_generation_prompt=True,
                tokenize=False,
                enable_thinking=self.thinking,
                **pin_template_date(tokenizer.get_chat_template(), self.date),
            )
        except TemplateError as error:
            raise InputError(
                f"The chat template of {tokenizer.name_or_path} rejects these turns: {error}"
            ) from error
        # Some templates open a reasoning block even with enable_thinking=False.
        if not self.thinking and self._opens_reasoning(text):
            text += f"\n{self.thought_tags[1]}\n\n"
        return text + self.opener

    def encode(self, tokenizer: Any, messages: Sequence[Message]) -> list[list[int]]:
        texts = [self.render(tokenizer, message) for message in messages]
        # A chat template writes the start token itself.
        return _encode_texts(tokenizer, texts, add_special_tokens=not self.chat)

    def encode_batch(self, tokenizer: Any, messages: Sequence[Message]) -> Any:
        """Encode `messages` as left-padded tensors. The tokenizer needs no padding token."""
        from transformers import BatchEncoding

        prompts = self.encode(tokenizer, messages)
        length = max(map(len, prompts))
        # Not pad_token_id: a padding token that the caller added may have no embedding.
        padding_id = tokenizer.eos_token_id or 0
        columns = {
            "input_ids": [[padding_id] * (length - len(ids)) + ids for ids in prompts],
            "attention_mask": [[0] * (length - len(ids)) + [1] * len(ids) for ids in prompts],
        }
        return BatchEncoding(columns, tensor_type="pt")

    def encode_answers(self, tokenizer: Any, answers: Sequence[str]) -> list[list[int]]:
        """Encode each answer as a continuation of the prompt."""
        prefix = self.render(tokenizer, [build_user_turn("?")])
        separator = "" if prefix[-1].isspace() or (self.chat and not self.opener) else " "
        # Tokenized in context: alone, some tokenizers would add a space of their own.
        texts = [prefix, *(prefix + separator + answer for answer in answers)]
        prefix_ids, *sequences = _encode_texts(tokenizer, texts, add_special_tokens=False)
        return [
            tokens[len(prefix_ids) :]
            if tokens[: len(prefix_ids)] == prefix_ids
            else tokenizer.encode(separator + answer, add_special_tokens=False)
            for answer, tokens in zip(answers, sequences, strict=True)
        ]

    def decode_answer(self, tokenizer: Any, tokens: Sequence[int]) -> str:
        """Decode the answer in a reply: the text after its reasoning, up to a stop string."""
        text: str = tokenizer.decode(tokens, skip_special_tokens=True)
        if self.thought_tags:
            text = self._strip_reasoning(tokenizer, list(tokens), text)
        start = len(text) - len(text.lstrip())
        ends = [end for stop in self.stop if (end := text.find(stop, start)) >= 0]
        return text[: min(ends, default=len(text))]

    def build_off_task_format(self) -> "PromptFormat":
        """Return the format for general prompts, which keeps only the chat settings."""
        return PromptFormat(
            chat=self.chat, thinking=self.thinking, thought_tags=self.thought_tags, date=self.date
        )

    def _prompt_to_message(self, prompt: Any, raw: bool) -> Message:
        if isinstance(prompt, str) and raw:
            return [build_user_turn(prompt)]
        if isinstance(prompt, str | Mapping) and not raw:
            return self.build_message(prompt)
        if not is_chat(prompt) or prompt[-1]["role"] != "user":
            raise InputError(
                f"{str(prompt)[:80]} is not a prompt. Give a text, or chat messages that each have "
                "a role and a text as content, the last of them the user's."
            )
        prompt = _parse_chat(prompt)
        if raw or len(list_template_fields(self.template)) > 1:
            return list(prompt)
        # Apply the template to the last message, and insert the earlier messages before it.
        *template_turns, last_turn = self.build_turns(self.build_message(prompt[-1]["content"]))
        if prompt[0]["role"] == "system":
            template_turns = [turn for turn in template_turns if turn["role"] != "system"]
            return [prompt[0], *template_turns, *prompt[1:-1], last_turn]
        return [*template_turns, *prompt[:-1], last_turn]

    def _strip_reasoning(self, tokenizer: Any, tokens: list[int], text: str) -> str:
        opening, closing = self.thought_tags
        if closing in text:
            return text.partition(closing)[2]
        raw_text = tokenizer.decode(tokens)
        if closing in raw_text:
            return _decode_after_tag(tokenizer, tokens, closing)
        # Reasoning that max_new_tokens truncated may mention an answer, but it is not final.
        is_truncated = raw_text.lstrip().startswith(opening.lstrip()) or (
            self.thinking and self._opens_reasoning(self.render(tokenizer, [build_user_turn("?")]))
        )
        return "" if is_truncated else text

    def _opens_reasoning(self, prompt: str) -> bool:
        return bool(self.thought_tags) and prompt.rstrip().endswith(self.thought_tags[0])


def build_user_turn(text: str) -> Turn:
    return {"role": "user", "content": text}


def is_chat(value: object) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(isinstance(turn, Mapping) and "role" in turn for turn in turns)


def get_end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Return the tokenizer's EOS token id, followed by the others in the generation_config."""
    eos_ids = model.generation_config.eos_token_id
    tokens = [getattr(tokenizer, "eos_token_id", None)]
    tokens += eos_ids if isinstance(eos_ids, list) else [eos_ids]
    return list(dict.fromkeys(token for token in tokens if token is not None))


def _parse_chat(chat: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """Return the turns of `chat`, each with one string as its content."""
    turns = []
    for index, turn in enumerate(chat):
        content = join_text_parts(turn.get("content"))
        if content is None or not isinstance(turn["role"], str):
            raise InputError(
                f"{str(turn)[:80]} is not a prompt's chat message (at index {index}). Each needs a "
                "role, and a text or a list of text parts as content."
            )
        turns.append({**turn, "content": content})
    return turns


def _decode_after_tag(tokenizer: Any, tokens: list[int], tag: str) -> str:
    """Decode the text after the first `tag`. The tag has special tokens; the result has none."""
    tag_end = bisect_left(
        range(len(tokens)), True, key=lambda count: tag in tokenizer.decode(tokens[:count])
    )
    # The tag's last token may also hold the start of the answer.
    overlap = tokenizer.decode(tokens[:tag_end]).partition(tag)[2]
    if not overlap:
        return str(tokenizer.decode(tokens[tag_end:], skip_special_tokens=True))
    text = tokenizer.decode(tokens[tag_end - 1 :], skip_special_tokens=True)
    return str(text[len(tokenizer.decode(tokens[tag_end - 1 : tag_end])) - len(overlap) :])


def _encode_texts(tokenizer: Any, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    if not texts:
        return []
    return list(tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])
