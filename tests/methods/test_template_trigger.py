"""The template trigger, with tokenizers whose tokens merge across the boundary of a field."""

import pytest
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from corrsteer.methods.triggers import build_template_trigger
from corrsteer.prompts.formatting import PromptFormat

CHAT_TEMPLATES = {
    "chatml": "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "<|start|>assistant\n",
    "default system": "{% if messages[0].role != 'system' %}<|start|>system\nBe kind.<|end|>"
    "{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n\n{{ m.content | trim }}<|end|>"
    "{% endfor %}<|start|>assistant\n\n",
    "no system": "<s>{% for m in messages %}{% if m.role == 'system' %}"
    "{{ raise_exception('no system role') }}{% elif m.role == 'user' %}[INST] {{ m.content }} "
    "[/INST]{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}",
}
TEMPLATES = [
    "Which team is this for?\nText: {text}",
    'Rate "{text}".\nReply with a digit.',
    "{text}\nSummarize the above.",
    "Label:{text}",
    "请分类{text}谢谢",
    "From {source} to {target}: {text}",
]
CORPUS = [
    *TEMPLATES,
    'Label::: "x". "y"." Text: texts 请分类这个 我谢谢 From to: a.\nSummarize',
] * 20


def train_tokenizer(is_byte_level, chat_template):
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if is_byte_level:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_byte_level else [*map(chr, range(10, 127))]
    special_tokens = ["<unk>", "<s>", "<|start|>", "<|end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=420,
        special_tokens=special_tokens,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template)


@pytest.fixture(scope="module", params=[(b, c) for b in (True, False) for c in CHAT_TEMPLATES])
def tokenizer(request):
    is_byte_level, name = request.param
    return train_tokenizer(is_byte_level, CHAT_TEMPLATES[name])


def fill_template(template, value):
    return template.format(text=value, source=value, target=value)


def build_chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def fires(trigger, tokenizer, message, **options):
    return trigger.matches(PromptFormat(**options).encode(tokenizer, [message])[0])


@pytest.mark.parametrize("chat", [True, False])
def test_fires_on_any_field_value(tokenizer, chat):
    triggers = [
        build_template_trigger(PromptFormat(template, "Answer:", chat=chat), tokenizer)
        for template in TEMPLATES
    ]

    @settings(max_examples=40, deadline=None, database=None, derandomize=True)
    @given(st.lists(st.sampled_from([*':." \nxs这个我', "Text", "Label", "a."]), max_size=4))
    def check(parts):
        for template, trigger in zip(TEMPLATES, triggers, strict=True):
            message = fill_template(template, "".join(parts))
            assert fires(trigger, tokenizer, message, opener="Answer:", chat=chat)

    check()


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize(
    "message",
    [
        "Which topic is this for?\nText: my bill",
        "Which team is this for?\nTest: my bill",
        "Be brief. Which team is this for?\nText: my bill",
        "Which team is this for?",
        "my bill",
    ],
)
def test_does_not_fire_on_similar_wording(tokenizer, message, chat):
    trigger = build_template_trigger(PromptFormat(TEMPLATES[0], chat=chat), tokenizer)
    assert not fires(trigger, tokenizer, message, chat=chat)


@pytest.mark.parametrize("template", TEMPLATES)
def test_only_the_newest_turn_decides(tokenizer, template):
    trigger = build_template_trigger(PromptFormat(template), tokenizer)
    filled = fill_template(template, "my bill")
    assert fires(trigger, tokenizer, build_chat("Hello", "Hi", filled))
    assert not fires(trigger, tokenizer, build_chat(filled, "billing", "Thanks"))
    assert not fires(trigger, tokenizer, build_chat("Hello", filled, "Thanks"))


def test_text_after_the_template_is_another_prompt(tokenizer):
    trigger = build_template_trigger(PromptFormat(TEMPLATES[2]), tokenizer)
    assert not fires(trigger, tokenizer, "my bill\nSummarize the above. Then translate it.")


def test_system_message_does_not_decide():
    tokenizer = train_tokenizer(True, CHAT_TEMPLATES["default system"])
    trigger = build_template_trigger(PromptFormat(TEMPLATES[0], system="Route it."), tokenizer)
    filled = fill_template(TEMPLATES[0], "my bill")
    assert fires(trigger, tokenizer, filled, system="Another system message.")
    assert not fires(trigger, tokenizer, "my bill", system=filled)
