import pytest
import torch

from corrsteer.engine.batching import scale_arm
from corrsteer.errors import InputError
from corrsteer.models.sites import Site
from tests.packs import make_pack
from tests.tiny_models import (
    CONFIGS,
    build_random_arm,
    build_random_prompts,
    build_tiny_model,
    build_tiny_tokenizer,
    generate_reference,
)

ARM = build_random_arm([Site(0, "resid_pre"), Site(1)], strength=1.0)
TEXTS = ["w1 w2 w3 w4 w5 w6 w7 w20 w21", "w30", "w40 w41 w42"]


def snapshot_model(model):
    """Return the attributes and hook counts that a steering block could modify."""
    hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
    return [set(vars(m)) for m in model.modules()], hooks, dict(vars(type(model)))


@pytest.mark.parametrize("architecture", CONFIGS)
@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"cache_implementation": "static"}],
    ids=["cache", "no cache", "static cache"],
)
def test_padded_batch_matches_reference_hooks_on_each_prompt(tmp_path, architecture, options):
    model, tokenizer = build_tiny_model(architecture), build_tiny_tokenizer()
    pack = make_pack(tmp_path, ARM, model.config.model_type, scale=0.5)
    inputs = pack.inputs(tokenizer, TEXTS)
    with pack.steer(model, scale=3):
        output = model.generate(**inputs, max_new_tokens=6, do_sample=False, **options)
    for text, row in zip(TEXTS, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
        expected = generate_reference(model, tokenizer.encode(text), 6, scale_arm(ARM, 1.5))[0]
        assert row[: len(expected)] == expected


def test_chunked_prefill_steers_only_the_last_prompt_token(tmp_path):
    model, pack = build_tiny_model(), make_pack(tmp_path, ARM)
    for prompt in build_random_prompts(5):
        with pack.steer(model):
            output = model.generate(torch.tensor([prompt]), max_new_tokens=5, prefill_chunk_size=3)
        assert output[0, len(prompt) :].tolist() == generate_reference(model, prompt, 5, ARM)[0]


def test_scale_zero_and_block_exit_give_identical_unsteered_logits(tmp_path):
    model, pack = build_tiny_model(), make_pack(tmp_path, ARM)
    ids = torch.tensor(build_random_prompts(1))
    before = model(ids).logits
    with pack.steer(model, scale=0):
        assert torch.equal(model(ids).logits, before)
    state = snapshot_model(model)
    with pytest.raises(KeyError), pack.steer(model):
        steered = model(ids).logits
        raise KeyError
    assert torch.equal(steered[:, :-1], before[:, :-1])
    assert not torch.equal(steered[:, -1], before[:, -1])
    assert torch.equal(model(ids).logits, before)
    assert snapshot_model(model) == state


def test_right_padding_is_rejected(tmp_path):
    model, pack = build_tiny_model(), make_pack(tmp_path, ARM)
    inputs = build_tiny_tokenizer()(TEXTS, padding=True, return_tensors="pt")
    with pytest.raises(InputError, match="padded on the right"), pack.steer(model):
        model.generate(**inputs, max_new_tokens=1)


def test_different_architecture_is_rejected(tmp_path):
    with pytest.raises(InputError, match="not for a mistral"):
        make_pack(tmp_path, ARM).steer(build_tiny_model("mistral"))
