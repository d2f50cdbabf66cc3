"""`pack.steer` matches reference hooks in each generation mode of transformers."""

import asyncio
import contextvars
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers as hf
from torch._dynamo.testing import CompileCounter

import corrsteer
from corrsteer.engine.batching import scale_arm
from corrsteer.errors import InputError
from corrsteer.models.sites import Site
from corrsteer.models.weight_signature import sample_weights
from tests.packs import make_pack
from tests.tiny_models import (
    COMMON,
    HIDDEN_SIZE,
    LAYER_COUNT,
    LLAMA_LIKE,
    build_random_arm,
    build_tiny_model,
    build_tiny_tokenizer,
    generate_reference,
    register_reference_hooks,
)

ARM = build_random_arm([Site(0, "resid_pre"), Site(1)], strength=1.0)
OTHER_ARM = build_random_arm([Site(1), Site(2)], seed=1, strength=1.0)
PROMPT = [1, 30, 31, 32, 33, 30, 31]
IDS = torch.tensor([PROMPT])
OPTIONS = {"max_new_tokens": 8}


@pytest.fixture
def model():
    model = build_tiny_model()
    model.generation_config.eos_token_id = None
    return model


@pytest.fixture
def pack(tmp_path, model):
    return make_pack(tmp_path / "pack", ARM, weights=sample_weights(model))


@pytest.fixture
def other_pack(tmp_path):
    return make_pack(tmp_path / "other", OTHER_ARM)


def generate_completion(model, **options):
    return model.generate(IDS, **OPTIONS, **options)[0, len(PROMPT) :].tolist()


def generate_expected(model, arm=ARM, prompt=PROMPT):
    return generate_reference(model, prompt, 8, arm)[0]


def sum_arms(*arms):
    return {site: sum(arm.get(site, 0) for arm in arms) for arm in arms for site in arm}


def test_fixture_arms_give_distinct_completions(model):
    arms = [{}, ARM, OTHER_ARM, scale_arm(ARM, 0.3), sum_arms(ARM, OTHER_ARM)]
    assert len({tuple(generate_expected(model, arm)) for arm in arms}) == len(arms)


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "num_return_sequences": 3}, {"num_beams": 3, "num_return_sequences": 2}],
    ids=["sampling", "beams"],
)
def test_sampling_and_beam_search_match_reference_hooks(model, pack, options):
    outputs = []
    for block in (pack.steer(model), register_reference_hooks(model, ARM)):
        torch.manual_seed(0)
        with block:
            outputs.append(model.generate(IDS, **OPTIONS, **options))
    assert torch.equal(*outputs)


def test_assisted_decoding_checks_several_steered_positions_in_one_pass(model, pack):
    expected = generate_expected(model)
    with pack.steer(model):
        assert generate_completion(model, assistant_model=build_tiny_model(seed=1)) == expected
        assert generate_completion(model, prompt_lookup_num_tokens=3) == expected


def test_text_generation_pipeline_is_steered_only_inside_the_block(model, pack):
    pipeline = hf.pipeline("text-generation", model, tokenizer=build_tiny_tokenizer())
    options = OPTIONS | {"do_sample": False, "return_tensors": True}
    with register_reference_hooks(model, ARM):
        expected = pipeline("w1 w2", **options)
    with pack.steer(model):
        assert pipeline("w1 w2", **options) == expected
    assert pipeline("w1 w2", **options) != expected


@pytest.mark.parametrize("started", ["inside", "after"])
def test_streaming_thread_stays_steered_after_the_block_exits(model, pack, started):
    tokenizer = build_tiny_tokenizer()
    streamer = hf.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    with pack.steer(model):
        thread = threading.Thread(
            target=model.generate, args=[IDS], kwargs=OPTIONS | {"streamer": streamer}
        )
        if started == "inside":
            thread.start()
    if started == "after":
        thread.start()
    text = "".join(streamer)
    thread.join()
    assert text == tokenizer.decode(generate_expected(model))
    assert "forward" not in vars(model.model.layers[0])


def test_chunked_prefill_is_steered_in_a_subclass_with_variadic_forward(model, pack):
    class ForwardingModel(type(model)):
        def forward(self, *args, attention_mask=None, **kwargs):
            return super().forward(*args, attention_mask=attention_mask, **kwargs)

    expected = generate_expected(model)
    model.__class__ = ForwardingModel
    with pack.steer(model):
        assert generate_completion(model, prefill_chunk_size=3, eos_token_id=None) == expected


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 2}], ids=["whole", "chunks"])
def test_cache_reused_across_turns_matches_reference_hooks(model, pack, options):
    def run_two_turns(**options):
        cache = hf.DynamicCache()
        first = model.generate(IDS, past_key_values=cache, **OPTIONS)
        history = torch.cat([first, IDS[:, 1:]], dim=1)
        return model.generate(history, past_key_values=cache, **OPTIONS, **options)

    with register_reference_hooks(model, ARM):
        expected = run_two_turns()
    with pack.steer(model):
        assert torch.equal(run_two_turns(**options), expected)


@pytest.mark.parametrize("mode", ["forward", "module", "automatic"])
def test_precompiled_model_is_steered_without_recompiling_for_each_block(model, pack, mode):
    torch._dynamo.reset()
    expected = {scale: generate_expected(model, scale_arm(ARM, scale)) for scale in (0, 0.3, 1)}
    counter, options = CompileCounter(), {"cache_implementation": "static"}
    if mode == "forward":
        model.forward = torch.compile(model.forward, backend=counter, fullgraph=True)
    elif mode == "module":
        model.compile(backend=counter)
    else:
        options["compile_config"] = hf.CompileConfig(backend="eager", mode=None, fullgraph=True)
        options["compile_config"]._compile_all_devices = True
    assert generate_completion(model, **options) == expected[0]
    compiled = []
    for scale in (1, 0.3, 1):
        with pack.steer(model, scale):
            assert generate_completion(model, **options) == expected[scale]
        compiled.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert generate_completion(model, **options) == expected[0]
    assert compiled[0] == compiled[-1] > 0


def test_forward_pass_of_a_compiled_wrapper_is_steered(model, pack):
    torch._dynamo.reset()
    with register_reference_hooks(model, ARM):
        expected = model(IDS).logits
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    before = compiled(IDS).logits
    with pack.steer(compiled):
        torch.testing.assert_close(compiled(IDS).logits, expected)
    assert torch.equal(compiled(IDS).logits, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_model_cast_to_another_dtype_is_accepted_and_steered(model, pack, dtype):
    model.to(dtype)
    expected = generate_expected(model, {site: vector.to(dtype) for site, vector in ARM.items()})
    with pack.steer(model):
        assert generate_completion(model) == expected


def test_weights_changed_after_first_use_require_other_weights(model, pack):
    with pytest.raises(InputError, match=r"other values.*other_weights=True"):
        pack.steer(build_tiny_model(seed=1))
    pack.check_model(model)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data += 0.01
    with pytest.raises(InputError, match="other values"):
        pack.steer(model)
    with pack.steer(model, other_weights=True):
        steered = generate_completion(model)
    assert steered == generate_expected(model)


@pytest.mark.parametrize("trained", [False, True])
def test_peft_model_is_steered_and_a_trained_adapter_requires_other_weights(model, pack, trained):
    wrapped = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=not trained)
    )
    if trained:
        with pytest.raises(InputError, match="trained adapter"):
            pack.steer(wrapped)
    expected = generate_expected(model)
    with pack.steer(wrapped, other_weights=trained), ThreadPoolExecutor() as pool:
        assert generate_completion(wrapped, prefill_chunk_size=3) == expected
        output = pool.submit(wrapped.generate, IDS, **OPTIONS).result()
    assert output[0, len(PROMPT) :].tolist() == expected


def test_disk_offloaded_layers_are_steered(model, pack, tmp_path):
    model.save_pretrained(tmp_path / "model")
    device_map = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    device_map |= {f"model.layers.{n}": "disk" if n == 1 else "cpu" for n in range(LAYER_COUNT)}
    offloaded = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=device_map, offload_folder=tmp_path / "disk"
    )
    with pack.steer(offloaded):
        assert generate_completion(offloaded, eos_token_id=None) == generate_expected(model)
    assert generate_completion(offloaded, eos_token_id=None) == generate_expected(model, {})


@pytest.mark.parametrize(
    "config",
    [
        hf.BloomConfig(
            **COMMON, hidden_size=HIDDEN_SIZE, n_layer=LAYER_COUNT, initializer_range=0.3
        ),
        hf.MambaConfig(
            **COMMON, hidden_size=HIDDEN_SIZE, num_hidden_layers=LAYER_COUNT, initializer_range=0.3
        ),
        hf.Lfm2Config(
            **LLAMA_LIKE, layer_types=["conv", "full_attention", "conv"], tie_word_embeddings=False
        ),
    ],
    ids=["bloom", "mamba", "hybrid"],
)
def test_architectures_unsupported_by_the_engine_are_steered(tmp_path, config):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    pack = make_pack(tmp_path, ARM, config.model_type)
    with pack.steer(model):
        tokens = [
            generate_completion(model, use_cache=cache, eos_token_id=None)
            for cache in (True, False)
        ]
    assert tokens[0] == tokens[1] != generate_completion(model, eos_token_id=None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: generate_completion(model, guidance_scale=2.0), "guidance_scale"),
        (
            lambda model: generate_completion(model, cache_implementation="paged"),
            "continuous batching",
        ),
        (lambda model: model.generate_batch([PROMPT]), "continuous batching"),
        (lambda model: model(IDS, labels=IDS), "loss would be the unsteered"),
        (lambda model: model(IDS, IDS != 31), "padded on the right"),
        (lambda model: model(IDS, attention_mask=IDS != 31), "padded on the right"),
    ],
)
def test_unsupported_generation_mode_is_rejected(model, pack, call, message):
    with pytest.raises(InputError, match=message), pack.steer(model):
        call(model)


def test_a_pack_for_all_positions_steers_the_prompt_too(model, tmp_path):
    expected = generate_reference(model, PROMPT, 8, ARM, positions=slice(None))[0]
    with make_pack(tmp_path, ARM, positions="all").steer(model):
        assert generate_completion(model) == expected != generate_expected(build_tiny_model())


def test_packs_sum_in_one_block_and_in_nested_blocks(model, pack, other_pack):
    both = generate_expected(model, sum_arms(scale_arm(ARM, 0.3), OTHER_ARM))
    outer = generate_expected(model, OTHER_ARM)
    with corrsteer.steer(model, (pack, 0.3), other_pack):
        assert generate_completion(model) == both
    with other_pack.steer(model):
        with pack.steer(model, 0.3):
            assert generate_completion(model) == both
        assert generate_completion(model) == outer


@pytest.mark.parametrize("beams", [1, 2])
def test_each_row_has_its_own_packs_and_scales(model, pack, other_pack, beams):
    arms = [ARM, {}, scale_arm(ARM, 0.3), sum_arms(ARM, OTHER_ARM)]
    texts, tokenizer, expected = ["w1 w2 w3", "w4", "w5 w6", "w7"], build_tiny_tokenizer(), []
    for text, arm in zip(texts, arms, strict=True):
        with register_reference_hooks(model, arm):
            expected.append(
                model.generate(**pack.inputs(tokenizer, text), **OPTIONS, num_beams=beams)
            )
    with corrsteer.steer_rows(model, [pack, None, (pack, 0.3), [pack, other_pack]]):
        output = model.generate(**pack.inputs(tokenizer, texts), **OPTIONS, num_beams=beams)
        with pytest.raises(InputError, match="for 4 rows, and this batch has 8"):
            model.generate(**pack.inputs(tokenizer, texts * 2), **OPTIONS)
    assert output[:, -8:].tolist() == [single[0, -8:].tolist() for single in expected]
    with pack.steer(model, [1, 0, 0.3]):
        scales = model.generate(**pack.inputs(tokenizer, texts[:3]), **OPTIONS, num_beams=beams)
    assert torch.equal(scales, output[:3])


def test_steering_is_isolated_between_threads(model, pack):
    scales = [1, None, 0.3, 0] * 2
    expected = [generate_expected(model, scale_arm(ARM, scale or 0)) for scale in scales]
    # Every pass waits for all threads, so that they are in the model together.
    barrier = threading.Barrier(len(scales), timeout=60)
    model.model.layers[1].register_forward_pre_hook(lambda *_: (barrier.wait(), None)[1])

    def handle_request(scale):
        if scale is None:
            return generate_completion(model)
        with pack.steer(model, scale):
            return generate_completion(model)

    with ThreadPoolExecutor(len(scales)) as pool:
        assert list(pool.map(handle_request, scales)) == expected


@pytest.mark.parametrize("compiled", [False, True])
def test_steering_is_isolated_between_asyncio_tasks(model, pack, compiled):
    expected = [(generate_expected(model, scale_arm(ARM, scale)),) * 2 for scale in (1, 0.3)]
    expected.append(generate_expected(model, {}))
    if compiled:
        torch._dynamo.reset()
        model.forward = torch.compile(model.forward, backend="eager", dynamic=True)

    async def generate_unsteered():
        return generate_completion(model)

    async def handle_request(scale, yield_count):
        with pack.steer(model, scale):
            for _ in range(yield_count):
                await asyncio.sleep(0)
            return generate_completion(model), await asyncio.to_thread(generate_completion, model)

    async def gather_requests():
        return await asyncio.gather(
            handle_request(1, 1), handle_request(0.3, 3), generate_unsteered()
        )

    assert asyncio.run(gather_requests()) == expected


@pytest.mark.parametrize("new_contexts", [False, True], ids=["same context", "new contexts"])
def test_a_generator_keeps_its_own_steering_each_time_it_is_resumed(model, pack, new_contexts):
    expected = [generate_expected(model, scale_arm(ARM, scale)) for scale in (1, 0.3)]

    def stream_completions(scale):
        with pack.steer(model, scale):
            for _ in range(3):
                yield generate_completion(model)

    def resume_stream(stream):
        run = contextvars.copy_context().run if new_contexts else lambda call, *args: call(*args)
        return run(next, stream, None)

    streams = [stream_completions(1), stream_completions(0.3)]
    assert [resume_stream(stream) for stream in streams * 4] == [*expected * 3, None, None]
    assert generate_completion(model) == generate_expected(model, {})


def test_wrappers_retained_after_the_block_are_inactive(model, pack):
    expected, layer = [generate_expected(model, arm) for arm in ({}, ARM)], model.model.layers[1]
    with pack.steer(model):
        model.generate = functools.partial(model.generate, do_sample=False)
        layer.forward = functools.partial(layer.forward)
    assert generate_completion(model) == expected[0]
    with pack.steer(model), ThreadPoolExecutor() as pool:
        assert generate_completion(model) == expected[1]
        assert pool.submit(model.generate, IDS, **OPTIONS).result()[0, -8:].tolist() == expected[1]


def test_generate_bound_before_the_block_is_steered_or_rejected(model, pack):
    expected, generate = generate_expected(model), model.generate
    with pack.steer(model):
        assert generate(IDS, **OPTIONS)[0, -8:].tolist() == expected
        for options in ({"use_cache": False}, {"prefill_chunk_size": 2}):
            with pytest.raises(InputError, match="looked up before the block"):
                generate(IDS, **OPTIONS, **options)
