"""Evaluates a pack as llama.cpp applies it: on every token, from the output of block 1 on."""

from dataclasses import dataclass, replace
from typing import Any

from corrsteer.config.definitions import Definitions
from corrsteer.config.grader_pinning import load_authorized_grader
from corrsteer.config.loading import load_pack_settings
from corrsteer.config.schema import PackSettings
from corrsteer.data.general_prompts import filter_prompts, load_general_prompts
from corrsteer.data.task_data import Dataset
from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.loading import load_engine_for_pack
from corrsteer.evaluation.answers import TEST
from corrsteer.evaluation.drift import DriftProbe
from corrsteer.evaluation.results import EvaluationResult, Evidence, comparison_to_dict
from corrsteer.evaluation.runner import evaluate_interventions
from corrsteer.export.gguf import filter_exportable_vectors
from corrsteer.gate.rules import Verdict, evaluate_rules
from corrsteer.pack.pack import Pack
from corrsteer.project import Project
from corrsteer.promotion.gate_runner import build_gate_inputs
from corrsteer.promotion.guards import find_guard_data_hashes, load_guard_datasets
from corrsteer.promotion.qualification import load_definitions
from corrsteer.registry.client import open_store
from corrsteer.registry.downloads import get_cached_pack
from corrsteer.registry.evidence import load_evidence
from corrsteer.registry.references import resolve_version
from corrsteer.registry.versions import Version


@dataclass(frozen=True)
class ExportEvaluation:
    version: Version
    pack: Pack
    results: dict[str, EvaluationResult]  # "judged": as registered; "exported": as in llama.cpp
    verdict: Verdict

    @property
    def omitted_site_count(self) -> int:
        return len(self.pack.vectors) - len(filter_exportable_vectors(self.pack.vectors))

    def to_json(self) -> dict[str, Any]:
        arm = self.pack.manifest.variant
        metrics = {
            name: comparison_to_dict(result.compare(arm))
            | {"kept": result.get_token_agreement(arm).to_dict()}
            for name, result in self.results.items()
        }
        return metrics | {
            "passed": self.verdict.passed,
            "reasons": self.verdict.reasons,
            "sites_left_out": self.omitted_site_count,
        }


def evaluate_export(project: Project, reference: str) -> ExportEvaluation:
    with open_store(project) as store:
        version = resolve_version(store, reference)
        settings = load_pack_settings(project, version.name)
        pack = Pack.load(get_cached_pack(store, version))
        evidence = load_evidence(store, version.evidence_run)
        measured = load_definitions(store, version.evidence_run)
        exported = _evaluate_exported_vectors(project, settings, pack, evidence, measured)
        inputs = build_gate_inputs(settings, store, version, evidence, pack.manifest, exported)
    results = {"judged": evidence.result, "exported": exported}
    return ExportEvaluation(version, pack, results, evaluate_rules(inputs, settings.gate))


def _evaluate_exported_vectors(
    project: Project, settings: PackSettings, pack: Pack, evidence: Evidence, measured: Definitions
) -> EvaluationResult:
    """Evaluate on the version's test examples, and the project's guards and general prompts."""
    manifest, arm = pack.manifest, filter_exportable_vectors(pack.scaled_vectors())
    if manifest.positions == "all" and len(arm) == len(pack.vectors) and not settings.guards:
        return evidence.result
    grader = load_authorized_grader(project, settings, manifest.grading)
    engine = load_engine_for_pack(replace(manifest, positions="all"), project, settings.model)
    datasets = {TEST: Dataset(evidence.examples, TaskFormat.from_manifest(manifest), grader)}
    hashes = find_guard_data_hashes(project, settings, manifest.name, measured)
    datasets |= load_guard_datasets(project, settings, settings.guards, engine, evidence, hashes)
    prompts = filter_prompts(load_general_prompts(settings.general_prompts, project.root), "judge")
    token_ids = manifest.prompt.build_off_task_format().encode(engine.tokenizer, prompts)
    name, probe = manifest.variant, DriftProbe(engine, token_ids)
    return evaluate_interventions(
        engine, datasets, {name: arm}, primary_arm=name, drift_probe=probe
    )
