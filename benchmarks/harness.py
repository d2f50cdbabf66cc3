"""The unsteered ARC-Easy score, from the engine and from lm-evaluation-harness.

Both get the same rendered prompts and the same dtype. Each grades its own completions.
"""

import argparse
import json
from pathlib import Path

import disable_telemetry  # noqa: F401
from datasets import Dataset, DatasetDict
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from pipeline_utils import SHARED_DATA

from corrsteer.config.loading import parse_pack
from corrsteer.data.examples import load_examples
from corrsteer.data.task_data import TaskData
from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.loading import load_engine
from corrsteer.evaluation.answers import TEST
from corrsteer.evaluation.runner import evaluate_interventions
from corrsteer.models.identity import find_model
from corrsteer.project import Project


def run_harness(model, dtype, prompts, answers):
    rows = Dataset.from_dict({"prompt": prompts, "answer": answers})
    task = {
        "task": "arc_easy_letters",
        "custom_dataset": lambda **_: DatasetDict(test=rows),
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "answer",
        "generation_kwargs": {"max_gen_toks": 1, "do_sample": False, "until": []},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [r"\s"]}],
    }
    results = simple_evaluate(HFLM(model, dtype=dtype, device="cpu", batch_size=8), tasks=[task])
    samples = sorted(results["samples"][task["task"]], key=lambda sample: sample["doc_id"])
    return [sample["exact_match"] for sample in samples]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=str(SHARED_DATA / "arc-easy"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--examples", type=int, default=200)
    arguments, root = parser.parse_args(), Path.cwd()
    model = {"id": arguments.model, "dtype": arguments.dtype}
    task = {"benchmark": "arc-easy", "data": arguments.data}
    pack = parse_pack("arc", {"model": model, "task": task}, root)
    examples = load_examples(pack.task, root, seed=0)
    test = examples.split("test").head(arguments.examples)
    engine = load_engine(
        find_model(arguments.model, None, Project(root)).identity, root, pack.model
    )
    task_format = TaskFormat.from_task(pack.task, engine.tokenizer, examples.labels)
    datasets = {TEST: TaskData(root, task_format, {"test": test}).get_dataset("test")}
    engine_scores = evaluate_interventions(engine, datasets, {}).answers["score"]
    prompts = [task_format.prompt.render(engine.tokenizer, message) for message in test["message"]]
    del engine
    harness_scores = run_harness(arguments.model, arguments.dtype, prompts, list(test["answer"]))
    scores = {"engine": engine_scores.mean(), "harness": sum(harness_scores) / len(harness_scores)}
    print(
        json.dumps(
            vars(arguments)
            | scores
            | {"graded_alike": int((engine_scores == harness_scores).sum())}
        )
    )


if __name__ == "__main__":
    main()
