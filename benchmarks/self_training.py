"""A default pack for a task that has no reference answers, only a function as its grader."""

import argparse
import json
import shutil
from pathlib import Path

import disable_telemetry  # noqa: F401
from pipeline_utils import (
    SHARED_DATA,
    open_project_directory,
    run_stages,
    summarize_build,
    update_settings,
)

from corrsteer.project import Project
from corrsteer.scaffold.pack_config import InitOptions
from corrsteer.scaffold.project import create_project

PACK = "own"
JSON_PROMPT = 'Reply with a JSON object with the keys "topic" and "urgent" for this request: {text}'


def create_json_project(root, data, model):
    rows, grader = str(data / "clinc/topics.csv"), "ticket_grader:grade"
    create_project(
        root, InitOptions(rows, "text", grader=grader, model=model, name=PACK, limit=400)
    )
    shutil.copy(Path(__file__).with_name("ticket_grader.py"), root)
    update_settings(Project(root), PACK, {"task.prompt": JSON_PROMPT})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED_DATA, help="the parent of clinc/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keep", type=Path, help="a new directory for the project")
    arguments = parser.parse_args()
    with open_project_directory(arguments.keep) as root:
        create_json_project(root, arguments.data, arguments.model)
        seconds = run_stages(Project(root), PACK)
        run = {"model": arguments.model, "seconds": seconds}
        print(json.dumps(run | summarize_build(Project(root), PACK)))


if __name__ == "__main__":
    main()
