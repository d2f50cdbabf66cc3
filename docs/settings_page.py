"""Writes settings.md from the settings' own declarations, and commands.md beside it.

`make format` runs it.
"""

import json
from pathlib import Path

from pydantic import BaseModel

from corrsteer.config.schema import PackSettings, ScheduleSettings
from corrsteer.data.settings import GuardSettings, SourcePartition

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
<!-- Written by settings_page.py. Edit the settings' docstrings, then run `make format`. -->
# Settings

Each pack has these under `packs.NAME` in `params.yaml`. A key that is not listed here is an error.
"""


def sections(model, path=""):
    rows, inner = [], []
    for name, field in model.model_fields.items():
        kind = ScheduleSettings if name == "schedule" else field.annotation
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            inner += sections(kind, f"{path}.{name}".lstrip("."))
        else:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            rows.append(f"| `{name}` | {default} | {field.description} |")
    heading = f"## `{path}`" if path else "## The pack"
    return ["\n".join([heading, "", "| setting | default | |", "|---|---|---|", *rows, ""]), *inner]


def page():
    anchor = GuardSettings.model_fields["anchor"].description
    guards = f"## `guards.NAME`\n\nAs `task`, and `anchor` (default `false`). {anchor}\n"
    return "\n".join(
        [INTRODUCTION, *sections(PackSettings), *sections(SourcePartition, "task.parts"), guards]
    )


if __name__ == "__main__":
    import commands_page

    PAGE.write_text(page(), encoding="utf-8")
    commands_page.PAGE.write_text(commands_page.page(), encoding="utf-8")
