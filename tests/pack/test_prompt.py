from datetime import datetime
from unittest import mock

import pytest

from corrsteer.errors import InputError
from corrsteer.prompts.formatting import PromptFormat
from tests.tiny_models import build_tiny_tokenizer

TAGS = ["<think>", "</think>"]
OPTIONAL_THINKING = (
    "{{ messages[-1].content }} assistant{% if not enable_thinking %} <think></think>{% endif %}"
)
FORCED_THINKING = "{{ messages[-1].content }} assistant <think>\n"


def build_tokenizer(template, special=False):
    tokenizer = build_tiny_tokenizer()
    tokenizer.add_tokens(TAGS, special_tokens=special)
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(
    "template", [OPTIONAL_THINKING, FORCED_THINKING], ids=["optional", "forced"]
)
@pytest.mark.parametrize("thinking", [False, True])
def test_the_reasoning_block_is_closed_unless_thinking_is_enabled(template, thinking):
    text = PromptFormat(thinking=thinking, thought_tags=TAGS).render(
        build_tokenizer(template), "w1"
    )
    assert text.rstrip().endswith("</think>") != thinking


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("template", "reply", "answer"),
    [
        (OPTIONAL_THINKING, "<think> red </think> blue", "blue"),
        (OPTIONAL_THINKING, "<think> red", ""),
        (OPTIONAL_THINKING, "blue", "blue"),
        (FORCED_THINKING, "red </think> blue", "blue"),
        (FORCED_THINKING, "red", ""),
    ],
)
def test_the_answer_is_the_text_after_a_closed_reasoning_block(special, template, reply, answer):
    tokenizer, prompt = (
        build_tokenizer(template, special),
        PromptFormat(thinking=True, thought_tags=TAGS),
    )
    tokens = tokenizer.encode(reply, add_special_tokens=False)
    assert prompt.decode_answer(tokenizer, tokens).strip() == answer


def test_an_answer_ends_at_a_stop_string():
    tokenizer = build_tiny_tokenizer()
    assert (
        PromptFormat(stop=[" user"]).decode_answer(tokenizer, tokenizer.encode("red user blue"))
        == "red"
    )


def test_a_template_of_turns_is_filled_for_a_chat_model_and_for_a_base_model():
    roles = {"user": "w1", "assistant": "red"}
    turns = [{"role": role, "content": content} for role, content in roles.items()]
    shared = {"template": [*turns, {"role": "user", "content": "w2 {q}"}], "system": "w9"}
    chat, base = (PromptFormat(**shared, chat=chat, conversation=True) for chat in (True, False))
    message, tokenizer = chat.build_message('"w3"'), build_tiny_tokenizer()
    assert (
        chat.render(tokenizer, message)
        == '<s> system w9 user w1 assistant red user w2 "w3" assistant '
    )
    assert (
        base.render(tokenizer, message)
        == 'System: w9\nUser: w1\nAssistant: red\nUser: w2 "w3"\nAssistant:'
    )


def test_a_chat_template_error_is_an_input_error():
    tokenizer = build_tokenizer("{{ raise_exception('System role not supported') }}")
    with pytest.raises(InputError, match="System role not supported"):
        PromptFormat(system="w1").render(tokenizer, "w2")


@pytest.mark.parametrize(
    "template",
    [
        "{{ strftime_now('%d %b %Y') }}",
        "{% if date_string is not defined and strftime_now is defined %}"
        "{% set date_string = strftime_now('%d %b %Y') %}{% endif %}{{ date_string }}",
        "{% macro today() %}{{ strftime_now('%d %b %Y') }}{% endmacro %}{{ today() }}",
    ],
)
def test_a_chat_template_gets_the_stored_date_and_not_todays(template):
    stored = PromptFormat(date="2021-03-04").to_dict()
    prompt, tokenizer = PromptFormat.from_dict(stored), build_tokenizer(template)
    assert prompt.render(tokenizer, "w1") == "04 Mar 2021"
    assert prompt.build_off_task_format().render(tokenizer, "w1") == "04 Mar 2021"
    del stored["date"]  # As in formats 1 and 2.
    assert PromptFormat.from_dict(stored).render(tokenizer, "w1") == "26 Jul 2024"


@pytest.mark.parametrize("start", ["", "\n", "  {% if true %} w1 {% endif %}", "{#- a -#}\n"])
@pytest.mark.parametrize(
    "expression",
    [
        'strftime_now("%A, %B %-d, %Y %H:%M")',
        "strftime_now('100%% %%d %j%y')",
        "strftime_now('%d') | int - 1",
        "'on ' + strftime_now('%Y-%m-%d').split('-')[0]",
    ],
)
def test_a_pinned_date_renders_as_transformers_would_on_that_day(start, expression):
    tokenizer = build_tokenizer(f"{start}{{{{ {expression} }}}} {{{{ messages[0].content }}}}")
    clock = mock.Mock(now=lambda: datetime(2021, 3, 4))
    with mock.patch("transformers.utils.chat_template_utils.datetime", clock):
        expected = tokenizer.apply_chat_template(
            [{"role": "user", "content": "%d"}], tokenize=False
        )
    assert PromptFormat(date="2021-03-04").render(tokenizer, "%d") == expected


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<a> w3 <b> red <a> w4 <b> green <a> dark", "green dark"),
        ("<a> w4 <b> green", "green"),
        ("<a> w3 <b> w4 red <a> w4", ""),
        ("<a> w3 <b> red <a> w4 <b>", ""),
        ("green", "green"),
    ],
)
def test_thought_tags_may_be_special_tokens_and_words(reply, answer):
    tokenizer = build_tiny_tokenizer()
    tokenizer.add_tokens(["<a>", "<b>"], special_tokens=True)
    prompt = PromptFormat(thinking=True, thought_tags=["<a> w3 <b>", "<a> w4 <b>"])
    assert (
        prompt.decode_answer(tokenizer, tokenizer.encode(reply, add_special_tokens=False)) == answer
    )


def test_a_thought_tag_may_end_inside_a_token():
    tokenizer = build_tiny_tokenizer()
    tokenizer.add_tokens(["<a>"], special_tokens=True)
    prompt = PromptFormat(thinking=True, thought_tags=["<a> w3", "<a> col"])
    tokens = tokenizer.encode("<a> w3 red <a> colour blue", add_special_tokens=False)
    assert prompt.decode_answer(tokenizer, tokens) == "our blue"


def build_chat(to_content):
    turns = [("system", "w1 w2"), ("user", "w3 w4"), ("assistant", "red"), ("user", "w5 w6")]
    return [{"role": role, "content": to_content(text)} for role, text in turns]


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_text_parts_are_the_same_prompt_as_their_joined_text(raw, chat):
    parts = build_chat(lambda text: [{"type": "text", "text": p} for p in (text[:1], text[1:])])
    prompt = PromptFormat("colour {text}", chat=chat)
    assert prompt.build_messages(parts, raw) == prompt.build_messages(build_chat(str), raw)
    by_field = PromptFormat("{turns}", chat=chat, conversation=True)
    assert by_field.build_messages({"turns": parts}) == by_field.build_messages(
        {"turns": build_chat(str)}
    )


@pytest.mark.parametrize("part", [{"type": "image", "url": "a.png"}, {"text": None}, "w1"])
def test_a_part_that_is_not_text_is_rejected(part):
    chat = [{"role": "user", "content": [{"type": "text", "text": "w1"}, part]}]
    with pytest.raises(InputError, match="a list of text parts"):
        PromptFormat().build_messages(chat)
