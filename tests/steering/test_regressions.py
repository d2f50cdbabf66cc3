"""One test for each bug that other steering and evaluation tools have released."""

import pytest
import torch
import transformers as hf
from sae_lens import SAE

from corrsteer.engine.engine import Engine
from corrsteer.engine.inference import generate_token_ids
from corrsteer.models.sites import Site
from corrsteer.prompts.formatting import PromptFormat
from corrsteer.saes.loading import load_sae
from tests.packs import make_pack
from tests.synthetic_model import build_axis_sae
from tests.tiny_models import (
    CONFIGS,
    END_TOKENS,
    HIDDEN_SIZE,
    build_random_arm,
    build_random_prompts,
    build_tiny_model,
    build_tiny_tokenizer,
    generate_reference,
    register_reference_hooks,
)

ARM = build_random_arm([Site(0), Site(1, "resid_pre"), Site(2)], strength=1.0)
TEXTS = [" ".join(f"w{n + k}" for k in range(n)) for n in range(1, 13)]
IDS = torch.tensor(build_random_prompts(1))


def generate_reference_texts(model, tokenizer):
    completions = [generate_reference(model, tokenizer.encode(text), 6, ARM)[0] for text in TEXTS]
    return [
        tokenizer.decode([t for t in completion if t not in END_TOKENS], skip_special_tokens=True)
        for completion in completions
    ]


def compute_steered_logits(model, directory, **options):
    with make_pack(directory, ARM, model.config.get_text_config().model_type).steer(
        model, **options
    ):
        return model(IDS).logits


def compute_reference_logits():
    with register_reference_hooks(model := build_tiny_model(), ARM):
        return model(IDS).logits


def test_left_padding_does_not_change_output_with_absolute_positions(tmp_path):
    model, tokenizer = build_tiny_model("gpt2"), build_tiny_tokenizer()
    pack = make_pack(tmp_path, ARM, "gpt2")
    assert pack.generate(model, tokenizer, TEXTS, max_new_tokens=6) == generate_reference_texts(
        model, tokenizer
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_padding_gives_no_nan_on_gemma_2(tmp_path, dtype):
    model, pack = build_tiny_model("gemma2").to(dtype), make_pack(tmp_path, ARM, "gemma2")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with pack.steer(model):
        output = model.generate(**pack.inputs(build_tiny_tokenizer(), TEXTS), **options)
    assert torch.stack(output.logits).isfinite().all()


def test_completions_do_not_depend_on_batch_size():
    engines = [
        Engine(build_tiny_model(), build_tiny_tokenizer(), tokens) for tokens in (1, 60, 4096)
    ]
    completions = [
        generate_token_ids(engine, build_random_prompts(30), 5, [{}, ARM], "") for engine in engines
    ]
    assert completions[0] == completions[1] == completions[2]


@pytest.mark.parametrize("chat", [True, False])
def test_prompt_has_exactly_one_bos_token(chat):
    (tokens,) = PromptFormat(opener="colour :", chat=chat).encode(build_tiny_tokenizer(), ["w1"])
    assert (tokens[0], tokens.count(1), tokens[-2:]) == (1, 1, [7, 6])


def test_every_end_token_ends_a_completion(tmp_path):
    model, tokenizer = build_tiny_model(), build_tiny_tokenizer()
    prompts = [tokenizer.encode(text) for text in TEXTS]
    (completions,) = generate_token_ids(Engine(model, tokenizer), prompts, 6, [ARM], "")
    assert len({completion[-1] for completion in completions} & set(END_TOKENS)) > 1
    assert not any(token in END_TOKENS for completion in completions for token in completion[:-1])
    pack = make_pack(tmp_path, ARM)
    assert pack.generate(model, tokenizer, TEXTS, max_new_tokens=6) == generate_reference_texts(
        model, tokenizer
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scale_zero_is_the_unsteered_model_bit_for_bit(tmp_path, dtype):
    model = build_tiny_model().to(dtype)
    compute_steered_logits(model, tmp_path)
    assert torch.equal(compute_steered_logits(model, tmp_path, scale=0), model(IDS).logits)


def test_steering_applies_under_torch_compile(tmp_path):
    torch._dynamo.reset()
    model = build_tiny_model()
    model.forward = torch.compile(model.forward, backend="eager")
    model(IDS)
    torch.testing.assert_close(compute_steered_logits(model, tmp_path), compute_reference_logits())


def test_layer_that_returns_a_tuple_is_steered(tmp_path):
    model = build_tiny_model()
    for block in model.model.layers:
        block.forward = lambda *args, original=block.forward, **kwargs: (
            original(*args, **kwargs),
            None,
        )
        block.register_forward_hook(lambda _block, _args, output: output[0])
    assert torch.equal(compute_steered_logits(model, tmp_path), compute_reference_logits())


def test_steering_preserves_modules_and_state_dict_keys(tmp_path):
    model = build_tiny_model()
    blocks, names = list(model.model.layers), list(model.state_dict())
    with make_pack(tmp_path, ARM).steer(model):
        model(IDS)
        assert list(model.model.layers) == blocks and list(model.state_dict()) == names
        assert type(model) is hf.LlamaForCausalLM and blocks[1].self_attn.layer_idx == 1


def test_vector_moves_to_the_device_of_its_layer(tmp_path):
    model, pack = build_tiny_model(), make_pack(tmp_path, ARM)
    output_devices = []
    # The meta device stands in for a second accelerator: a CPU vector cannot be added to it.
    last = model.model.layers[2]
    last.forward = lambda hidden_states, **_: hidden_states.to("meta")
    last.register_forward_hook(
        lambda _block, args, output: output_devices.append(output.device) or args[0]
    )
    with pack.steer(model):
        model(IDS)
    assert output_devices == [torch.device("meta")]


def test_vector_dtype_follows_hidden_states_in_a_quantized_model(tmp_path):
    model = build_tiny_model()
    for module in (model, *model.model.layers):
        packed = torch.nn.Parameter(torch.zeros(4, dtype=torch.int8), requires_grad=False)
        module._parameters = {"packed": packed, **module._parameters}
    assert torch.equal(compute_steered_logits(model, tmp_path), compute_reference_logits())


def test_gemma_3s_layers_are_found_under_its_language_model(tmp_path):
    # The same layer count as the text model, so that a search by length would be ambiguous.
    vision = hf.SiglipVisionConfig(
        hidden_size=HIDDEN_SIZE, num_hidden_layers=3, num_attention_heads=2, image_size=32
    )
    config = hf.Gemma3Config(
        text_config=CONFIGS["gemma3"](), vision_config=vision, mm_tokens_per_image=4
    )
    multimodal, text = hf.Gemma3ForConditionalGeneration(config).eval(), build_tiny_model("gemma3")
    multimodal.model.language_model.load_state_dict(text.model.state_dict())
    multimodal.lm_head = text.lm_head
    with register_reference_hooks(text, ARM):
        expected = text(IDS).logits
    torch.testing.assert_close(compute_steered_logits(multimodal, tmp_path), expected)


def test_sae_directions_include_the_activation_scaling_factor(tmp_path):
    sae, hidden_states = build_axis_sae(Site(0)), torch.randn(5, HIDDEN_SIZE)
    sae.fold_activation_norm_scaling_factor(7.0)
    sae.save_model(tmp_path)
    loaded = load_sae("", ".", tmp_path, torch.device("cpu"))
    reconstruction = loaded.encode(hidden_states) @ loaded.compute_directions(
        range(2 * HIDDEN_SIZE)
    )
    torch.testing.assert_close(reconstruction, SAE.load_from_disk(tmp_path)(hidden_states))
    torch.testing.assert_close(reconstruction, hidden_states)


def test_unused_block_warns(tmp_path):
    steered, other_model = build_tiny_model(), build_tiny_model()
    with pytest.warns(match="did not run the model"), make_pack(tmp_path, ARM).steer(steered):
        other_model.generate(IDS, max_new_tokens=1)
