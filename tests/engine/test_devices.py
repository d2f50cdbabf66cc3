"""Out-of-memory recovery and GPU-only behaviour. Needs only torch and transformers."""

import warnings

import numpy as np
import pytest
import torch
from accelerate import dispatch_model

from corrsteer.engine import decoding
from corrsteer.engine.attention import use_deterministic_attention
from corrsteer.engine.batching import UNSTEERED
from corrsteer.engine.engine import Engine
from corrsteer.engine.inference import generate_token_ids
from corrsteer.errors import CorrSteerError
from corrsteer.features.collection import ActivationCollector, PoolingConfig, compute_statistics
from corrsteer.models.sites import Site
from tests.tiny_models import AxisEncoder, build_random_arm, build_random_prompts, build_tiny_model

SITES = [Site(0), Site(1), Site(2)]
ARMS = [UNSTEERED, build_random_arm(SITES, 1, 1.0)]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def limit_memory(model, tokens):
    def allocate_if_over_limit(_module, arguments):
        if arguments[0].numel() > tokens:
            torch.empty(2**60, dtype=torch.uint8)

    model.get_input_embeddings().register_forward_pre_hook(allocate_if_over_limit)
    return model


def collect_statistics(engine, prompts, new_tokens):
    collector = ActivationCollector(
        dict.fromkeys(SITES, AxisEncoder()), [PoolingConfig(), PoolingConfig("mean", "all")]
    )
    for batch in engine.generate(prompts, new_tokens, record=SITES, record_context=True):
        collector.add(batch, [row % 3 / 2 for row in batch.rows], batch.rows)
    return collector.compute_statistics()


def test_out_of_memory_halves_the_budget_and_preserves_completions():
    prompts = build_random_prompts(40)
    engine = Engine(limit_memory(build_tiny_model(), 100), None)
    completions = generate_token_ids(engine, prompts, 6, ARMS, "")
    assert completions == generate_token_ids(Engine(build_tiny_model(), None), prompts, 6, ARMS, "")
    assert 16 <= engine.budget.tokens <= 128


def test_out_of_memory_on_a_single_example_raises():
    engine = Engine(limit_memory(build_tiny_model(), 5), None)
    with pytest.raises(CorrSteerError, match="single example"):
        generate_token_ids(engine, build_random_prompts(9), 1, ARMS, "")


def test_other_runtime_errors_propagate_without_halving_the_budget():
    engine = Engine(build_tiny_model(), None)
    with pytest.raises(RuntimeError, match="size"):
        generate_token_ids(engine, build_random_prompts(9), 1, [{Site(0): torch.ones(5)}], "")
    assert engine.budget.tokens == 2048


@needs_gpu
def test_cuda_out_of_memory_preserves_completions():
    model, prompts = build_tiny_model().cuda(), build_random_prompts(4000, max_length=200)
    expected = generate_token_ids(Engine(model, None), prompts, 1, ARMS, "")
    engine = Engine(model, None, 10**6)
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 2**27
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        completions = generate_token_ids(engine, prompts, 1, ARMS, "")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert engine.budget.tokens < 10**6
    # Among 8,000 tokens, another batch shape may flip a near tie.
    assert np.equal(completions, expected).mean() > 0.999


@needs_gpu
def test_sharded_model_matches_single_device_model():
    prompts, single_device = build_random_prompts(12), Engine(build_tiny_model(), None)
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu")
    device_map |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], 0)
    sharded = Engine(dispatch_model(build_tiny_model(), device_map, main_device="cpu"), None)
    assert {weight.device.type for weight in sharded.model.parameters()} == {"cpu", "cuda"}
    assert generate_token_ids(sharded, prompts, 9, ARMS, "") == generate_token_ids(
        single_device, prompts, 9, ARMS, ""
    )
    actual, expected = (
        collect_statistics(engine, prompts, 9)[PoolingConfig()][Site(2)]
        for engine in (sharded, single_device)
    )
    np.testing.assert_allclose(actual.correlation, expected.correlation, atol=1e-3)

    def compute_gradient(engine):
        vector = ARMS[1][Site(1)].clone().requires_grad_()
        arm = {Site(0): vector, Site(1): vector}
        logits = engine.score(engine.prefill(prompts, (1,), 1), [[0]] * 12, [arm])
        return torch.autograd.grad(logits[..., 9].sum(), vector)[0]

    torch.testing.assert_close(
        compute_gradient(sharded), compute_gradient(single_device), atol=1e-3, rtol=1e-3
    )


@needs_gpu
def test_decoding_does_not_synchronize_at_every_step():
    model = build_tiny_model().cuda()
    model.generation_config.eos_token_id = None

    def list_synchronizations(new_tokens):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            collect_statistics(Engine(model, None), build_random_prompts(4), new_tokens)
            torch.cuda.set_sync_debug_mode("default")
        return [f"{w.filename}:{w.lineno}" for w in caught if "synchroniz" in str(w.message)]

    short_run, long_run = list_synchronizations(8), list_synchronizations(88)
    assert 0 < len(long_run) - len(short_run) <= 2 * 80 / decoding.STOP_CHECK_INTERVAL, sorted(
        long_run
    )


@needs_gpu
def test_cuda_statistics_match_cpu_and_are_deterministic():
    z = torch.randn(300, 5000).relu().round(decimals=1)
    y, ids = np.random.default_rng(0).random(300), np.arange(300)[::-1].copy()
    on_cpu, first, second = (
        compute_statistics(m, y, ids).to_arrays() for m in (z, z.cuda(), z.cuda())
    )
    for name, array in on_cpu.items():
        np.testing.assert_allclose(first[name], array, rtol=1e-9, atol=1e-9)
        np.testing.assert_array_equal(first[name], second[name])


@needs_gpu
def test_cuda_gradients_are_deterministic():
    engine = Engine(build_tiny_model().cuda(), None)
    prompts = build_random_prompts(4, prefix=(7,) * 600)
    prefill = engine.prefill(prompts, (7,) * 600, 16)

    def compute_gradient():
        vector = ARMS[1][Site(0)].cuda().requires_grad_()
        with use_deterministic_attention(engine.model):
            logits = engine.score(prefill, [range(4, 20)] * 4, [{Site(0): vector}])
        return tuple(torch.autograd.grad(logits[..., 9].sum(), vector)[0].tolist())

    assert len({compute_gradient() for _ in range(20)}) == 1
