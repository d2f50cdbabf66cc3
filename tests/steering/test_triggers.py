"""A trigger decides which prompts are steered, and the others get the unsteered model's logits."""

import warnings

import pytest
import torch
import transformers as hf

import corrsteer
from corrsteer.engine.batching import UNSTEERED
from corrsteer.engine.engine import Engine
from corrsteer.engine.inference import generate_token_ids
from corrsteer.errors import InputError
from corrsteer.methods.triggers import build_template_trigger
from corrsteer.models.sites import Site
from corrsteer.prompts.formatting import PromptFormat
from corrsteer.steering.dynamic import DynamicIntervention
from corrsteer.steering.interventions import AdditiveIntervention
from corrsteer.steering.triggers import ProbeTrigger
from tests.packs import make_pack
from tests.tiny_models import (
    HIDDEN_SIZE,
    build_dynamic_reference,
    build_dynamic_tensors,
    build_random_arm,
    build_random_prompts,
    build_tiny_model,
    build_tiny_tokenizer,
    generate_reference,
)

SITES, TOKENIZER, NEW_TOKENS = [Site(1), Site(2)], build_tiny_tokenizer(), 6
FORMATS = [PromptFormat("colour : {text}"), PromptFormat("dark colour : {text}")]
TENSORS = [build_dynamic_tensors(SITES, seed) for seed in (0, 1)]
REFERENCES = [build_dynamic_reference(tensors, SITES) for tensors in TENSORS]
# One prompt in each template, and one in neither.
PROMPTS = FORMATS[0].encode(TOKENIZER, ["colour : w1 w2", "dark colour : w1 w2", "w5 w1 w2"])


@pytest.fixture(scope="module")
def model():
    model = build_tiny_model()
    model.generation_config.eos_token_id = None
    return model


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    return [
        make_pack(
            tmp_path_factory.mktemp("pack"),
            DynamicIntervention(tensors, trigger=build_template_trigger(prompt_format, TOKENIZER)),
            prompt=prompt_format,
        )
        for tensors, prompt_format in zip(TENSORS, FORMATS, strict=True)
    ]


def pad_prompts(prompts):
    length = max(map(len, prompts))
    ids = torch.tensor([[0] * (length - len(prompt)) + prompt for prompt in prompts])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def generate_batch(model, prompts, **options):
    output = model.generate(**pad_prompts(prompts), max_new_tokens=NEW_TOKENS, **options)
    return output[:, -NEW_TOKENS:].tolist()


def generate_expected(model, prompts, arms):
    pairs = zip(prompts, arms, strict=True)
    return [generate_reference(model, prompt, NEW_TOKENS, arm)[0] for prompt, arm in pairs]


def generate_with_engine(model, prompts, arms):
    engine = Engine(model, TOKENIZER, batch_tokens=32)
    engine.end_tokens = []
    return generate_token_ids(engine, prompts, NEW_TOKENS, arms, "")


def test_each_pack_fires_on_its_own_prompts(model, packs):
    expected = generate_expected(model, PROMPTS, [*REFERENCES, {}])
    with warnings.catch_warnings(action="error", category=UserWarning):
        with corrsteer.steer(model, *packs):
            assert generate_batch(model, PROMPTS) == expected
        with packs[1].steer(model), packs[0].steer(model):
            assert generate_batch(model, PROMPTS[:1]) == expected[:1]
    by_arm = generate_with_engine(model, PROMPTS, [p.get_intervention() for p in packs])
    assert by_arm[0] == generate_expected(model, PROMPTS, [REFERENCES[0], {}, {}])
    assert by_arm[1] == generate_expected(model, PROMPTS, [{}, REFERENCES[1], {}])


def test_packs_at_one_site_read_the_same_state_in_any_order(model, packs):
    summed = {s: lambda h, s=s: REFERENCES[0][s](h) + REFERENCES[1][s](h) for s in SITES}
    expected = generate_expected(model, PROMPTS, [summed] * 3)
    for ordered in (packs, packs[::-1]):
        with corrsteer.steer(model, *ordered, trigger=False):
            assert generate_batch(model, PROMPTS) == expected


def test_rows_on_which_it_does_not_fire_get_identical_logits(model, packs):
    inputs, options = pad_prompts(PROMPTS), {"output_logits": True, "return_dict_in_generate": True}

    def compute_logits():
        generated = model.generate(**inputs, max_new_tokens=NEW_TOKENS, **options).logits
        return torch.cat([model(**inputs).logits, torch.stack(generated, dim=1)], dim=1)

    unsteered = compute_logits()
    with packs[0].steer(model):
        steered = compute_logits()
    assert [torch.equal(a, b) for a, b in zip(unsteered, steered, strict=True)] == [
        False,
        True,
        True,
    ]


def test_block_in_which_it_never_fires_warns(model, packs):
    with pytest.warns(UserWarning, match="never fired"), packs[0].steer(model):
        assert generate_batch(model, PROMPTS[1:]) == generate_expected(model, PROMPTS[1:], [{}] * 2)


def test_trigger_false_steers_every_prompt(model, packs):
    expected = generate_expected(model, PROMPTS, [REFERENCES[0]] * 3)
    with packs[0].steer(model, trigger=False):
        assert generate_batch(model, PROMPTS) == expected
    with corrsteer.steer_rows(model, [packs[0]] * 3, trigger=False):
        assert generate_batch(model, PROMPTS) == expected


def test_naming_a_template_pack_steers_a_raw_prompt(model, packs):
    (tokens,) = generate_expected(model, PROMPTS[2:], REFERENCES[:1])
    replies = packs[0].generate(model, TOKENIZER, "w5 w1 w2", raw=True, max_new_tokens=NEW_TOKENS)
    assert 2 not in tokens and replies == [TOKENIZER.decode(tokens, skip_special_tokens=True)]


def test_static_pack_obeys_its_trigger(model, packs, tmp_path):
    vectors = build_random_arm(SITES)
    tensors, trigger = {str(s): v for s, v in vectors.items()}, packs[0].intervention.trigger
    pack = make_pack(tmp_path, AdditiveIntervention(tensors, trigger=trigger))
    expected = generate_expected(model, PROMPTS, [vectors, {}, {}])
    with pack.steer(model):
        assert generate_batch(model, PROMPTS) == expected
    assert generate_with_engine(model, PROMPTS, [vectors, pack.get_intervention()])[1] == expected


def test_probe_decides_on_the_last_prompt_token(model, tmp_path):
    prompts, site = build_random_prompts(10, max_length=6), Site(0)
    weight = torch.randn(HIDDEN_SIZE, generator=torch.Generator().manual_seed(0))
    states = torch.cat([generate_reference(model, p, 1, {}, [site])[1][site] for p in prompts])
    scores = states @ weight / states.norm(dim=1)
    threshold = scores.sort().values[4:6].mean().item()
    trigger = ProbeTrigger(site, weight, threshold)
    pack = make_pack(tmp_path, DynamicIntervention(TENSORS[0], trigger=trigger))
    arms = [REFERENCES[0] if score > threshold else {} for score in scores]
    expected = generate_expected(model, prompts, arms)

    assert generate_with_engine(model, prompts, [UNSTEERED, pack.get_intervention()])[1] == expected
    with pack.steer(model):
        assert generate_batch(model, prompts) == expected
        separate = [generate_batch(model, [prompt], num_beams=2)[0] for prompt in prompts]
        assert generate_batch(model, prompts, num_beams=2) == separate


def test_beams_use_the_decision_of_their_prompt(model, packs):
    with packs[0].steer(model):
        separate = [generate_batch(model, [prompt], num_beams=2)[0] for prompt in PROMPTS]
        assert generate_batch(model, PROMPTS, num_beams=2) == separate


def test_new_turn_on_a_cache_is_decided_again(model, packs):
    first, second = torch.tensor(PROMPTS[:1]), torch.tensor([PROMPTS[2][1:]])
    caches = [hf.DynamicCache(), hf.DynamicCache()]
    with packs[0].steer(model):
        for cache in caches:
            model(first, past_key_values=cache)
        inside = model(second, past_key_values=caches[0]).logits
    assert torch.equal(inside, model(second, past_key_values=caches[1]).logits)


def test_prompt_that_cannot_be_seen_is_an_error(model, packs):
    ids, cache = torch.tensor(PROMPTS[:1]), hf.DynamicCache()
    embeddings = model.get_input_embeddings()(ids)
    model(ids[:, :-1], past_key_values=cache)
    calls = [
        lambda: model.generate(inputs_embeds=embeddings, max_new_tokens=1),
        lambda: model(inputs_embeds=embeddings),
        lambda: model(ids[:, -1:], past_key_values=cache),
        lambda: model.model(ids),
    ]
    for call in calls:
        with pytest.raises(InputError, match="cannot see the prompt"), packs[0].steer(model):
            call()


def test_trigger_must_precede_every_edit(packs):
    with pytest.raises(InputError, match="must run before the first edit"):
        DynamicIntervention(TENSORS[0], trigger=ProbeTrigger(Site(2), torch.ones(HIDDEN_SIZE), 0))
    with pytest.raises(InputError, match="positions='all'"):
        DynamicIntervention(TENSORS[0], "all", trigger=packs[0].intervention.trigger)
