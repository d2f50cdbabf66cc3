"""Builds packs with the default settings and compares them with LoRA, for docs/results.md.

`pack`, `lora` and `few-shot` write graded replies to OUTPUT/TASK-SEED, and `table` pairs them.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import disable_telemetry  # noqa: F401
import pandas as pd
from lora_reference import train_reference
from pipeline_utils import SHARED_DATA, run_stages, summarize_build, update_settings
from tasks import PACK, TASKS, create_task_project, load_unused_rows

from corrsteer.engine.batching import UNSTEERED
from corrsteer.engine.inference import generate_texts
from corrsteer.engine.loading import load_engine
from corrsteer.evaluation.answers import TEST, build_answer_table
from corrsteer.evaluation.results import Evidence, compute_metrics_with_intervals
from corrsteer.evaluation.statistics import compute_mean_recall
from corrsteer.evaluation.triggers import compute_firing_rate
from corrsteer.features.table import FEATURES
from corrsteer.methods.candidates import read_candidates
from corrsteer.methods.dynamic.trainer import get_first_block
from corrsteer.methods.few_shot import generate_few_shot_replies, select_shots
from corrsteer.methods.triggers import build_template_trigger
from corrsteer.pack.pack import Pack
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.stage_inputs import TuneInputs
from corrsteer.pipeline.stages.evaluate import MAX_FEW_SHOT_ROWS
from corrsteer.project import Project
from corrsteer.utils.parquet import build_empty_table, write_table

FURTHER = "further"


def create_engine(build):
    inputs = TuneInputs.read_from(build / "inputs")
    return load_engine(inputs.identity, build.project.root, inputs.model)


def answer_rows(build, engine, arm, name, benchmarks):
    """Return the graded replies of `arm` on each of `benchmarks`: TEST or FURTHER."""
    test, task_format, grader = build.task_data.get_dataset("test")
    tables = []
    for benchmark in benchmarks:
        rows = test if benchmark == TEST else load_unused_rows(build)[1]
        messages, token_limit = list(rows["message"]), task_format.max_new_tokens
        (texts,) = generate_texts(engine, task_format.prompt, messages, token_limit, [arm], name)
        tables.append(build_answer_table(rows, {name: texts}, grader, benchmark))
    return pd.concat(tables)


def answer_with_few_shot(build):
    """Run the evaluation's few-shot control alone, for a task with reference answers."""
    (test, task_format, grader), engine = build.task_data.get_dataset("test"), create_engine(build)
    shots = select_shots(engine, build.task_data.get_dataset("fit"))
    messages = list(test["message"][:MAX_FEW_SHOT_ROWS])
    texts = generate_few_shot_replies(engine, task_format, shots, messages, engine.context_length)
    return build_answer_table(test, {"few-shot": texts}, grader)


def build_whole_pack(build, benchmarks):
    seconds = run_stages(build.project, PACK)
    print(json.dumps(summarize_build(build.project, PACK) | {"seconds": seconds}), flush=True)
    answers = Evidence.load(build / "evidence").pack_answers
    if FURTHER not in benchmarks:
        return answers
    arm = Pack.load(build / "pack").get_intervention()
    return pd.concat([answers, answer_rows(build, create_engine(build), arm, "pack", [FURTHER])])


def build_only_d(build, benchmarks, sae_project):
    """Fit the D of a default build, without the other variants, the controls and unused SAEs."""
    inputs, task_format = TuneInputs.read_from(build / "inputs"), build.read_task_format()
    assert inputs.trigger == "template" and not inputs.anchored_guards, "D has one candidate"
    layers = range(get_first_block(inputs, task_format), inputs.identity.layers)
    update_settings(build.project, PACK, {"saes.layers": list(layers)})
    write_table(build / "features.parquet", build_empty_table(FEATURES), FEATURES)
    if sae_project:
        source = BuildArtifacts(Project(sae_project), PACK) / "saes"
        shutil.copytree(source, build / "saes", dirs_exist_ok=True)
    stages = ["resolve", "tune"] if sae_project else ["resolve", "saes", "tune"]
    seconds = run_stages(build.project, PACK, stages)
    (candidate,), engine = read_candidates(build / "tuned.parquet"), create_engine(build)
    trigger, data = build_template_trigger(task_format.prompt, engine.tokenizer), build.task_data
    prompts = {
        TEST: task_format.prompt.encode(engine.tokenizer, list(data.splits["test"]["message"])),
        "general": data.encode_general_prompts(engine.tokenizer, "judge"),
    }
    rates = {name: compute_firing_rate(engine, trigger, rows) for name, rows in prompts.items()}
    print(json.dumps({"fires_on": rates, "seconds": seconds}), flush=True)
    return answer_rows(build, engine, candidate.build_arm(), "pack", benchmarks)


def print_comparison(root):
    """Print the pack's score on each set of rows, and its paired difference from LoRA's."""
    pack = pd.read_parquet(root / "pack.parquet")
    lora = pd.read_parquet(path) if (path := root / "lora.parquet").exists() else pack.head(0)
    has_labels = BuildArtifacts(Project(root), PACK).read_task_format().grading.labels
    for benchmark, rows in pack.groupby("benchmark"):
        # A JSON reply scores the fraction of its fields. Only whole answers count here.
        rows, reference = (
            table.assign(score=(table["score"] == 1).astype(float))
            for table in (rows, lora[lora["benchmark"] == benchmark])
        )
        line = f"{root.name}, {benchmark}, {len(rows):,} rows: pack {rows['score'].mean():.1%}"
        if has_labels:
            line += f", mean recall {compute_mean_recall(rows)[0]:.1%}"
        if len(reference):
            metrics = compute_metrics_with_intervals(reference, rows)
            gain, low, high = (100 * metrics[key] for key in ("gain", "gain_low", "gain_high"))
            line += f"; LoRA {metrics['unsteered']:.1%} on {metrics['n']:,}"
            line += f", difference {gain:+.1f} ({low:+.1f} to {high:+.1f})"
        if benchmark == TEST and (path := root / "few-shot.parquet").exists():
            few_shot = pd.read_parquet(path)
            line += f"; few-shot {(few_shot['score'] == 1).mean():.1%} on {len(few_shot):,}"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["pack", "lora", "few-shot", "table"])
    parser.add_argument("output", type=Path)
    parser.add_argument("--task", choices=TASKS, default="topics")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=SHARED_DATA, help="clinc/, snips/, ...")
    parser.add_argument("--model", help="by default, the demo's")
    parser.add_argument("--only-d", action="store_true", help=build_only_d.__doc__)
    parser.add_argument("--saes-from", type=Path, help="with --only-d, reuse this project's SAEs")
    parser.add_argument("--further", action="store_true", help="also answer 2,000 unused rows")
    arguments = parser.parse_args()
    if arguments.step == "table":
        for path in sorted(arguments.output.glob("*/pack.parquet")):
            print_comparison(path.parent)
        return
    root, start = arguments.output.resolve() / f"{arguments.task}-{arguments.seed}", time.time()
    if not (root / "params.yaml").exists():
        create_task_project(arguments.task, arguments.data, root, arguments.model, arguments.seed)
    build, benchmarks = BuildArtifacts(Project(root), PACK), [TEST, *[FURTHER] * arguments.further]
    run_stages(build.project, PACK, ["resolve", "prepare"])
    if arguments.step == "lora":
        answers = answer_rows(build, train_reference(build), UNSTEERED, "LoRA", benchmarks)
    elif arguments.step == "few-shot":
        answers = answer_with_few_shot(build)
    elif arguments.only_d:
        answers = build_only_d(build, benchmarks, arguments.saes_from)
    else:
        answers = build_whole_pack(build, benchmarks)
    answers.to_parquet(root / f"{arguments.step}.parquet")
    print(f"{root.name}: {arguments.step} took {time.time() - start:.0f} s")


if __name__ == "__main__":
    main()
