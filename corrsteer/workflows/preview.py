"""Previews the data of one pack. Imports no torch."""

from dataclasses import dataclass
from typing import Any

from corrsteer.config.loading import list_pack_names, load_pack_settings
from corrsteer.config.schema import PackSettings
from corrsteer.errors import InputError
from corrsteer.project import Project
from corrsteer.scaffold.preview import Preview


@dataclass(frozen=True)
class PackPreview:
    name: str
    settings: PackSettings
    preview: Preview

    def to_json(self) -> dict[str, Any]:
        examples = self.preview.data.task.examples
        return {
            "name": self.name,
            "splits": examples.counts,
            "labels": list(self.preview.labels),
            "label_counts": self.preview.labels,
            "examples": self.preview.sample_examples,
            "set_aside": examples.set_aside,
            "set_aside_rows": self.preview.list_set_aside_rows(),
            "notices": examples.list_notices(),
            "guards": self.preview.guards,
            "memory_gib": self.preview.memory_gib,
        }


def build_preview(project: Project, name: str | None) -> PackPreview:
    """Preview the pack `name`, which may be None in a project with one pack."""
    names = list_pack_names(project)
    if name is None and len(names) > 1:
        raise InputError(f"Name one of the packs: {', '.join(names)}.")
    name = name or names[0]
    return PackPreview(name, load_pack_settings(project, name), Preview.from_project(project, name))
