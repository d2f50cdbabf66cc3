import json

import pytest
import torch
import transformers as hf

from corrsteer.engine.engine import Engine
from corrsteer.errors import InputError
from corrsteer.models.context_length import get_context_length, get_rope_limit, read_text_config
from corrsteer.models.identity import find_model
from corrsteer.models.sites import Site
from corrsteer.pack.manifest import Grading
from corrsteer.project import Project
from tests.packs import make_pack
from tests.tiny_models import LLAMA_LIKE, build_random_arm, build_tiny_tokenizer, generate_reference

LIMIT, REPLY_LENGTH = 16, 4
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
ORIGINAL = {"original_max_position_embeddings": LIMIT}
# As in config.json, with the old key (rope_scaling) and the new one (rope_parameters).
CONFIGS = {
    "phi3": {"model_type": "phi3", "rope_scaling": {"type": "longrope", **FACTORS}, **ORIGINAL},
    "phi3-yarn": {"model_type": "phi3", "rope_scaling": {"type": "yarn", **FACTORS}, **ORIGINAL},
    "longrope": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "longrope", **FACTORS, **ORIGINAL},
    },
    "dynamic": {
        "model_type": "llama",
        "rope_scaling": {"rope_type": "dynamic", "factor": 8.0},
        "max_position_embeddings": LIMIT,
    },
}
ARM = build_random_arm([Site(1)])


def build_model(name):
    torch.manual_seed(0)
    config = json.loads(json.dumps(LLAMA_LIKE | CONFIGS[name]))
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**config)).eval()


@pytest.mark.parametrize("name", CONFIGS)
def test_the_context_ends_where_the_rotary_factors_change(name, tmp_path):
    model = build_model(name)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_LIKE | CONFIGS[name]))
    assert find_model(".", None, Project(tmp_path)).context_length == LIMIT
    assert get_context_length(read_text_config(model)) == LIMIT
    ids = torch.arange(4, 5 + LIMIT)[None]
    short, at_limit, past = (model(ids[:, :n]).logits[0, :8] for n in (8, LIMIT, LIMIT + 1))
    assert torch.allclose(short, at_limit, atol=1e-4) and not torch.allclose(short, past, atol=1e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_engine_equals_generate_up_to_the_limit_and_rejects_more(name):
    model = build_model(name)
    engine = Engine(model, build_tiny_tokenizer())
    prompts = [[1, 7, 8], list(range(4, 4 + LIMIT - REPLY_LENGTH))]
    (batch,) = engine.generate(prompts, REPLY_LENGTH, [ARM])
    expected = [generate_reference(model, prompts[row], REPLY_LENGTH, ARM)[0] for row in batch.rows]
    assert batch.tokens[0] == expected
    too_long = REPLY_LENGTH + 1
    for run in (
        lambda: list(engine.generate(prompts, too_long)),
        lambda: list(engine.sample(prompts, too_long, 2, seed=0)),
        lambda: engine.score(engine.prefill(prompts, (), too_long), [[5], [5] * too_long]),
        lambda: next(engine.map_batches([[5] * LIMIT], 1, 1, lambda *_: None)),
    ):
        with pytest.raises(InputError, match=f"original context of {LIMIT} tokens"):
            run()


def test_pack_generate_rejects_a_prompt_that_would_change_its_batch(tmp_path):
    pack = make_pack(tmp_path, ARM, "phi3", grading=Grading("exact", "", [], REPLY_LENGTH))
    model, tokenizer = build_model("phi3"), build_tiny_tokenizer()
    longest = "w1 " * (LIMIT - REPLY_LENGTH - 1)  # After the start token.
    alone = pack.generate(model, tokenizer, "w2 w3")
    assert pack.generate(model, tokenizer, ["w2 w3", longest])[:1] == alone
    with pytest.raises(InputError, match="A prompt of 13 tokens and a reply of up to 4"):
        pack.generate(model, tokenizer, ["w2 w3", longest + "w1"])
    with pytest.raises(InputError, match="a reply of up to 5"):
        pack.generate(model, tokenizer, longest, max_new_tokens=5)


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({"rope_type": "yarn", "factor": 4.0, **ORIGINAL}, None),
        ({"rope_type": "llama3", "factor": 4.0, **ORIGINAL}, None),
        ({"sliding_attention": None, "full_attention": {"rope_type": "longrope", **ORIGINAL}}, 16),
    ],
)
def test_static_rope_types_have_no_limit_and_one_layer_type_sets_it(rope, expected):
    assert get_rope_limit({"max_position_embeddings": 64, "rope_parameters": rope}) == expected
