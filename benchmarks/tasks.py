"""The tasks of docs/results.md: their rows, and the `init` options that create each project."""

from dataclasses import replace

import pandas as pd
from pipeline_utils import update_settings

from corrsteer.config.loading import load_pack_settings
from corrsteer.data.examples import load_examples
from corrsteer.data.splits import SPLITS, exclude_overlapping_examples
from corrsteer.project import Project
from corrsteer.scaffold.pack_config import InitOptions
from corrsteer.scaffold.project import create_project

PACK = "task"
ROW_COUNT = 1300
FURTHER_ROW_COUNT = 2000
DEVELOPMENT_ROW_COUNT = 600


def select_intents(rows):
    """Select the first two intents of each topic, in alphabetical order."""
    names = rows.drop_duplicates("intent").sort_values("intent").groupby("topic").head(2)
    return rows[rows["intent"].isin(names["intent"])]


def select_skewed_topics(rows):
    """Select rows so that 90% are about banking."""
    is_banking = rows["topic"] == "banking"
    others = rows[~is_banking].sample(is_banking.sum() // 9, random_state=0)
    return pd.concat([rows[is_banking], others])


TASKS = {
    "topics": InitOptions("clinc/topics.csv", "text", "topic", limit=ROW_COUNT),
    "intents": InitOptions("clinc/topics.csv", "text", "intent", limit=ROW_COUNT),
    "skewed": InitOptions("clinc/topics.csv", "text", "topic", limit=ROW_COUNT),
    "playlists": InitOptions("snips/playlists.csv", "request", "playlist", limit=ROW_COUNT),
    "weather": InitOptions("snips/weather.jsonl", "request", "slots", limit=ROW_COUNT),
    "demo": InitOptions(),
    "harmbench": InitOptions("harmbench", benchmark="harmbench"),
}
ROW_FILTERS = {"intents": select_intents, "skewed": select_skewed_topics}


def create_task_project(task, data_directory, root, model, seed):
    """Run `init` for `task` in `root`, with `seed` for the splits."""
    options = TASKS[task]
    data = options.data and data_directory / options.data
    root.mkdir(parents=True, exist_ok=True)
    if task in ROW_FILTERS:
        ROW_FILTERS[task](pd.read_csv(data)).to_csv(data := root / "rows.csv", index=False)
    create_project(root, replace(options, data=data and str(data), model=model, name=PACK))
    update_settings(Project(root), PACK, {"seed": seed})


def load_unused_rows(build):
    """Return the rows outside the build's sample, in two disjoint parts: (development, further).

    Defaults were chosen on the development rows. The further rows are a second test set.
    """
    task = load_pack_settings(build.project, build.name).task
    rows = load_examples(task.model_copy(update={"sample": 1.0}), build.project.root, 0).table
    used = pd.concat(map(build.read_examples, SPLITS))
    unused = exclude_overlapping_examples(used, rows).sort_values("id")
    development = unused.tail(DEVELOPMENT_ROW_COUNT)
    return development, exclude_overlapping_examples(development, unused).head(FURTHER_ROW_COUNT)
