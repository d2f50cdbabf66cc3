"""Counts the rows added since the last refit, and scores the champion on new test rows."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from corrsteer.config.schema import PackSettings
from corrsteer.data.splits import exclude_overlapping_examples
from corrsteer.errors import ModelNotFoundError
from corrsteer.evaluation.answers import filter_answers
from corrsteer.evaluation.results import EvaluationResult, Evidence
from corrsteer.evaluation.statistics import CONFIDENCE, Comparison, MeanScore, compute_decline_p
from corrsteer.models.identity import has_local_model_changed
from corrsteer.project import Project
from corrsteer.promotion.champion_evaluation import CHAMPION_ARM, ChampionEvaluator
from corrsteer.promotion.gate_result import GateResult
from corrsteer.promotion.qualification import find_promotion_run
from corrsteer.registry.client import RegistryClient
from corrsteer.registry.errors import MissingArtifactError
from corrsteer.registry.event_log import PromotionEventLog
from corrsteer.registry.evidence import load_evidence
from corrsteer.registry.versions import Version, get_champion, load_manifest

# A champion is stable while it retains this fraction of its score at promotion.
MIN_SCORE_RATIO = 0.95

ChampionTrend = Literal["harmful", "declined", "inconclusive", "stable"]


@dataclass(frozen=True)
class ChampionResult:
    """The champion on the test rows that were added since its promotion."""

    against_unsteered: Comparison
    score: MeanScore
    score_at_promotion: MeanScore

    @property
    def trend(self) -> ChampionTrend:
        if self.against_unsteered.gain < 0:
            return "harmful"
        if self.score.value >= MIN_SCORE_RATIO * self.score_at_promotion.value:
            return "stable"
        p = compute_decline_p(self.score_at_promotion, self.score, MIN_SCORE_RATIO)
        return "declined" if p <= 1 - CONFIDENCE else "inconclusive"


@dataclass(frozen=True)
class MonitoringResult:
    row_count: int
    new_row_count: int | None  # None if there is no earlier refit to compare with
    champion: int | None
    champion_result: ChampionResult | None

    @property
    def champion_on_new_rows(self) -> Comparison | None:
        return self.champion_result.against_unsteered if self.champion_result else None

    @property
    def champion_trend(self) -> ChampionTrend | None:
        return self.champion_result.trend if self.champion_result else None

    @property
    def champion_does_harm(self) -> bool:
        return self.champion_trend == "harmful"


def detect_changes(
    project: Project, settings: PackSettings, store: RegistryClient, version: Version
) -> MonitoringResult:
    """Call this before the gate runs on `version`, after which its rows no longer count as new."""
    attempts = PromotionEventLog(store, version.name).attempts
    evidence = load_evidence(store, version.evidence_run)
    ids, new_row_count = _collect_ids(evidence), None
    if GateResult.from_version(version):
        new_row_count = 0
    elif attempts:
        with suppress(MissingArtifactError):  # Its run may have been purged.
            new_row_count = len(ids - _collect_ids(load_evidence(store, attempts[-1].evidence_run)))
    if (champion := get_champion(store, version.name)) is None:
        return MonitoringResult(len(ids), new_row_count, None, None)

    at_promotion = load_evidence(store, find_promotion_run(store, champion)[0])
    added = exclude_overlapping_examples(at_promotion.seen, evidence.examples)
    added = added[~added["id"].isin(_collect_ids(at_promotion))]
    evaluator, answers, result = ChampionEvaluator(project, settings, store, champion), None, None
    # The gate reports a changed or missing model.
    if not has_local_model_changed(evaluator.manifest.model, project):
        with suppress(ModelNotFoundError):
            answers = evaluator.compute_answers(added, load_manifest(store, version).grading)
    if answers is not None:
        tables = filter_answers(answers, CHAMPION_ARM), at_promotion.pack_answers
        scores = (MeanScore.from_scores(table["score"], table["group"]) for table in tables)
        result = ChampionResult(EvaluationResult(answers).compare(CHAMPION_ARM), *scores)
    return MonitoringResult(len(ids), new_row_count, champion.number, result)


def _collect_ids(evidence: Evidence) -> set[str]:
    return {*evidence.examples["id"], *evidence.seen["id"]}
