import json
import shutil
from dataclasses import replace

import pytest
import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from corrsteer.engine.loading import load_engine_for_pack
from corrsteer.errors import InputError
from corrsteer.models.identity import find_model
from corrsteer.models.pretrained import load_tokenizer
from corrsteer.models.settings import ModelSettings
from corrsteer.models.sites import Site
from corrsteer.models.tokenizer_signature import TokenizerIdentity
from corrsteer.pack.manifest import Grading
from corrsteer.pack.tokenizer_check import check_loaded_tokenizer
from corrsteer.project import Project
from corrsteer.prompts.formatting import PromptFormat
from corrsteer.registry.serving_config import ServingConfig
from corrsteer.serving.model import ServedModel
from tests.packs import make_pack
from tests.tiny_models import (
    END_TOKENS,
    WORDS,
    build_random_arm,
    build_tiny_model,
    build_tiny_tokenizer,
)

ARM = build_random_arm([Site(1)])
PROMPTS = ["w1 w2 w3 w4", "w5"]
SWAPPED_WORDS = [{"red": "blue", "blue": "red"}.get(word, word) for word in WORDS]


def build_pack_for_tokenizer(directory, tokenizer, chat=True, **fields):
    identity = TokenizerIdentity.from_tokenizer(tokenizer, chat)
    prompt = PromptFormat("{text}", chat=chat)
    return make_pack(directory, ARM, tokenizer=identity, prompt=prompt, **fields)


def train_bpe():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(["jujube fuzzy quiz jujube"], trainer)
    return json.loads(backend.to_str())


def load_bpe(state):
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(state)),
        bos_token="<|endoftext|>",
        eos_token="<|endoftext|>",
    )


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return build_pack_for_tokenizer(tmp_path_factory.mktemp("pack"), build_tiny_tokenizer())


def test_inputs_and_generate_reject_another_vocabulary(pack):
    tokenizer = build_tiny_tokenizer(SWAPPED_WORDS)
    with pytest.raises(InputError, match="differs from it in: vocabulary"):
        pack.inputs(tokenizer, PROMPTS)
    with pytest.raises(InputError, match="differs from it in: vocabulary"):
        pack.generate(build_tiny_model(), tokenizer, PROMPTS, other_weights=True)


@pytest.mark.parametrize(
    ("change", "component"),
    [
        (lambda t: t.add_tokens(["w1 w2"]), "added_tokens"),
        (lambda t: t.add_tokens(["red"], special_tokens=True), "added_tokens"),
        (lambda t: setattr(t, "chat_template", t.chat_template + "colour"), "chat_template"),
        (lambda t: setattr(t, "chat_template", None), "chat_template"),
        (lambda t: setattr(t, "eos_token", "<pad>"), "start_and_end_tokens"),
        (lambda t: setattr(t.backend_tokenizer, "normalizer", normalizers.Lowercase()), "encoding"),
        (lambda t: setattr(t.backend_tokenizer, "decoder", decoders.Fuse()), "encoding"),
    ],
)
def test_a_tokenizer_that_is_changed_after_it_passed_is_rejected(pack, change, component):
    tokenizer = build_tiny_tokenizer()
    pack.check_tokenizer(tokenizer)
    change(tokenizer)
    with pytest.raises(InputError, match=component):
        pack.check_tokenizer(tokenizer)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: None,
        lambda t: setattr(t, "pad_token", t.eos_token),
        lambda t: setattr(t, "pad_token", None),
        lambda t: t.add_special_tokens({"pad_token": "[PAD]"}),
        lambda t: setattr(t, "padding_side", "left"),
        lambda t: t(PROMPTS, padding=True, truncation=True, max_length=2),
    ],
)
def test_padding_settings_and_saving_again_change_no_reply(pack, change, tmp_path):
    model, tokenizer = build_tiny_model(), build_tiny_tokenizer()
    expected = pack.generate(model, build_tiny_tokenizer(), PROMPTS)
    change(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    for candidate in (tokenizer, hf.AutoTokenizer.from_pretrained(tmp_path)):
        assert pack.generate(model, candidate, PROMPTS) == expected


def test_a_missing_merge_is_rejected_and_another_serialization_is_accepted(tmp_path):
    state = train_bpe()
    pack, model = build_pack_for_tokenizer(tmp_path, load_bpe(state), chat=False), state["model"]
    merges = model["merges"]
    pack.check_tokenizer(hf.GPT2Tokenizer(vocab=model["vocab"], merges=list(map(tuple, merges))))
    model["merges"] = [" ".join(pair) for pair in merges]  # As older versions write them.
    pack.check_tokenizer(load_bpe(state))
    model["merges"] = merges[:-1]
    with pytest.raises(InputError, match=r"differs from it in: merges\."):
        pack.check_tokenizer(load_bpe(state))


def test_a_pack_without_a_chat_template_checks_the_start_token_instead(tmp_path):
    pack = build_pack_for_tokenizer(tmp_path, build_tiny_tokenizer(), chat=False)
    tokenizer = build_tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    pack.check_tokenizer(tokenizer)
    tokenizer.backend_tokenizer.post_processor = None
    with pytest.raises(InputError, match="encoding"):
        pack.check_tokenizer(tokenizer)


def test_the_vocabulary_is_read_once_for_each_tokenizer(pack, monkeypatch):
    tokenizer, calls = build_tiny_tokenizer(), []
    get_vocab = tokenizer.get_vocab
    monkeypatch.setattr(tokenizer, "get_vocab", lambda: calls.append(1) or get_vocab())
    for _ in range(3):
        pack.inputs(tokenizer, PROMPTS)
    assert len(calls) == 1


def test_a_token_added_to_many_added_tokens_is_rejected(tmp_path):
    tokenizer = build_tiny_tokenizer()
    tokenizer.add_tokens([f"<unused{index}>" for index in range(1000)])
    pack = build_pack_for_tokenizer(tmp_path, tokenizer)
    pack.check_tokenizer(tokenizer)
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(InputError, match="added_tokens"):
        pack.check_tokenizer(tokenizer)


def test_commands_reject_a_tokenizer_that_loads_differently(synthetic_directory, tmp_path):
    project = Project(tmp_path)
    identity = find_model(str(synthetic_directory / "model"), None, project).identity
    manifest = build_pack_for_tokenizer(
        tmp_path, build_tiny_tokenizer(SWAPPED_WORDS), model=identity
    ).manifest
    with pytest.raises(InputError, match="vocabulary"):
        load_engine_for_pack(manifest, project, ModelSettings(id=identity.id))


def test_a_served_copy_may_have_other_decoding_settings_but_no_other_tokenizer(tmp_path):
    model, copy = build_tiny_model(), tmp_path / "copy"
    fields = {"grading": Grading("exact", "", [], 6), "end_tokens": END_TOKENS}
    pack = build_pack_for_tokenizer(tmp_path / "pack", build_tiny_tokenizer(), **fields)
    expected = pack.generate(model, build_tiny_tokenizer(), PROMPTS)
    model.generation_config.update(num_beams=3, eos_token_id=list(range(2, 40)))
    model.save_pretrained(copy)
    build_tiny_tokenizer().save_pretrained(copy)
    config = ServingConfig(model_folder=str(copy), dtype="float32")
    assert ServedModel(tmp_path / "pack", config).predict(PROMPTS) == expected
    build_tiny_tokenizer(SWAPPED_WORDS).save_pretrained(copy)
    with pytest.raises(InputError, match="vocabulary"):
        ServedModel(tmp_path / "pack", config)


def test_a_format_2_pack_is_checked_by_its_fingerprint_or_the_original_tokenizer(
    synthetic_directory, tmp_path
):
    original, copy = (
        shutil.copytree(synthetic_directory / "model", tmp_path / n) for n in ("model", "copy")
    )
    identity = find_model("model", None, Project(tmp_path)).identity
    manifest = make_pack(tmp_path / "pack", ARM, model=identity, format_version=2).manifest

    def check_copy():
        loaded_from = identity.with_directory(copy)
        tokenizer = load_tokenizer(loaded_from, tmp_path)
        check_loaded_tokenizer(manifest, tokenizer, loaded_from, tmp_path)

    build_tiny_tokenizer(SWAPPED_WORDS).save_pretrained(copy)
    with pytest.raises(InputError, match="vocabulary"):
        check_copy()
    resaved = build_tiny_tokenizer()
    resaved.pad_token = resaved.eos_token
    resaved.save_pretrained(copy)
    check_copy()
    original.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="does not record its tokenizer"):
        check_copy()
    shutil.copytree(tmp_path / "moved", copy, dirs_exist_ok=True)
    check_copy()


def test_a_format_2_pack_for_a_hub_model_is_checked_against_the_cached_tokenizer(
    synthetic_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    local = find_model(str(synthetic_directory / "model"), None, Project(tmp_path)).identity
    identity = replace(local, id="owner/tiny", revision="c" * 40)
    manifest = make_pack(tmp_path / "pack", ARM, model=identity, format_version=2).manifest
    build_tiny_tokenizer().save_pretrained(
        tmp_path / "hub/models--owner--tiny/snapshots" / ("c" * 40)
    )
    check_loaded_tokenizer(manifest, build_tiny_tokenizer(), local, tmp_path)
    with pytest.raises(InputError, match="vocabulary"):
        check_loaded_tokenizer(manifest, build_tiny_tokenizer(SWAPPED_WORDS), local, tmp_path)
