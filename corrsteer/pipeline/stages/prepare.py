"""Reads and validates the user's data, and writes the splits. Loads no model weights."""

from corrsteer.data.examples import EXAMPLES
from corrsteer.data.general_prompts import GENERAL_PROMPTS, filter_prompts
from corrsteer.data.splits import SPLITS
from corrsteer.graders.registry import load_grader
from corrsteer.models.pretrained import load_tokenizer
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.caches import remove_stale_caches
from corrsteer.pipeline.prepared_data import prepare_data
from corrsteer.pipeline.snapshot import update_snapshot
from corrsteer.pipeline.stage_inputs import PrepareInputs
from corrsteer.utils.console import print_status
from corrsteer.utils.io import write_json
from corrsteer.utils.parquet import write_table


def run_stage(build: BuildArtifacts) -> None:
    inputs = PrepareInputs.read_from(build / "inputs")
    data = prepare_data(build.project, inputs, load_tokenizer(inputs.identity, build.project.root))
    examples = data.task.examples
    for line in examples.list_notices():
        print_status(f"{inputs.task.data}: {line}")
    for task_format in data.task_formats:
        load_grader(task_format.grading, build.project.root)  # Fails now if it cannot be loaded.

    write_json(build / "examples/format.json", data.task.task_format.to_dict())
    for split in SPLITS:
        write_table(build / f"examples/{split}.parquet", examples.split(split), EXAMPLES)
    for name, guard in data.guards.items():
        for line in guard.examples.list_notices():
            print_status(f"{inputs.guards[name].data}: {line}")
        write_json(build / f"guards/{name}/format.json", guard.task_format.to_dict())
        write_table(build / f"guards/{name}/examples.parquet", data.guard_rows[name], EXAMPLES)
    write_table(build / "guards/unsafe_prompts.parquet", data.unsafe_prompts, EXAMPLES)
    write_json(build / "guards/names.json", list(inputs.guards))
    write_table(build / "examples/general.parquet", data.general_prompts, GENERAL_PROMPTS)

    fit_messages = list(examples.split("fit")["message"])
    anchor_prompts = filter_prompts(data.general_prompts, "anchor")
    update_snapshot(build, inputs, fit_messages, anchor_prompts, examples.source_messages)
    remove_stale_caches(build)

    write_json(build / "examples/new_labels.json", examples.new_labels)
    # Sorted, so that reordering the rows of a file changes no evidence.
    write_json(build / "examples/set_aside.json", dict(sorted(examples.set_aside.items())))
    build.write_metrics("prepare", examples.counts | {"set_aside": len(examples.set_aside_rows)})
