"""Describes one version or pack directory. Imports no torch."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from corrsteer.evaluation.summary import Summary
from corrsteer.pack.manifest import Manifest, read_manifest
from corrsteer.pack.references import resolve_pack_directory
from corrsteer.pack.schemas import read_features
from corrsteer.project import Project

if TYPE_CHECKING:
    from corrsteer.promotion.gate_result import GateResult
    from corrsteer.registry.versions import Version


@dataclass(frozen=True)
class PackDescription:
    """What `corrsteer show` prints. A pack directory has only `manifest` and `features`."""

    manifest: Manifest
    features: pd.DataFrame
    version: Version | None = None
    summary: Summary | None = None
    gate_result: GateResult | None = None
    notices: list[str] = field(default_factory=list)
    example_texts: dict[str, str] = field(default_factory=dict)  # by id

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.manifest.name,
            "version": self.version and self.version.number,
            "aliases": self.version.aliases if self.version else [],
            "variant": self.manifest.variant,
            "features": self.features.replace({math.nan: None}).to_dict("records"),
            "test": None,
            "set_aside": None,
            "gate": self.gate_result and self.gate_result.to_json(),
            "notices": self.notices,
            "pack": self.manifest.to_dict() | {"hash": self.manifest.hash},
        } | (self.summary.to_dict() if self.summary else {})


def describe_pack(reference: str) -> PackDescription:
    """Describe `reference`. Run the gate if the version has no recorded verdict."""
    if directory := resolve_pack_directory(reference):
        return PackDescription(read_manifest(directory), read_features(directory))
    # MLflow is slow to import, and a pack directory does not need it.
    from corrsteer.config.loading import find_pack_settings
    from corrsteer.promotion.gate_result import GateResult
    from corrsteer.promotion.gate_runner import run_gate_for_version
    from corrsteer.promotion.qualification import describe_qualification
    from corrsteer.promotion.report_sync import load_diagnostics
    from corrsteer.registry.client import open_store
    from corrsteer.registry.evidence import load_evidence
    from corrsteer.registry.references import resolve_version
    from corrsteer.registry.versions import open_pack_files

    with open_store() as store:
        version, project = resolve_version(store, reference), Project.find_nearest()
        with open_pack_files(store, version) as (directory, _):
            manifest, features = read_manifest(directory), read_features(directory)
        summary = load_evidence(store, version.evidence_run).summary
        gate_result = GateResult.from_version(version)
        if not gate_result and project and (settings := find_pack_settings(project, version.name)):
            gate_result = run_gate_for_version(project, settings, store, version)
        notices = describe_qualification(project, store, version).describe(str(version))
        diagnostics = load_diagnostics(store, version.run)
    texts = dict(diagnostics.texts.to_numpy()) if diagnostics else {}
    return PackDescription(manifest, features, version, summary, gate_result, notices, texts)
