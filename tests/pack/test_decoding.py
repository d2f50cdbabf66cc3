import pytest
from transformers import GenerationConfig, WatermarkingConfig

from corrsteer.engine.engine import Engine
from corrsteer.engine.inference import generate_token_ids
from corrsteer.models.sites import Site
from corrsteer.pack.manifest import Grading
from tests.packs import make_pack
from tests.tiny_models import (
    END_TOKENS,
    WORDS,
    build_random_arm,
    build_tiny_model,
    build_tiny_tokenizer,
)

MAX_NEW_TOKENS = 8
PROMPTS = [" ".join(f"w{(7 * row + i) % 52}" for i in range(1 + row % 5)) for row in range(12)]
EVEN_TOKENS = list(range(4, len(WORDS), 2))
CHECKPOINT_SETTINGS = [
    {"max_length": 3, "max_new_tokens": 2},
    {"min_length": 30},
    {"min_new_tokens": 7},
    {"max_time": 1e-9},
    {"stop_strings": ["red"]},
    {"do_sample": True, "temperature": 9.0, "top_k": 40, "top_p": 0.9, "num_return_sequences": 2},
    {"min_p": 0.1, "top_h": 0.5, "typical_p": 0.5, "epsilon_cutoff": 0.1, "eta_cutoff": 0.1},
    {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "low_memory": True},
    {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0},
    {"penalty_alpha": 0.6, "top_k": 4},
    {"dola_layers": "high"},
    {"force_words_ids": [[8]], "constraints": []},
    {"repetition_penalty": 5.0},
    {"encoder_repetition_penalty": 5.0},
    {"no_repeat_ngram_size": 1},
    {"encoder_no_repeat_ngram_size": 1},
    {"bad_words_ids": [[token] for token in EVEN_TOKENS]},
    {"sequence_bias": [[[8], 50.0]]},
    {"suppress_tokens": EVEN_TOKENS},
    {"begin_suppress_tokens": EVEN_TOKENS},
    {"forced_bos_token_id": 8, "forced_eos_token_id": 9},
    {"exponential_decay_length_penalty": (1, 5.0)},
    {"renormalize_logits": True, "remove_invalid_values": True},
    {"token_healing": True},
    {"guidance_scale": 3.0},
    {"watermarking_config": WatermarkingConfig(bias=20.0)},
    {"eos_token_id": EVEN_TOKENS},
    {"eos_token_id": None},
    {"pad_token_id": 8, "bos_token_id": 9, "decoder_start_token_id": 9},
    {"use_cache": False},
    {"cache_implementation": "quantized", "cache_config": {"nbits": 2}},
    {"cache_implementation": "paged"},
    {"cache_implementation": "static", "max_cache_len": 64, "disable_compile": True},
    {"prefill_chunk_size": 2},
    {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1},
    {"assistant_early_exit": 1, "assistant_ensemble_weight": 0.5},
    {"use_mtp": True, "speculation_type": "dflash"},
    {"is_assistant": True, "assistant_confidence_threshold": 0.99},
    {"return_dict_in_generate": True, "output_scores": True, "output_logits": True},
    {"output_hidden_states": True, "output_attentions": True},
]
# Metadata, and options that are read only in a mode that the pack's options turn off.
INERT_SETTINGS = {
    *("transformers_version", "_from_model_config", "compile_config"),
    *("continuous_batching_config", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_lookbehind", "target_lookbehind"),
}


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return make_pack(
        tmp_path_factory.mktemp("pack"),
        build_random_arm([Site(1)], strength=1.0),
        grading=Grading("exact", "colour", [], MAX_NEW_TOKENS),
        end_tokens=END_TOKENS,
    )


@pytest.fixture(scope="module")
def engine_tokens(pack):
    engine = Engine(build_tiny_model(), build_tiny_tokenizer())
    prompts = pack.manifest.prompt.encode(engine.tokenizer, PROMPTS)
    (replies,) = generate_token_ids(
        engine, prompts, MAX_NEW_TOKENS, [pack.scaled_vectors()], "Evaluating"
    )
    assert len(set(map(len, replies))) > 2
    return replies


def decode_replies(replies):
    stripped = [[token for token in reply if token not in END_TOKENS] for reply in replies]
    return [build_tiny_tokenizer().decode(reply, skip_special_tokens=True) for reply in stripped]


@pytest.mark.parametrize("settings", CHECKPOINT_SETTINGS, ids="-".join)
def test_no_checkpoint_setting_changes_the_evaluated_replies(pack, engine_tokens, settings):
    model, tokenizer = build_tiny_model(), build_tiny_tokenizer()
    vars(model.generation_config).update(settings)
    assert pack.generate(model, tokenizer, PROMPTS) == decode_replies(engine_tokens)
    inputs = pack.inputs(tokenizer, PROMPTS)
    with pack.steer(model):
        output = model.generate(**inputs, **pack.decoding)
    replies = getattr(output, "sequences", output)[:, inputs["input_ids"].shape[1] :].tolist()
    assert max(map(len, replies)) == max(map(len, engine_tokens))
    for reply, expected in zip(replies, engine_tokens, strict=True):
        assert reply[: len(expected)] == expected


def test_every_option_of_the_installed_transformers_is_covered_above():
    assert set(vars(GenerationConfig())) <= INERT_SETTINGS.union(*CHECKPOINT_SETTINGS)


@pytest.mark.parametrize("options", [{"min_new_tokens": 7}, {"suppress_tokens": EVEN_TOKENS}])
@pytest.mark.parametrize("as_config", [False, True])
def test_the_callers_options_still_apply(pack, engine_tokens, options, as_config):
    model, tokenizer = build_tiny_model(), build_tiny_tokenizer()
    inputs = pack.inputs(tokenizer, PROMPTS)
    with pack.steer(model):
        output = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, **options)
    expected = decode_replies(output[:, inputs["input_ids"].shape[1] :].tolist())
    model.generation_config.num_beams = 3
    arguments = {"generation_config": GenerationConfig(**options)} if as_config else options
    assert pack.generate(model, tokenizer, PROMPTS, **arguments) == expected
    assert expected != decode_replies(engine_tokens)


def test_a_pack_without_recorded_end_tokens_stops_as_the_engine_does(pack, engine_tokens, tmp_path):
    format_2_pack = make_pack(
        tmp_path, pack.vectors, grading=pack.manifest.grading, format_version=2
    )
    model = build_tiny_model()
    model.generation_config.update(num_beams=3, min_new_tokens=7)
    assert format_2_pack.generate(model, build_tiny_tokenizer(), PROMPTS) == decode_replies(
        engine_tokens
    )
