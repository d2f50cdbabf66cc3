"""Tiny random models and SAEs, and the reference implementation that the engine must match."""

import random
from contextlib import ExitStack, contextmanager

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

HIDDEN_SIZE, LAYER_COUNT, WINDOW = 32, 3, 6
LABELS = ["red", "green", "blue"]
WORDS = ["<pad>", "<s>", "</s>", "<unk>", "user", "assistant", ":", "colour", *LABELS, "dark"]
WORDS += [f"w{number}" for number in range(52)]
END_TOKENS = [2, *range(20, 25), 40, 50, 60]

COMMON = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA_LIKE = COMMON | {
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 64,
    "num_hidden_layers": LAYER_COUNT,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    # Large enough that a reply depends on the whole prompt.
    "initializer_range": 0.3,
}
MIXED_ATTENTION = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
UNTIED = {"tie_word_embeddings": False}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**LLAMA_LIKE),
    "mistral": lambda: hf.MistralConfig(**LLAMA_LIKE, sliding_window=WINDOW),
    "gemma2": lambda: hf.Gemma2Config(**LLAMA_LIKE, **MIXED_ATTENTION, **UNTIED),
    "gemma3": lambda: hf.Gemma3TextConfig(**LLAMA_LIKE, **MIXED_ATTENTION, **UNTIED),
    "qwen3": lambda: hf.Qwen3Config(**LLAMA_LIKE, **MIXED_ATTENTION, use_sliding_window=True),
    "gpt2": lambda: hf.GPT2Config(
        **COMMON, **UNTIED, n_embd=HIDDEN_SIZE, n_layer=LAYER_COUNT, n_head=4, initializer_range=0.3
    ),
}


def build_tiny_model(architecture="llama", seed=0):
    torch.manual_seed(seed)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[architecture]()).eval()
    model.generation_config.eos_token_id = END_TOKENS
    return model


def build_tiny_tokenizer(words=WORDS):
    backend = Tokenizer(
        models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
    )
    tokenizer.chat_template = (
        "<s>{% for m in messages %} {{ m.role }} {{ m.content }}{% endfor %} assistant "
    )
    return tokenizer


class AxisEncoder:
    """Feature i is the positive part of dimension i."""

    def encode(self, residuals):
        return residuals.relu()


def build_random_prompts(count, prefix=(1, 7, 8, 9), max_length=20, seed=0):
    generator = random.Random(seed)
    return [
        [*prefix, *generator.choices(range(4, len(WORDS)), k=generator.randint(1, max_length))]
        for _ in range(count)
    ]


def build_random_arm(sites, seed=0, strength=3.0):
    generator = torch.Generator().manual_seed(seed)
    return {site: strength * torch.randn(HIDDEN_SIZE, generator=generator) for site in sites}


def build_dynamic_tensors(sites, seed=0, feature_count=3):
    """Return the stored tensors of a random pack of variant D."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "mean": (HIDDEN_SIZE,),
        "reader": (HIDDEN_SIZE, feature_count),
        "bias": (feature_count,),
        "directions": (feature_count, HIDDEN_SIZE),
    }
    tensors = {f"{site}.norm": torch.tensor(2.0) for site in sites}
    for site in sites:
        for name, shape in shapes.items():
            size = 0.1 if name == "mean" else 0.6
            tensors[f"{site}.{name}"] = size * torch.randn(shape, generator=generator)
    return tensors


def build_dynamic_reference(tensors, sites, scale=1.0):
    """Return an arm for the reference hooks, by the formula in docs/pack-format.md."""

    def create_edit(site):
        def compute_addition(hidden):
            mean, norm, reader, bias, directions = (
                tensors[f"{site}.{name}"].to(hidden.device)
                for name in ("mean", "norm", "reader", "bias", "directions")
            )
            # The padding token's embedding is zero, and a random model can generate it.
            state = torch.nn.functional.normalize(hidden, dim=-1) - mean
            return scale * norm * (state @ reader + bias) @ directions

        return compute_addition

    return {site: create_edit(site) for site in sites}


@contextmanager
def register_reference_hooks(model, arm, record=(), positions=slice(-1, None)):
    """Adds the arm at each pass's last position. Yields each site's residuals there."""
    blocks = model.transformer.h if hasattr(model, "transformer") else model.model.layers
    recorded = {site: [] for site in record}

    def record_and_steer(site, hidden_states):
        if site in recorded:
            recorded[site].append(hidden_states[0, -1].clone())
        hidden_states = hidden_states.clone()
        if callable(edit := arm.get(site)):
            hidden_states[:, positions] += edit(hidden_states[:, positions].clone())
        elif edit is not None:
            hidden_states[:, positions] += edit.to(hidden_states.device)
        return hidden_states

    with ExitStack() as hooks:
        for site in {*arm, *record}:
            block = blocks[site.layer]
            if site.point == "resid_post":
                hook = block.register_forward_hook(
                    lambda _m, _a, out, s=site: record_and_steer(s, out)
                )
            else:
                hook = block.register_forward_pre_hook(
                    lambda _m, a, s=site: (record_and_steer(s, a[0]), *a[1:])
                )
            hooks.enter_context(hook)
        yield recorded


def generate_reference(model, prompt, max_new_tokens, arm, record=(), positions=slice(-1, None)):
    """One example through `generate` with plain hooks: its tokens, and each site's residuals."""
    with register_reference_hooks(model, arm, record, positions) as recorded:
        ids = torch.tensor([prompt], device=model.device)
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False
        )
    return output[0, len(prompt) :].tolist(), {
        site: torch.stack(rows) for site, rows in recorded.items()
    }
