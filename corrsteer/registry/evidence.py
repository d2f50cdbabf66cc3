"""Loads a run's evidence. Separate from `versions`, so that serving does not import pandas."""

from corrsteer.errors import CorrSteerError
from corrsteer.evaluation.results import SUMMARY_FILE, TABLES, Evidence
from corrsteer.registry.client import RegistryClient
from corrsteer.registry.errors import MissingArtifactError
from corrsteer.registry.runs import MISSING_ARTIFACT_ADVICE, download_artifacts

EVIDENCE_ARTIFACTS = "evidence"
EVIDENCE_FILES = (SUMMARY_FILE, *(f"{name}.parquet" for name in TABLES))


def load_evidence(store: RegistryClient, run: str) -> Evidence:
    with download_artifacts(store, run, EVIDENCE_ARTIFACTS, EVIDENCE_FILES) as directory:
        try:
            return Evidence.load(directory)
        except (CorrSteerError, ValueError, OSError) as error:
            raise MissingArtifactError(
                f"The evidence of the MLflow run {run} is corrupt: {error}\n"
                + MISSING_ARTIFACT_ADVICE
            ) from error
