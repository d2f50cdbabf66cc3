"""Times the CLI on the demo: a cold refit, cached refits, the study, and each quick command.

Prints a line of JSON for each measurement.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import disable_telemetry  # noqa: F401
import pandas as pd
from pipeline_utils import open_project_directory

SCRIPTS = sysconfig.get_path("scripts")
BARE_TYPER = "import typer\napp = typer.Typer()\napp.command()(lambda name='': None)\napp()"
QUICK_COMMANDS = [
    "--help",
    "list",
    "show routing/1",
    "preview",
    "check routing/1",
    "report routing/1",
]


def run_command(root, command, **environment):
    """Return the elapsed seconds and the output of `command`."""
    path = os.pathsep.join([SCRIPTS, os.environ["PATH"]])
    start = time.perf_counter()
    process = subprocess.run(
        command.split() if isinstance(command, str) else command,
        cwd=root,
        env=os.environ | {"PATH": path} | environment,
        capture_output=True,
        text=True,
    )
    # `check` exits with 1 when the gate rejects the version.
    assert process.returncode == 0 or (process.returncode == 1 and "check" in command), (
        process.stderr
    )
    return time.perf_counter() - start, process.stdout + process.stderr


def print_result(name, seconds, **metrics):
    print(json.dumps({"what": name, "seconds": round(seconds, 2), **metrics}), flush=True)


def parse_stage_seconds(output):
    return {stage: int(seconds) for stage, seconds in re.findall(r"(\w+) took (\d+) s", output)}


def measure_quick_commands(root):
    def measure_median(command):
        return statistics.median(run_command(root, command)[0] for _ in range(3))

    print_result(
        "a bare Typer program's --help",
        measure_median([sys.executable, "-c", BARE_TYPER, "--help"]),
    )
    for command in (f"corrsteer {arguments}" for arguments in QUICK_COMMANDS):
        imports = run_command(root, command, PYTHONPROFILEIMPORTTIME="1")[1]
        print_result(
            command,
            measure_median(command),
            imports_torch=bool(re.search(r"\|\s+torch$", imports, re.M)),
        )


def measure_added_rows(root):
    """Time `generate` after adding 10% more rows: existing messages with one more word."""
    path = root / "data/support_messages.csv"
    rows = pd.read_csv(path)
    added = rows.sample(frac=0.1, random_state=0)
    pd.concat([rows, added.assign(message=added["message"] + " Thanks.")]).to_csv(path, index=False)
    seconds, output = run_command(root, "dvc repro generate@routing")
    answered, reused = re.search(r"(\d+) fit examples to answer, (\d+) reused", output).groups()
    ran = re.findall(r"Running stage '(\w+)@", output)
    print_result(
        "generate after a tenth more rows",
        seconds,
        answered=int(answered),
        reused=int(reused),
        ran=ran,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--study", action="store_true", help="time the study too, without LoRA")
    parser.add_argument("--keep", type=Path, help="a new directory for the project")
    arguments = parser.parse_args()
    with open_project_directory(arguments.keep) as root:
        run_command(Path.cwd(), ["corrsteer", "init", str(root)])
        cold_seconds, output = run_command(root, "corrsteer refit")
        print_result("cold refit", cold_seconds, stages=parse_stage_seconds(output))
        seconds, output = run_command(root, "corrsteer refit")
        print_result(
            "refit, nothing changed",
            seconds,
            of_cold=round(seconds / cold_seconds, 3),
            stages=parse_stage_seconds(output),
        )
        print_result("dvc repro, nothing changed", run_command(root, "dvc repro")[0])
        measure_quick_commands(root)
        print_result(
            "corrsteer generate", run_command(root, "corrsteer generate routing/1 Hello")[0]
        )
        if arguments.study:
            seconds, _ = run_command(root, "corrsteer study routing --skip finetuning")
            print_result("study", seconds, of_cold=round(seconds / cold_seconds, 2))
        measure_added_rows(root)


if __name__ == "__main__":
    main()
