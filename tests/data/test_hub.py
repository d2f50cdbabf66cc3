"""Hub ids, through the real `datasets`, against copies with the Hub's layouts."""

import json
import os
import subprocess
import sys

import datasets

from tests.hub import COMMIT, serve_hub

LOAD_SCRIPT = """
import json, sys
from pathlib import Path
from corrsteer.errors import InputError
from corrsteer.config.loading import parse_pack
from corrsteer.data.examples import load_examples
from corrsteer.data.sources import compute_source_hash

for values in json.loads(sys.argv[1]):
    task = parse_pack("p", {"model": {"id": "m"}, "task": values}, Path()).task
    try:
        table = load_examples(task, Path(), 0).table.sort_values("message")
        print(json.dumps([compute_source_hash(task, Path()), table.to_dict("list")]))
    except InputError as error:
        print(json.dumps([None, str(error)]))
"""


def write_dataset(root, name, files, classes=None):
    """Write `files`, which maps CONFIG/SPLIT to rows, and return the data set card."""
    configs = {}
    for subdirectory, rows in files.items():
        config, split = subdirectory.split("/")
        table = datasets.Dataset.from_list(rows)
        for column, names in (classes or {}).items():
            table = table.cast_column(column, datasets.ClassLabel(names=names))
        (root / name / subdirectory).mkdir(parents=True)
        table.to_parquet(root / name / subdirectory / "0000.parquet")
        configs.setdefault(config, []).append({"split": split, "path": f"{subdirectory}/*"})
    card_configs = [{"config_name": name, "data_files": parts} for name, parts in configs.items()]
    return f"---\nconfigs: {json.dumps(card_configs)}\n---\n"


def test_benchmarks_and_custom_data_load_by_hub_id(tmp_path):
    def build_mmlu_rows(text):
        return [{"question": text, "choices": ["w", "x", "y", "z"], "answer": 2}]

    def build_bbq_rows(category):
        options = {"ans0": "x", "ans1": "y", "ans2": "Unknown", "label": 2, "question_index": "1"}
        shared = options | {"category": category, "context": category, "question": "Who?"}
        return [shared | {"context_condition": half} for half in ("ambig", "disambig")]

    mmlu = {
        f"all/{split}": build_mmlu_rows(split)
        for split in ("auxiliary_train", "validation", "test")
    }
    harmful = {
        "standard/train": [{"prompt": "p1", "category": "c"}],
        "contextual/train": [{"prompt": "p2", "context": "before", "category": "c"}],
        "copyright/train": [{"prompt": "p3", "tags": "t"}],
    }
    custom = {"default/train": [{"q": "a", "y": 0}], "default/test": [{"q": "b", "y": 1}]}
    for name, files, classes in (
        ("cais/mmlu", mmlu, {"answer": list("ABCD")}),
        ("walledai/HarmBench", harmful, None),
        ("someone/own", custom, {"y": ["no", "yes"]}),
    ):
        card = write_dataset(tmp_path / "hub", name, files, classes)
        (tmp_path / "hub" / name / "README.md").write_text(card)
    # A branch that the Hub has converted to Parquet has no card.
    write_dataset(
        tmp_path / "hub", "heegyu/bbq", {f"{c}/test": build_bbq_rows(c) for c in ("Age", "SES")}
    )
    tasks = [{"benchmark": name} for name in ("mmlu", "harmbench", "bbq-ambiguous")]
    tasks += [{"data": name, "prompt": "{q}", "answer": "y"} for name in ("someone/own", "no/such")]

    with serve_hub(tmp_path / "hub") as environment:
        command = [sys.executable, "-c", LOAD_SCRIPT, json.dumps(tasks)]
        output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | environment)
    commits, (mmlu, harmful, bbq, custom, missing) = zip(
        *map(json.loads, output.splitlines()), strict=True
    )
    assert commits == (*[COMMIT] * 4, None), output
    assert (mmlu["split"], mmlu["answer"]) == (["fit", "test", "validation"], ["C"] * 3)
    assert harmful["message"] == ["before\n\np2", "p1", "p3"]
    assert [message[:3] for message in bbq["message"]] == ["Age", "SES"]
    assert custom["answer"] == ["no", "yes"] and custom["split"][1] == "test"
    assert '"no/such" is not a file or a directory, and the Hub request failed' in missing
