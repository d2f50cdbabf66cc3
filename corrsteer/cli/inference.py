"""The `generate` and `evaluate` commands."""

from typing import TYPE_CHECKING, Annotated

import typer

from corrsteer.cli.output import (
    JsonOption,
    ReferenceArgument,
    print_json,
    print_lines,
    print_stderr,
)

if TYPE_CHECKING:
    from corrsteer.evaluation.statistics import Comparison

ScaleOption = Annotated[
    float, typer.Option("--scale", help="1 is the evaluated strength, 0 is unsteered.")
]


def generate_completion(
    reference: ReferenceArgument,
    prompt: Annotated[str, typer.Argument(help="The text for the pack's prompt template.")],
    scale: ScaleOption = 1.0,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also print the unsteered output.")
    ] = False,
    raw: Annotated[bool, typer.Option("--raw", help="PROMPT is the whole message.")] = False,
    max_new_tokens: Annotated[
        int | None, typer.Option("--max-new-tokens", min=1, help="By default, as evaluated.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Generate the steered model's completion of one prompt."""
    from corrsteer.workflows.inference import generate_replies

    replies = generate_replies(
        reference, prompt, scale=scale, compare=compare, raw=raw, max_new_tokens=max_new_tokens
    )
    if as_json:
        print_json(replies)
    else:
        print_lines(
            *(f"{name + ':':<11}{text}" if compare else text for name, text in replies.items())
        )
    if compare and scale and len(set(replies.values())) == 1:
        print_stderr(
            "The pack left this reply as it was. It changes a token only where it outweighs the "
            "model's own choice; `corrsteer show` counts the answers that it changed."
        )


def evaluate_pack(
    reference: ReferenceArgument,
    data: Annotated[
        str, typer.Option("--data", help="A file, a directory or a Hub id. Every row is used.")
    ],
    prompt_column: Annotated[
        str | None, typer.Option("--prompt-column", help="If it differs from the pack's.")
    ] = None,
    answer_column: Annotated[
        str | None, typer.Option("--answer-column", help="If it differs from the pack's.")
    ] = None,
    scale: ScaleOption = 1.0,
    as_json: JsonOption = False,
) -> None:
    """Compare a pack with the unsteered model on other examples."""
    from corrsteer.workflows.inference import evaluate_on_data

    result = evaluate_on_data(
        reference, data, prompt_column=prompt_column, answer_column=answer_column, scale=scale
    )
    if as_json:
        print_json(result.to_json())
        return
    if result.unseen:
        prefix = "On rows that are new to the pack: " if result.seen_count else ""
        print_lines(prefix + _format_comparison(result.unseen))
    if result.seen_count:
        print_lines(
            f"The pack was fitted or chosen on {result.seen_count:,} of these rows, which "
            f"flatter it. With them: {_format_comparison(result.overall)}"
        )


def _format_comparison(result: Comparison) -> str:
    return (
        f"{result.steered:.1%} right, from {result.unsteered:.1%} unsteered, on "
        f"{result.n:,} examples: {result.fixed:g} fixed, {result.broken:g} broken, "
        f"p = {result.p:.2g}."
    )
