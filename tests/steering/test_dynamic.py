"""A pack of variant D, with each trigger, matches reference hooks in every generation mode."""

import threading
from contextlib import nullcontext
from dataclasses import replace

import peft
import pytest
import torch
import transformers as hf
from torch._dynamo.testing import CompileCounter

import corrsteer
from corrsteer.errors import InputError
from corrsteer.methods.triggers import build_template_trigger
from corrsteer.models.sites import Site
from corrsteer.pack.manifest import write_manifest
from corrsteer.prompts.formatting import PromptFormat
from corrsteer.steering.dynamic import DynamicIntervention
from corrsteer.steering.triggers import ProbeTrigger
from corrsteer.utils.io import read_json
from tests.packs import make_pack
from tests.tiny_models import (
    CONFIGS,
    HIDDEN_SIZE,
    build_dynamic_reference,
    build_dynamic_tensors,
    build_tiny_model,
    build_tiny_tokenizer,
    generate_reference,
    register_reference_hooks,
)

SITES = [Site(1), Site(2)]
TENSORS = build_dynamic_tensors(SITES)
REFERENCE = build_dynamic_reference(TENSORS, SITES)
FORMAT, TOKENIZER = PromptFormat("colour : {text}"), build_tiny_tokenizer()
TEXT = "w10 w11 w12 w10 w11"
(PROMPT,) = FORMAT.encode(TOKENIZER, [FORMAT.build_message(TEXT)])
IDS, OPTIONS = torch.tensor([PROMPT]), {"max_new_tokens": 8}
TRIGGERS = {
    "none": None,
    "template": build_template_trigger(FORMAT, TOKENIZER),
    "probe": ProbeTrigger(Site(0), torch.ones(HIDDEN_SIZE) / HIDDEN_SIZE, -1.0),  # Always fires.
}


@pytest.fixture
def model():
    model = build_tiny_model()
    model.generation_config.eos_token_id = None
    return model


@pytest.fixture(params=TRIGGERS)
def pack(request, tmp_path):
    intervention = DynamicIntervention(TENSORS, trigger=TRIGGERS[request.param])
    return make_pack(tmp_path, intervention, variant="D", prompt=FORMAT)


@pytest.fixture
def expected(model):
    tokens = generate_reference(model, PROMPT, 8, REFERENCE)[0]
    assert tokens != generate_reference(model, PROMPT, 8, {})[0]
    return tokens


def generate_completion(model, **options):
    return model.generate(IDS, **OPTIONS, **options)[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("architecture", CONFIGS)
def test_pack_generate_matches_reference_hooks(tmp_path, architecture):
    model = build_tiny_model(architecture)
    intervention = DynamicIntervention(TENSORS, trigger=TRIGGERS["template"])
    pack = make_pack(tmp_path, intervention, model.config.model_type, prompt=FORMAT)
    texts = [TEXT, "w3", "w20 w7 w9"]
    for scale in (0, 1, -0.5):
        reference = build_dynamic_reference(TENSORS, SITES, scale) if scale else {}
        prompts = FORMAT.encode(TOKENIZER, list(map(FORMAT.build_message, texts)))
        replies = [generate_reference(model, prompt, 8, reference)[0] for prompt in prompts]
        end_tokens = model.generation_config.eos_token_id
        replies = [[token for token in reply if token not in end_tokens] for reply in replies]
        actual = pack.generate(model, TOKENIZER, texts, scale, **OPTIONS)
        assert actual == TOKENIZER.batch_decode(replies, skip_special_tokens=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"prefill_chunk_size": 3},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 3},
    ],
)
def test_greedy_modes_match_reference_hooks(model, pack, expected, options):
    with pack.steer(model):
        assert generate_completion(model, **options) == expected


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 3}])
def test_sampling_and_beam_search_match_reference_hooks(model, pack, options):
    completions = []
    for block in (pack.steer(model), register_reference_hooks(model, REFERENCE), nullcontext()):
        torch.manual_seed(0)
        with block:
            completions.append(generate_completion(model, **options))
    assert completions[0] == completions[1] != completions[2]


def test_assistant_model_does_not_change_the_steered_reply(model, pack, expected):
    with pack.steer(model):
        assert generate_completion(model, assistant_model=build_tiny_model(seed=1)) == expected


def test_text_generation_pipeline_is_steered(model, pack, expected):
    generate = hf.pipeline("text-generation", model=model, tokenizer=TOKENIZER, device="cpu")
    chat = [{"role": "user", "content": FORMAT.build_message(TEXT)}]
    with pack.steer(model):
        (output,) = generate(chat, do_sample=False, return_tensors=True, **OPTIONS)
    assert output["generated_token_ids"][-8:] == expected


def test_streaming_thread_is_steered(model, pack, expected):
    streamer = hf.TextIteratorStreamer(TOKENIZER, skip_prompt=True, timeout=60)
    with pack.steer(model):
        options = OPTIONS | {"inputs": IDS, "streamer": streamer}
        (thread := threading.Thread(target=model.generate, kwargs=options)).start()
    assert "".join(streamer) == TOKENIZER.decode(expected)
    thread.join()


def test_prefix_cache_filled_outside_the_block_is_continued(model, pack, expected):
    cache = hf.DynamicCache()
    model.generate(IDS[:, :4], max_new_tokens=1, past_key_values=cache)
    with pack.steer(model):
        assert generate_completion(model, past_key_values=cache) == expected


def test_manual_decoding_loop_keeps_the_decision_across_blocks(model, pack, expected):
    ids, cache, tokens = IDS, hf.DynamicCache(), []
    while len(tokens) < 8:
        with pack.steer(model), torch.no_grad():
            ids = model(ids, past_key_values=cache).logits[:, -1:].argmax(dim=-1)
        tokens.append(int(ids))
    assert tokens == expected


def test_precompiled_forward_is_steered_without_recompiling(model, pack, expected):
    torch.compiler.reset()
    counter = CompileCounter()
    model.forward = torch.compile(model.forward, backend=counter, fullgraph=True)
    frame_counts = []
    for _ in range(3):
        with pack.steer(model):
            assert generate_completion(model, cache_implementation="static") == expected
        frame_counts.append(counter.frame_count)
    assert frame_counts[1] == frame_counts[2] > 0


def test_compiled_wrapper_is_steered(model, pack):
    torch.compiler.reset()
    with register_reference_hooks(model, REFERENCE):
        expected_logits = model(IDS).logits
    with pack.steer(compiled := torch.compile(model, backend="eager")):
        torch.testing.assert_close(compiled(IDS).logits, expected_logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_logits_are_near_the_steered_ones(model, pack, dtype):
    unsteered = model(IDS).logits[0, -1]
    with register_reference_hooks(model, REFERENCE):
        steered = model(IDS).logits[0, -1]
    with pack.steer(model.to(dtype)):
        actual = model(IDS).logits[0, -1].float()
    assert (actual - steered).norm() < 0.2 * (actual - unsteered).norm()


def test_peft_model_is_steered(model, pack, expected):
    wrapped = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    with pack.steer(wrapped):
        assert wrapped.generate(input_ids=IDS, **OPTIONS)[0, len(PROMPT) :].tolist() == expected
        assert int(wrapped(input_ids=IDS).logits[0, -1].argmax()) == expected[0]


def test_disk_offloaded_layers_are_steered(model, pack, expected, tmp_path):
    from accelerate import dispatch_model

    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    device_map |= {"lm_head": "cpu", "model.layers": "disk"}
    dispatched = dispatch_model(model, device_map, offload_dir=tmp_path / "offload")
    with pack.steer(dispatched):
        assert generate_completion(dispatched) == expected


def test_tensors_and_trigger_survive_a_round_trip(pack, tmp_path):
    stored = read_json(tmp_path / "pack.json")
    assert (stored["format_version"], stored["type"]) == (3, "dynamic")
    torch.testing.assert_close(dict(pack.intervention.tensors), TENSORS, atol=0, rtol=0)
    assert type(pack.intervention.trigger) is type(TRIGGERS[pack.manifest.trigger_name])
    assert pack.manifest.hash != replace(pack.manifest, trigger={"type": "other"}).hash
    with pytest.raises(InputError, match="needs constant vectors"):
        pack.scaled_vectors()


@pytest.mark.parametrize("change", [{"intervention_type": "new"}, {"trigger": {"type": "new"}}])
def test_unknown_type_is_rejected(tmp_path, change):
    write_manifest(
        tmp_path, replace(make_pack(tmp_path, DynamicIntervention(TENSORS)).manifest, **change)
    )
    with pytest.raises(InputError, match=r"type='new'.*Upgrade"):
        corrsteer.load_pack(tmp_path)
