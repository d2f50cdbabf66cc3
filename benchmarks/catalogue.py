"""Every benchmark of the catalogue, from `prepare` to a verdict, small enough for a CPU.

Prints a line of JSON for each, for docs/results.md.
"""

import argparse
import json
from pathlib import Path

import disable_telemetry  # noqa: F401
import pandas as pd
from pipeline_utils import (
    SHARED_DATA,
    open_project_directory,
    run_stages,
    summarize_build,
    update_settings,
)

from corrsteer.data.benchmark_catalog import list_benchmark_names
from corrsteer.data.general_prompts import BUNDLED_PROMPTS
from corrsteer.models.identity import find_model
from corrsteer.project import Project
from corrsteer.scaffold.pack_config import InitOptions
from corrsteer.scaffold.project import create_project

PACK = "benchmark"
SITE_COUNT, GENERAL_PROMPT_COUNT = 6, 240
REDUCED_SETTINGS = {
    "general_prompts.data": "general.csv",
    "saes.snapshot": {"fit_prompts": 64, "general_prompts": 32},
    "tune": {"search_steps": 32, "refit_steps": 6, "anchor_weights": [6, 20], "samples": 4},
    "tune.memory_gib": 6,
    "calibrate.scales": [0.3, 1],
}


def run_benchmark(arguments, benchmark, root):
    options = InitOptions(
        str(arguments.data),
        benchmark=benchmark,
        model=arguments.model,
        name=PACK,
        limit=arguments.limit,
    )
    create_project(root, options)
    project = Project(root)
    pd.read_csv(BUNDLED_PROMPTS).sample(GENERAL_PROMPT_COUNT, random_state=0).to_csv(
        root / "general.csv"
    )
    layer_count = find_model(arguments.model, None, project).identity.layers
    layers = [layer_count * (site + 1) // (SITE_COUNT + 1) for site in range(SITE_COUNT)]
    update_settings(project, PACK, REDUCED_SETTINGS | {"saes.layers": layers})
    seconds = run_stages(project, PACK)
    run = {"benchmark": benchmark, "model": arguments.model, "limit": arguments.limit}
    print(json.dumps(run | summarize_build(project, PACK) | {"seconds": seconds}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="+", choices=list_benchmark_names())
    parser.add_argument(
        "--data", type=Path, default=SHARED_DATA, help="one directory per benchmark"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--limit", type=int, default=250)
    arguments = parser.parse_args()
    for benchmark in arguments.benchmarks:
        with open_project_directory() as root:
            run_benchmark(arguments, benchmark, root)


if __name__ == "__main__":
    main()
