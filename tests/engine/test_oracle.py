"""In float32, the engine matches `generate` with reference hooks on one example at a time."""

import itertools

import numpy as np
import pytest
import torch
import transformers as hf

from corrsteer.engine import attention, decoding
from corrsteer.engine.attention import use_deterministic_attention
from corrsteer.engine.batching import UNSTEERED, scale_arm
from corrsteer.engine.engine import Engine
from corrsteer.engine.inference import generate_token_ids
from corrsteer.errors import InputError
from corrsteer.features.collection import ActivationCollector, PoolingConfig
from corrsteer.models.devices import resolve_device
from corrsteer.models.sites import Site
from corrsteer.steering.dynamic import DynamicIntervention
from tests.tiny_models import (
    CONFIGS,
    END_TOKENS,
    HIDDEN_SIZE,
    WINDOW,
    AxisEncoder,
    build_dynamic_reference,
    build_dynamic_tensors,
    build_random_arm,
    build_random_prompts,
    build_tiny_model,
    build_tiny_tokenizer,
    generate_reference,
    register_reference_hooks,
)

SITES = [Site(0, "resid_pre"), Site(0), Site(1), Site(2)]
ARMS = [UNSTEERED, build_random_arm(SITES, 1, 1.0), build_random_arm([Site(1)], 2)]
DEVICE = resolve_device()


def generate_expected(model, prompts, new_tokens, arms=ARMS):
    return [[generate_reference(model, p, new_tokens, arm)[0] for p in prompts] for arm in arms]


@pytest.fixture(params=CONFIGS)
def model(request):
    return build_tiny_model(request.param).to(DEVICE)


@pytest.mark.parametrize("new_tokens", [1, 12])
def test_completions_match_reference_generate(model, new_tokens):
    prompts = build_random_prompts(14)
    expected = generate_expected(model, prompts, new_tokens)

    for batch_tokens in (48, 2048):
        engine = Engine(model, None, batch_tokens)
        assert generate_token_ids(engine, prompts, new_tokens, ARMS, "") == expected
    assert expected[0] != expected[1] != expected[2]
    assert max(map(len, prompts)) > 2 * WINDOW
    if new_tokens > 1:
        lengths = {len(completion) for completions in expected for completion in completions}
        assert min(lengths) < 6 and max(lengths) == new_tokens


def test_dynamic_completions_match_reference_generate(model):
    prompts, tensors = build_random_prompts(14), build_dynamic_tensors(SITES)
    scales = (0, 1, -0.5)
    references = [build_dynamic_reference(tensors, SITES, scale) for scale in scales]
    expected = generate_expected(model, prompts, 8, references)
    arms = [DynamicIntervention(tensors, scale=scale) for scale in scales]

    assert generate_token_ids(Engine(model, None, 48), prompts, 8, arms, "") == expected
    assert expected[0] == generate_expected(model, prompts, 8, [UNSTEERED])[0]
    assert expected[0] != expected[1] != expected[2]


def test_traced_gradients_match_reference_backward_pass(model):
    prompts, tensors = build_random_prompts(4), build_dynamic_tensors(SITES)
    engine, completions = Engine(model, None), [[20, 21, 22]] * len(prompts)
    prefill, arm = engine.prefill(prompts, (1, 7), 3), DynamicIntervention(tensors)
    trace = engine.differentiate(prefill, completions, arm, SITES, lambda logits: logits[:, 5])

    name = f"{SITES[1]}.bias"
    leaves = tensors | {name: tensors[name].clone().requires_grad_()}
    for prompt in prompts:
        reference = build_dynamic_reference(leaves, SITES)
        with register_reference_hooks(model, reference, positions=slice(-3, None)):
            model(torch.tensor([[*prompt, 20, 21]], device=DEVICE)).logits[
                0, -3:, 5
            ].sum().backward()
    directions = tensors[f"{SITES[1]}.norm"] * tensors[f"{SITES[1]}.directions"]
    actual = directions @ trace.gradients[SITES[1]].sum(dim=0).cpu()
    torch.testing.assert_close(actual, leaves[name].grad, atol=1e-3, rtol=1e-3)


def test_blocked_attention_matches_reference_generate(model, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK_SIZE", 5)
    prompts = build_random_prompts(14)
    expected = generate_expected(model, prompts, 4)
    assert generate_token_ids(Engine(model, None), prompts, 4, ARMS, "") == expected


def test_pooled_features_match_reference_hooks(model):
    prompts, outcomes = build_random_prompts(10), torch.rand(10, dtype=torch.float64)
    configs = [
        PoolingConfig(p, positions)
        for p in ("max", "mean")
        for positions in ("generation", "context", "all")
    ]
    collector = ActivationCollector(dict.fromkeys(SITES, AxisEncoder()), configs)
    for batch in Engine(model, None, 64).generate(prompts, 11, record=SITES, record_context=True):
        collector.add(batch, outcomes[batch.rows].tolist(), batch.rows)
        statistics = collector.compute_statistics()

    activations = []
    for prompt in prompts:
        with register_reference_hooks(model, {}, SITES) as context, torch.no_grad():
            for end in range(2, len(prompt)):
                model(torch.tensor([prompt[:end]], device=DEVICE))
        generation = generate_reference(model, prompt, 11, {}, SITES)[1]
        activations.append({"generation": generation, "context": context})
    for config, site in itertools.product(configs, SITES):
        active = [
            torch.stack([state for part in config.parts for state in row[part][site]]).relu().cpu()
            for row in activations
        ]
        z = torch.stack([a.amax(0) if config.pooling == "max" else a.mean(0) for a in active])
        expected = (outcomes @ z.double() / outcomes.sum())[statistics[config][site].features]
        assert len(expected) == z.any(dim=0).sum()
        np.testing.assert_allclose(
            statistics[config][site].means[:, 0], expected, atol=1e-3, rtol=1e-4
        )


def test_logits_and_gradients_match_reference_backward_pass(model):
    prompts, site = build_random_prompts(5), Site(0)
    completions = [
        prompt[:length]
        for prompt, length in zip(build_random_prompts(5, seed=1), [1, 4, 2, 5, 3], strict=True)
    ]
    engine, vector = Engine(model, None), build_random_arm([site])[site].to(DEVICE).requires_grad_()

    with use_deterministic_attention(model):
        logits = engine.score(engine.prefill(prompts, (1, 7), 4), completions, [{site: vector}])[0]
    (gradient,) = torch.autograd.grad(logits.logsumexp(-1).sum(), vector)

    block = model.transformer.h[0] if hasattr(model, "transformer") else model.model.layers[0]
    expected = []
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = torch.tensor([prompt + completion[:-1]], device=DEVICE)
        steered = (torch.arange(ids.shape[1], device=DEVICE) >= len(prompt) - 1)[:, None]
        with block.register_forward_hook(lambda _m, _a, out, mask=steered: out + mask * vector):
            expected.append(model(ids).logits[0, len(prompt) - 1 :])
    expected = torch.cat(expected)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        gradient, torch.autograd.grad(expected.logsumexp(-1).sum(), vector)[0], atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(
    "prompts",
    [[[1]], [[1], [1, 5, 6], [9, 9]], [[1, 5, 6]] * 3, [[1, 5, 6], [1, 5, 6, 7, 8]]],
    ids=["one token", "nothing shared", "all equal", "one is a prefix"],
)
def test_shared_prefix_edge_cases_match_reference_generate(prompts):
    model = build_tiny_model().to(DEVICE)
    expected = generate_expected(model, prompts, 4)
    assert generate_token_ids(Engine(model, None), prompts, 4, ARMS, "") == expected


def test_multiple_arm_groups_match_reference_generate():
    model, prompts = build_tiny_model().to(DEVICE), build_random_prompts(3)
    arms = [build_random_arm([Site(1)], seed) for seed in range(7)]
    expected = generate_expected(model, prompts, 200, arms)
    assert generate_token_ids(Engine(model, None), prompts, 200, arms, "") == expected
    assert (
        len(
            {completion[-1] for completions in expected for completion in completions}
            & set(END_TOKENS)
        )
        > 1
    )


def test_stop_check_interval_does_not_change_completions_or_residuals(monkeypatch):
    def generate_batch():
        (batch,) = Engine(build_tiny_model().to(DEVICE), None).generate(
            build_random_prompts(9), 40, ARMS, SITES
        )
        order = batch.residuals.row_indices.argsort(stable=True)
        return batch.tokens, batch.residuals.hidden_states[Site(1)][order]

    tokens, residuals = generate_batch()
    monkeypatch.setattr(decoding, "CPU_STOP_CHECK_INTERVAL", decoding.STOP_CHECK_INTERVAL)
    deferred = generate_batch()
    assert deferred[0] == tokens
    torch.testing.assert_close(deferred[1], residuals, atol=1e-3, rtol=1e-4)


def test_uneven_prompts_are_prefilled_within_budget_and_decoded_together():
    model, token_counts = build_tiny_model().to(DEVICE), []
    prompts = [*build_random_prompts(12, max_length=240), [1], [1, 7]]
    expected = generate_expected(model, prompts, 3)
    model.model.embed_tokens.register_forward_pre_hook(
        lambda _m, a: token_counts.append(a[0].numel())
    )
    engine = Engine(model, None, 256)
    assert generate_token_ids(engine, prompts, 3, ARMS, "") == expected
    assert max(token_counts) <= 256
    assert len(list(engine.generate(prompts, 3))) <= 3


def test_zero_arm_matches_unsteered_in_bfloat16():
    engine = Engine(build_tiny_model().to(DEVICE).bfloat16(), None)
    base, _, zero = generate_token_ids(
        engine, build_random_prompts(60), 8, [UNSTEERED, ARMS[1], scale_arm(ARMS[1], 0)], ""
    )
    assert zero == base


def test_the_shared_prefix_and_each_prompt_run_once_for_all_arms():
    model = build_tiny_model().to(DEVICE)
    prompts = build_random_prompts(40, prefix=range(4, 60), max_length=8)
    token_counts = []
    model.model.embed_tokens.register_forward_hook(
        lambda _m, args, _o: token_counts.append(args[0].numel())
    )
    arms = [build_random_arm([Site(1)], seed) for seed in range(10)]
    generate_token_ids(Engine(model, None), prompts, 1, arms, "")
    minimum_tokens = 56 + sum(len(prompt) - 57 for prompt in prompts) + 10 * len(prompts)
    assert minimum_tokens <= sum(token_counts) <= 1.15 * minimum_tokens


@pytest.mark.parametrize(
    "model_type", ["bloom", "mamba", "rwkv", "recurrent_gemma", "granitemoehybrid", "qwen3_next"]
)
def test_architecture_that_cannot_be_packed_is_rejected(model_type):
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(model_type))
    with pytest.raises(InputError, match=f"{type(model).__name__} is not supported"):
        Engine(model, None)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
def test_steering_all_positions_matches_reference_hooks(architecture):
    model, prompts = build_tiny_model(architecture).to(DEVICE), build_random_prompts(12)
    arms = [
        {},
        build_random_arm([Site(0, "resid_pre"), Site(1)], strength=0.5),
        build_random_arm([Site(1)]),
    ]
    completions = generate_token_ids(
        Engine(model, build_tiny_tokenizer(), 100, "all"), prompts, 5, arms, ""
    )
    assert completions == [
        [generate_reference(model, prompt, 5, arm, positions=slice(None))[0] for prompt in prompts]
        for arm in arms
    ]


def test_per_row_gradients_through_the_prompt_match_reference():
    model, prompts, site = build_tiny_model().to(DEVICE), build_random_prompts(3), Site(1)
    engine = Engine(model, build_tiny_tokenizer(), positions="all")
    vectors = torch.randn(3, HIDDEN_SIZE, device=DEVICE, requires_grad=True)
    logits = engine.score(engine.prefill(prompts, (1, 7), 1), [[0]] * 3, [{site: vectors}])
    (actual,) = torch.autograd.grad(logits[..., 9].sum(), vectors)
    for row, prompt in enumerate(prompts):
        with register_reference_hooks(model, {site: vectors[row]}, positions=slice(None)):
            logit = model(torch.tensor([prompt], device=DEVICE)).logits[0, -1, 9]
        torch.testing.assert_close(
            torch.autograd.grad(logit, vectors)[0][row], actual[row], atol=1e-4, rtol=1e-3
        )
