"""Updates the SAEs' training prompts, an output that DVC persists between runs."""

import shutil
from collections.abc import Collection

from corrsteer.pack.manifest import FORMAT_2_HASHED_PROMPT_KEYS
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.stage_inputs import PrepareInputs
from corrsteer.saes.schemas import SNAPSHOT, take_snapshot
from corrsteer.utils.io import hash_value, read_json, write_json
from corrsteer.utils.parquet import read_table, write_table


def update_snapshot(
    build: BuildArtifacts,
    inputs: PrepareInputs,
    fit_messages: list[str],
    anchor_prompts: list[str],
    source_messages: Collection[str],
) -> None:
    """Replace the snapshot if the task or the splits changed, or one of its rows was deleted.

    Added rows keep it: a row that they displace from the fit split is still in `source_messages`.
    """
    task_format = build.read_task_format()
    values = inputs.model_dump(include={"seed", "snapshot", "general_prompts"})
    values |= inputs.task.model_dump(include={"data", "parts", "where", "split", "group", "splits"})
    # Without the pinned date, which would retrain the SAEs of every existing project.
    prompt = {name: task_format.prompt.to_dict()[name] for name in FORMAT_2_HASHED_PROMPT_KEYS}
    key = {"key": hash_value([values, prompt, task_format.max_new_tokens])}
    path, key_path = build / "snapshot/prompts.parquet", build / "snapshot/key.json"
    current_messages = {*anchor_prompts, *source_messages}
    is_current = (
        path.is_file()
        and key_path.is_file()
        and read_json(key_path) == key
        and current_messages.issuperset(read_table(path, SNAPSHOT)["message"])
    )
    if not is_current:
        key_path.unlink(missing_ok=True)
        shutil.rmtree(path.parent, ignore_errors=True)  # Including a killed run's partial files.
        write_table(path, take_snapshot(fit_messages, anchor_prompts, inputs.snapshot), SNAPSHOT)
        write_json(key_path, key)
