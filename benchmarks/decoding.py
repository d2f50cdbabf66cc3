"""Decoding speed with a pack of random tensors, against the unsteered model, in interleaved runs.

The last line is JSON. Steered runs include entering and leaving the block.
"""

import argparse
import json
import statistics
import time
from contextlib import nullcontext
from pathlib import Path

import disable_telemetry  # noqa: F401
import torch

from corrsteer.methods.dynamic.trainer import TEXT_DEPTH
from corrsteer.methods.settings import DynamicSettings
from corrsteer.methods.triggers import build_template_trigger
from corrsteer.models.identity import find_model
from corrsteer.models.loading import load_model
from corrsteer.models.pretrained import load_tokenizer
from corrsteer.models.sites import Site
from corrsteer.models.weight_signature import sample_weights
from corrsteer.pack.manifest import Grading, Manifest
from corrsteer.pack.pack import Pack
from corrsteer.project import Project
from corrsteer.prompts.formatting import PromptFormat
from corrsteer.steering.dynamic import DynamicIntervention, SiteParameters
from corrsteer.steering.interventions import to_intervention

FORMAT = PromptFormat("Continue: {text}", chat=False)


def build_random_pack(identity, model, variant, tokenizer):
    """Return T on every layer, or a default D for free text with a template trigger."""
    sites, width = list(map(Site, range(identity.layers))), identity.width
    if variant == "T":
        intervention = to_intervention({s: 0.01 * torch.randn(width) for s in sites}, "generation")
    else:
        count = DynamicSettings().features_per_site
        shapes = [(width,), (), (width, count), (count,), (count, width)]
        parameters = {
            site: SiteParameters(*(0.01 * torch.randn(shape) for shape in shapes))
            for site in sites[int(TEXT_DEPTH * identity.layers) :]
        }
        tensors = DynamicIntervention.flatten_parameters(parameters)
        intervention = DynamicIntervention(
            tensors, trigger=build_template_trigger(FORMAT, tokenizer)
        )
    fields = ("timing", variant, identity, [], 1.0, FORMAT, Grading("exact", None, [], 1), {})
    return Pack(Manifest(*fields, weights=sample_weights(model)), intervention, b"")


def measure_speed_ratios(model, pack, ids, tokens, pairs):
    """Return steered speed divided by unsteered speed, for each pair of runs."""
    options = {"max_new_tokens": tokens, "eos_token_id": None, "do_sample": False}

    def time_generation(steered):
        start = time.perf_counter()
        with pack.steer(model) if steered else nullcontext():
            model.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist()
        return time.perf_counter() - start

    ratios = []
    for pair in range(pairs + 1):
        # Alternate the order within a pair.
        seconds = {steered: time_generation(steered) for steered in (pair % 2 == 0, pair % 2 == 1)}
        ratios.append(seconds[False] / seconds[True])
    return ratios[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--variant", choices=["D", "T"], default="D")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--pairs", type=int, default=30)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    arguments = parser.parse_args()
    identity = find_model(arguments.model, None, Project(Path.cwd())).identity
    model, results = load_model(identity, Path.cwd()), {}
    tokenizer = load_tokenizer(identity, Path.cwd())
    pack = build_random_pack(identity, model, arguments.variant, tokenizer)
    for batch in arguments.batches:
        ids = pack.inputs(tokenizer, ["Once upon a time"] * batch)["input_ids"].to(model.device)
        ratios = measure_speed_ratios(model, pack, ids, arguments.tokens, arguments.pairs)
        low, median, high = statistics.quantiles(ratios, n=4)
        print(
            f"batch {batch}: {median:.1%} of the unsteered speed (quartiles {low:.1%}, {high:.1%})"
        )
        results[batch] = median
    print(json.dumps({"model": arguments.model, "speed_kept": results}))


if __name__ == "__main__":
    main()
