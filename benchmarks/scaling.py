"""Time and peak memory of `generate` and `accumulate`, at ten times the examples or the features.

Each size runs in a separate process, timed after its imports. The last line is JSON. Linux only:
other systems count a process's peak in other units.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import disable_telemetry  # noqa: F401
import pandas as pd
from pipeline_utils import CLINC, open_project_directory, run_stages, update_settings
from speed_comparison import MODEL, build_untrained_sae, measure_seconds

from corrsteer.models.identity import find_model
from corrsteer.models.sites import Site
from corrsteer.project import Project
from corrsteer.scaffold.pack_config import InitOptions
from corrsteer.scaffold.project import create_project

PACK = "rows"
SITES = (Site(10), Site(20))
# Rows, and features per layer.
SIZES = {"small": (700, 13107), "examples": (7000, 13107), "features": (700, 131072)}
MEASURED_STAGES = ("generate", "accumulate")


def measure_stages(project):
    for stage in MEASURED_STAGES:
        import_module(f"corrsteer.pipeline.stages.{stage}")
    _, seconds = measure_seconds(lambda: run_stages(project, PACK, MEASURED_STAGES))
    # Not ru_maxrss, which a child inherits from its parent.
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return {"seconds": round(seconds, 1), "peak_mib": int(status["VmHWM"].split()[0]) // 1024}


def run_size(root, data, rows, features):
    pd.read_csv(data).head(rows).to_csv(root / "rows.csv", index=False)
    project = Project(root)
    width = find_model(MODEL, None, project).identity.width
    for site in SITES:
        build_untrained_sae(site, width, features).save_model(root / f"saes/{site.layer}")
    create_project(
        root, InitOptions(str(root / "rows.csv"), "text", "topic", saes=str(root / "saes"))
    )
    unchecked = {
        "min_variance_explained": None,
        "snapshot": {"fit_prompts": 8, "general_prompts": 8},
    }
    update_settings(project, PACK, {f"saes.{key}": value for key, value in unchecked.items()})
    run_stages(project, PACK, ("resolve", "prepare", "saes"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure_stages, project).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=CLINC, help="columns: text, topic")
    data, results = parser.parse_args().data, {}
    for name, size in SIZES.items():
        with open_project_directory() as root:
            results[name] = run_size(root, data, *size)
        results[name]["times"] = round(results[name]["seconds"] / results["small"]["seconds"], 1)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
