"""The `init` and `preview` commands."""

import json
import select
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from corrsteer.cli.output import JsonOption, format_command, print_json, print_lines, print_stderr
from corrsteer.methods.base import load_methods
from corrsteer.project import Project

# Without a timeout, the question would block a script that runs in a terminal.
QUESTION_TIMEOUT_SECONDS = 30


def init_project(
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    data: Annotated[
        str | None, typer.Option("--data", help="Your examples: a file, a directory or a Hub id.")
    ] = None,
    prompt_column: Annotated[
        str | None, typer.Option("--prompt-column", help="The input column.")
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option("--prompt", help="A template with `{column}` fields. By default, inferred."),
    ] = None,
    answer_column: Annotated[
        str | None, typer.Option("--answer-column", help="The column of expected answers.")
    ] = None,
    grader: Annotated[
        str | None,
        typer.Option(
            "--grader", help="A built-in grader, or module:function. By default, inferred."
        ),
    ] = None,
    pattern: Annotated[str | None, typer.Option("--pattern", help="For --grader regex.")] = None,
    sheet: Annotated[str | None, typer.Option("--sheet", help="The sheet of a workbook.")] = None,
    benchmark: Annotated[
        str | None,
        typer.Option("--benchmark", help="A name from the catalog, or your own YAML file."),
    ] = None,
    paper: Annotated[
        str | None,
        typer.Option("--paper", help="gemma-2-2b or llama-3.1-8b: the paper's eight packs."),
    ] = None,
    model: Annotated[str | None, typer.Option("--model", help="A Hub id or a directory.")] = None,
    saes: Annotated[
        str | None, typer.Option("--saes", help="A sae-lens release or a directory.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", help="By default, named after the data.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option("--limit", min=1, help="Use this many of the rows.")
    ] = None,
    variants: Annotated[
        str | None, typer.Option("--variants", help=f"A subset of {','.join(load_methods())}.")
    ] = None,
    copy_data: Annotated[
        bool | None,
        typer.Option(
            "--copy-data/--no-copy-data",
            help="Copy data from outside DIR into it. By default, asked on a terminal.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Create a project that is ready for `refit`. With no options, create the demo."""
    from corrsteer.scaffold.pack_config import InitOptions
    from corrsteer.scaffold.project import create_project

    options = InitOptions(
        data=data,
        prompt_column=prompt_column,
        answer_column=answer_column,
        grader=grader,
        pattern=pattern,
        sheet=sheet,
        benchmark=benchmark,
        paper=paper,
        model=model,
        saes=saes,
        name=name,
        limit=limit,
        variants=variants,
        prompt=prompt,
    )

    def confirm_copy(paths: list[Path]) -> bool:
        if copy_data is not None:
            return copy_data
        return not as_json and sys.stdin.isatty() and sys.stdout.isatty() and _ask_to_copy(paths)

    notes: list[str] = []
    packs = create_project(directory, options, notes.append, confirm_copy)
    if as_json:
        print_stderr(*notes)
        settings = {name: pack.model_dump(mode="json") for name, pack in packs.items()}
        first_name = next(iter(packs))
        print_json(
            {
                "folder": str(directory),
                "name": first_name,
                "settings": settings[first_name],
                "packs": settings,
                "notes": notes,
            }
        )
        return
    print_lines(f"Made {directory}.")
    for name, pack in packs.items():
        labels = f" with {len(pack.task.labels)} labels" if pack.task.labels else ""
        source = pack.saes.release or pack.saes.folder or "trained at the first refit"
        print_lines(f"Pack {name}: grader {pack.task.grader}{labels}; SAEs: {source}.")
        print_lines(*(f"  Guard {guard}, from {task.data}." for guard, task in pack.guards.items()))
    print_lines(*(f"- {note}" for note in notes))
    command = format_command("corrsteer refit", directory.resolve())
    print_lines(f"Next: cd {shlex.quote(str(directory))} && {command}")


def _ask_to_copy(paths: list[Path]) -> bool:
    print_lines(
        f"Outside the project, so a clone could not read it: {', '.join(map(str, paths))}",
        "After a copy, refits read the copy, and not the original.",
    )
    question = f"Copy it into the project? [y/N, N after {QUESTION_TIMEOUT_SECONDS} s] "
    print(question, end="", flush=True)
    if not select.select([sys.stdin], [], [], QUESTION_TIMEOUT_SECONDS)[0]:
        print_lines("")
        return False
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def preview_pack(
    pack: Annotated[str | None, typer.Argument(help="Required if there are several packs.")] = None,
    set_aside: Annotated[
        bool, typer.Option("--set-aside", help="List every row that was set aside, with its line.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check a pack's data, and show its splits, labels, prompts and memory. Loads no weights."""
    from corrsteer.data.answers import format_answers
    from corrsteer.data.row_errors import describe_set_aside_row
    from corrsteer.workflows.preview import build_preview

    result = build_preview(Project.current(), pack)
    if as_json:
        print_json(result.to_json())
        return
    preview, task = result.preview, result.settings.task
    examples, labels, memory = preview.data.task.examples, preview.labels, preview.memory_gib
    split_sizes = ", ".join(f"{count:,} {split}" for split, count in examples.counts.items())
    print_lines(f"{result.name}: {split_sizes}", *examples.list_notices())
    if labels:
        print_lines("Labels: " + ", ".join(f"{label} ({count})" for label, count in labels.items()))
    for guard, row_count in preview.guards.items():
        print_lines(f"Guard {guard}: judged on {row_count:,} rows")
        print_lines(*(f"  {line}" for line in preview.data.guards[guard].examples.list_notices()))
    if set_aside:
        print_lines("", *map(describe_set_aside_row, preview.list_set_aside_rows()))
        return
    if examples.set_aside:
        print_lines("Add --set-aside to list every such row.")
    for example in preview.sample_examples:
        answers = format_answers(example["answer"], json.dumps(example["answers"][1:]))
        if not (task.answer or example["answer"]):
            answers = f"whatever {task.grader} accepts"
        prompt_lines = (f"  | {line}" for line in example["prompt"].split("\n"))
        print_lines("", *prompt_lines, f"  right answer: {answers}")
    print_lines(
        "",
        f"Memory for {result.settings.model.id}: about {memory['bfloat16']} GiB in bfloat16, "
        f"{memory['float32']} GiB in float32.",
    )
