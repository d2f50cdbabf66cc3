"""Times activation collection where a shared prefix saves nothing. The last line is JSON.

`long`: unshared prompts, against this machine's peak matrix multiplication rate.
`uneven`: GSM8K's completions, against the hook baseline.
"""

import argparse
import json
import statistics

import disable_telemetry  # noqa: F401
import pandas as pd
import torch
from speed_comparison import SpeedComparison, add_arguments, measure_seconds
from torch.profiler import profile

from corrsteer.data.splits import compute_text_id
from corrsteer.models.hooks import find_decoder

PROMPT_TOKENS = 512
MATRIX_SIZES = (1024, 2048)


def measure_peak_flops(dtype, device):
    """Return the peak operations per second of a large square matrix multiplication."""
    rates = []
    for size in MATRIX_SIZES:
        matrix = torch.randn(size, size, dtype=dtype, device=device)
        times = [measure_seconds(lambda m=matrix: (m @ m.T)[0, 0].item())[1] for _ in range(15)]
        rates.append(2 * size**3 / statistics.median(times))
    return max(rates)


def measure_long_prompts(arguments):
    comparison = SpeedComparison.from_task("bbq-ambiguous", arguments)
    engine, model = comparison.engine, comparison.engine.model
    text = max((arguments.data / "wikitext-2").iterdir(), key=lambda path: path.stat().st_size)
    ids = engine.tokenizer.encode(text.read_text()[: 8 * PROMPT_TOKENS * arguments.rows])
    messages = engine.tokenizer.batch_decode(
        torch.tensor(ids).split(PROMPT_TOKENS)[: arguments.rows]
    )
    fit = pd.DataFrame({"message": messages, "answer": "A", "row": ""})
    fit["id"] = [compute_text_id([message]) for message in messages]
    lengths, config = list(map(len, comparison.encode_prompts(fit))), model.config
    weights = sum(w.numel() for w in find_decoder(model)[1].parameters() if w.ndim == 2)
    # Two products of causal attention: each is 2 · hidden_size · length² / 2 per layer.
    attention = 2 * config.num_hidden_layers * config.hidden_size * sum(n * n for n in lengths)
    operations = 2 * weights * sum(lengths) + attention

    with profile() as profiler:
        comparison.collect_features(fit.head(4))
    cpu_times = {event.key: event.self_cpu_time_total for event in profiler.key_averages()}
    initial_flops = measure_peak_flops(model.dtype, model.device)
    _, seconds = measure_seconds(lambda: comparison.collect_features(fit))
    peak_flops = max(initial_flops, measure_peak_flops(model.dtype, model.device))
    return {
        "tokens": sum(lengths),
        "seconds": round(seconds, 1),
        "limit_gflops": round(peak_flops / 1e9),
        "share_of_limit": round(operations / seconds / peak_flops, 3),
        "time_in": {
            name: round(cpu_times[name] / sum(cpu_times.values()), 2)
            for name in sorted(cpu_times, key=cpu_times.get, reverse=True)[:6]
        },
    }


def measure_uneven_completions(arguments):
    comparison = SpeedComparison.from_task("gsm8k", arguments)
    fit, seconds_by_size = comparison.examples.split("fit").head(arguments.rows), {}
    _, seconds = measure_seconds(lambda: comparison.collect_features(fit))
    for comparison.baseline.batch_size in arguments.batch_sizes:
        seconds_by_size[comparison.baseline.batch_size] = round(
            measure_seconds(lambda: comparison.collect_with_baseline(fit))[1], 1
        )
    return {
        "seconds": round(seconds, 1),
        "plain_seconds_by_batch_size": seconds_by_size,
        "speedup": round(min(seconds_by_size.values()) / seconds, 2),
    }


def main():
    cases = {"long": measure_long_prompts, "uneven": measure_uneven_completions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32, 64])
    add_arguments(parser)
    arguments = parser.parse_args()
    run = {"case": arguments.case, "model": arguments.model, "rows": arguments.rows}
    print(json.dumps(run | cases[arguments.case](arguments)))


if __name__ == "__main__":
    main()
