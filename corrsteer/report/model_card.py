"""Renders a version's model card, and other Markdown with users' text escaped."""

import re
from collections.abc import Iterable, Sequence

from corrsteer.evaluation.summary import Summary
from corrsteer.pack.manifest import Manifest
from corrsteer.report.tables import build_arms_table, list_findings
from corrsteer.utils.console import escape_control_characters

# Characters that can start markup, a tag, an entity, a link or a table cell within a line.
MARKUP_PATTERN = re.compile(r"[\\`*_\[\]<>|&~$!]|(?<=\w):(?=//)|(?<=www)\.|@")
# MLflow's renderer ignores a backslash escape of these, so they become HTML entities.
ENTITY_CHARACTERS = "<>&$:@"


def escape_markdown(text: object) -> str:
    return MARKUP_PATTERN.sub(
        lambda match: f"&#{ord(match[0])};" if match[0] in ENTITY_CHARACTERS else f"\\{match[0]}",
        escape_control_characters(" ".join(str(text).split())),
    )


def render_markdown_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], gap: str = ""
) -> str:
    """Render an escaped table. `gap` follows each cell, for renderers without cell padding."""
    head, *body = ([escape_markdown(cell) + gap for cell in row] for row in (header, *rows))
    lines = [head, ["---"] * len(header), *body]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def render_model_card(manifest: Manifest, summary: Summary) -> str:
    test, drift, origin = summary.test, summary.drift, manifest.origin
    feature_count = next(arm.features for arm in summary.arms if arm.arm == manifest.variant)
    scope = "Elsewhere it changes some tokens, so steer only the requests that need it."
    if manifest.trigger:
        scope = "A prompt on which its trigger does not fire gets the unsteered model's output."
    elif manifest.task_only:
        scope = (
            "It was built for its task alone, with no anchor: do not leave it on for other prompts."
        )
    findings = "".join(f"\n\n{escape_markdown(line)}" for line in list_findings(summary))
    guards = "".join(
        f" Guard {escape_markdown(name)}: {result.unsteered:.1%} to {result.steered:.1%}."
        for name, result in summary.guards.items()
    )
    return f"""\
**{test.steered:.1%} right, from {test.unsteered:.1%} unsteered**, \
on {test.n:,} test examples: {test.fixed:g} fixed, {test.broken:g} broken.

A steering pack for {escape_markdown(manifest.model.id)}: variant {manifest.variant}, \
{feature_count} features at {len(manifest.sites)} sites. \
The gate's verdict is in the version's `gate` tag.

### Results

{render_markdown_table(*build_arms_table(summary), gap="&emsp;")}

*Kept* is the share of general prompts whose first token stays the same. The pack keeps \
{drift.reply:.1%} of the tokens in their replies.{guards}{findings}

### Use

```python
pack = corrsteer.load_pack("models:/{manifest.name}@champion")
answers = pack.generate(model, tokenizer, prompts)
```

The figures hold for greedy replies in the pack's own prompt format. {scope}

### Origin

Fitted on {escape_markdown(origin["data"])} (SHA-256 `{origin["data_hash"][:12]}`) by CorrSteer \
{origin["corrsteer"]}. Pack hash `{manifest.hash[:12]}`.
"""
