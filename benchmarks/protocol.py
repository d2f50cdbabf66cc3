"""Times the paper's protocol on the engine against the hook baseline, in one run.

The three parts are collecting, pruning P, and evaluating four arms. The last line is JSON.
"""

import argparse
import json

import disable_telemetry  # noqa: F401
import numpy as np
from speed_comparison import SpeedComparison, add_arguments, measure_seconds

from corrsteer.engine.batching import UNSTEERED
from corrsteer.engine.inference import generate_token_ids
from corrsteer.features.selection import build_feature_filter, select_features
from corrsteer.methods.candidates import build_candidates_from_selection
from corrsteer.methods.model_selection import prune_features

SIZES = {"fit": 600, "validation": 200, "test": 500}
SEARCH_ROWS = 128
# The baseline repeats the same work for each pruning arm, so its time is extrapolated from these.
BASELINE_ARM_COUNT = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default="clinc", choices=["clinc", "bbq-ambiguous"])
    parser.add_argument("--share", type=float, default=1, help="of the 600 / 200 / 500 examples")
    add_arguments(parser)
    arguments = parser.parse_args()
    comparison = SpeedComparison.from_task(arguments.task, arguments)
    fit, validation, test = (
        comparison.examples.split(split).head(round(size * arguments.share))
        for split, size in SIZES.items()
    )
    comparison.baseline.find_best_batch_size(
        comparison.encode_prompts(comparison.examples.table.tail(SEARCH_ROWS))
    )

    def score_with_engine(split, arms):
        encode_prompts, new_tokens = (
            comparison.encode_prompts(split),
            comparison.task_format.max_new_tokens,
        )
        completions = generate_token_ids(
            comparison.engine, encode_prompts, new_tokens, arms, "Engine"
        )
        return np.array(
            [
                comparison.grade_completions(arm_completions, split)
                for arm_completions in completions
            ]
        )

    def score_with_baseline(split, arms):
        encode_prompts = comparison.encode_prompts(split)
        return np.array(
            [
                comparison.grade_completions(
                    comparison.baseline.generate_completions(encode_prompts, arm), split
                )
                for arm in arms
            ]
        )

    engine_seconds, baseline_seconds = {}, {}
    features, engine_seconds["collect"] = measure_seconds(lambda: comparison.collect_features(fit))
    _, baseline_seconds["collect"] = measure_seconds(lambda: comparison.collect_with_baseline(fit))

    # Both implementations use the same arms, so that they do the same work.
    selection = select_features(features, build_feature_filter([]))
    single, all_layers = build_candidates_from_selection(selection, features, comparison.saes)
    _, engine_seconds["prune P"] = measure_seconds(
        lambda: prune_features(all_layers, lambda a: score_with_engine(validation, a))
    )
    single_feature_arms = [
        UNSTEERED,
        *(candidate.build_arm() for candidate in all_layers.split_by_feature()),
    ]
    sample = single_feature_arms[:: max(1, len(single_feature_arms) // BASELINE_ARM_COUNT)][
        :BASELINE_ARM_COUNT
    ]
    _, seconds = measure_seconds(lambda: score_with_baseline(validation, sample))
    baseline_seconds["prune P"] = seconds * len(single_feature_arms) / len(sample)

    # The engine runs equal arms once, so an empty or repeated P would inflate the speedup.
    pruned = all_layers.select_features(list(range(0, len(all_layers.terms), 2)), "P")
    arms = [UNSTEERED, single.build_arm(), all_layers.build_arm(), pruned.build_arm()]
    engine_scores, engine_seconds["evaluate"] = measure_seconds(
        lambda: score_with_engine(test, arms)
    )
    baseline_scores, baseline_seconds["evaluate"] = measure_seconds(
        lambda: score_with_baseline(test, arms)
    )

    for part in engine_seconds:
        ratio = baseline_seconds[part] / engine_seconds[part]
        seconds = f"plain {baseline_seconds[part]:6.1f} s   engine {engine_seconds[part]:5.1f} s"
        print(f"{part:<9} {seconds}   {ratio:5.1f} times")
    result = {
        "task": arguments.task,
        "examples": [len(fit), len(validation), len(test)],
        "speedup": round(sum(baseline_seconds.values()) / sum(engine_seconds.values()), 2),
        "parts": {
            part: round(baseline_seconds[part] / engine_seconds[part], 2) for part in engine_seconds
        },
        "seconds": {
            "plain": round(sum(baseline_seconds.values()), 2),
            "engine": round(sum(engine_seconds.values()), 2),
        },
        "equal_scores": float((engine_scores == baseline_scores).mean()),
        "plain_batch_size": comparison.baseline.batch_size,
        "dtype": str(comparison.engine.model.dtype),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
