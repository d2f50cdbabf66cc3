"""The paper's protocol on a GPU, with random weights at the size of a real model and its SAEs.

Needs only torch and transformers. The hook baseline is timed on a sample of each part, and scaled
by the number of rows. The last line is JSON.
"""

import argparse
import json
import sys
import time
from functools import reduce
from pathlib import Path

import numpy as np
import torch
import transformers as hf

sys.path.insert(0, str(Path(__file__).parents[1]))

from hook_baseline import HookBaseline

from corrsteer.engine.batching import UNSTEERED
from corrsteer.engine.engine import Engine
from corrsteer.engine.inference import generate_token_ids
from corrsteer.features.collection import ActivationCollector, PoolingConfig
from corrsteer.features.statistics import FeatureStatistics
from corrsteer.models.devices import resolve_device, resolve_dtype
from corrsteer.models.sites import Site

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
# Eager attention has Gemma's soft cap in every version. With tied embeddings a random model
# would only repeat its last token; untied, the arithmetic is the same.
GEMMA = {"attn_implementation": "eager", "tie_word_embeddings": False}
TINY = dict(zip(LLAMA_8B, (64, 128, 2, 4, 2, 512), strict=True))
# The model config and the SAE feature count. Gemma2Config's defaults are the 2B model's.
SIZES = {
    "gemma-2-2b": (lambda: hf.Gemma2Config(**GEMMA), 16384),
    "llama-3.1-8b": (lambda: hf.LlamaConfig(**LLAMA_8B), 32768),
    "tiny": (lambda: hf.LlamaConfig(**TINY), 256),
}
ACTIVE_FEATURES = 80
STRENGTH = 0.1  # relative to the RMS of the middle layer's residual
SHARD_EXAMPLES = 256
BASELINE_SAMPLE_SIZE = 256


class RandomSae:
    """A JumpReLU encoder in float32, on which about ACTIVE_FEATURES fire."""

    def __init__(self, hidden_size, feature_count, device):
        self.weights = torch.randn(hidden_size, feature_count, device=device)
        self.threshold = torch.special.ndtri(
            torch.tensor(1 - ACTIVE_FEATURES / feature_count)
        ).item()

    def encode(self, residuals):
        pre_activations = torch.nn.functional.normalize(residuals.float(), dim=-1) @ self.weights
        return pre_activations * (pre_activations > self.threshold)


def grade_completions(completions):
    return [float(completion[0] % 2) for completion in completions]


def collect_statistics(engine, saes, prompts):
    shards = []
    for start in range(0, len(prompts), SHARD_EXAMPLES):
        collector = ActivationCollector(saes, [PoolingConfig()])
        for batch in engine.generate(prompts[start : start + SHARD_EXAMPLES], 1, record=list(saes)):
            collector.add(
                batch, grade_completions(batch.tokens[0]), [start + row for row in batch.rows]
            )
        shards.append(collector.compute_statistics()[PoolingConfig()])
    return {
        site: reduce(FeatureStatistics.merge, (shard[site] for shard in shards)) for site in saes
    }


def measure_seconds(work):
    start = time.perf_counter()
    result = work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return result, time.perf_counter() - start


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="gemma-2-2b")
    parser.add_argument("--rows", type=int, nargs=3, default=[4000, 444, 14000], metavar="N")
    parser.add_argument("--prompt-tokens", type=int, default=200)
    return parser.parse_args()


def main():
    arguments, device = parse_arguments(), resolve_device()
    make_config, feature_count = SIZES[arguments.size]
    config = make_config()
    torch.manual_seed(0)
    with device:
        model = hf.AutoModelForCausalLM.from_config(config, dtype=resolve_dtype(device)).eval()
    hidden_size, sites = (
        config.hidden_size,
        [Site(layer) for layer in range(config.num_hidden_layers)],
    )
    saes = {site: RandomSae(hidden_size, feature_count, device) for site in sites}
    # Only their first token is shared, which is the worst case for the engine.
    tokens = arguments.prompt_tokens
    fit, validation, test = (
        [[2, *row] for row in torch.randint(3, config.vocab_size, (rows, tokens - 1)).tolist()]
        for rows in arguments.rows
    )
    with torch.no_grad():
        states = model(
            torch.tensor(test[:1], device=device), output_hidden_states=True
        ).hidden_states
    size = STRENGTH * states[len(sites) // 2][0, -1].float().square().mean().sqrt().item()
    all_layers = {site: size * torch.randn(hidden_size) for site in sites}
    single_site_arms = [UNSTEERED, *({site: vector} for site, vector in all_layers.items())]
    test_arms = [UNSTEERED, single_site_arms[1], all_layers, dict(list(all_layers.items())[::2])]

    baseline, sample = HookBaseline(model, 1, [0]), test[:BASELINE_SAMPLE_SIZE]
    baseline.find_best_batch_size(sample)
    _, collect_seconds = measure_seconds(
        lambda: baseline.collect_statistics(
            sample, lambda completions, _: grade_completions(completions), saes
        )
    )
    expected, generate_seconds = measure_seconds(
        lambda: baseline.generate_completions(sample, all_layers)
    )
    baseline_seconds = {
        "collect": collect_seconds * len(fit) / len(sample),
        "prune P": generate_seconds * len(single_site_arms) * len(validation) / len(sample),
        "evaluate": generate_seconds * len(test_arms) * len(test) / len(sample),
    }

    engine = Engine(model, None)
    parts = {
        "collect": measure_seconds(lambda: collect_statistics(engine, saes, fit)),
        "prune P": measure_seconds(
            lambda: generate_token_ids(engine, validation, 1, single_site_arms, "Pruning")
        ),
        "evaluate": measure_seconds(
            lambda: generate_token_ids(engine, test, 1, test_arms, "Evaluating")
        ),
    }
    engine_seconds = {name: seconds for name, (_, seconds) in parts.items()}
    unsteered, _, steered, _ = parts["evaluate"][0]
    on_gpu = device.type == "cuda"
    result = vars(arguments) | {
        "device": torch.cuda.get_device_name() if on_gpu else str(device),
        "attention": model.config._attn_implementation,
        "seconds": round(sum(engine_seconds.values()), 1),
        "speedup": round(sum(baseline_seconds.values()) / sum(engine_seconds.values()), 2),
        "engine": {name: round(seconds, 1) for name, seconds in engine_seconds.items()},
        "plain": {name: round(seconds, 1) for name, seconds in baseline_seconds.items()},
        "plain_batch_size": baseline.batch_size,
        "steered_tokens_equal_to_plain": np.equal(steered[: len(sample)], expected).mean(),
        "tokens_that_steering_changes": np.not_equal(steered, unsteered).mean(),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1) if on_gpu else None,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
