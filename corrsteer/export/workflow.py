"""The export workflow: validates the arguments, runs the gate and writes the file."""

from pathlib import Path
from typing import Any, NamedTuple

from corrsteer import load_pack
from corrsteer.errors import InputError
from corrsteer.export.evaluation import ExportEvaluation, evaluate_export
from corrsteer.export.gguf import filter_exportable_vectors, is_control_vector, write_control_vector
from corrsteer.pack.references import resolve_pack_directory
from corrsteer.project import Project


class ExportResult(NamedTuple):
    pack_name: str
    evaluation: ExportEvaluation | None  # None for a pack directory
    output_path: Path | None  # None if the gate refused

    def to_json(self) -> dict[str, Any]:
        verdict = self.evaluation.to_json() if self.evaluation else {"passed": None}
        output = str(self.output_path) if self.output_path else None
        return verdict | {"name": self.pack_name, "output": output}


def export_pack(reference: str, output_path: Path, force: bool = False) -> ExportResult:
    """Write a llama.cpp control vector if it passes the gate, or if `force` is set."""
    if output_path.is_dir() or (output_path.exists() and not is_control_vector(output_path)):
        raise InputError(
            f"{output_path} is something other than an earlier export. Name a new file."
        )
    is_directory = resolve_pack_directory(reference) is not None
    if is_directory and not force:
        raise InputError(
            f"{reference} is a pack directory, which has no examples to evaluate the export on. "
            "Name a version, or pass --force to export it without the gate."
        )
    evaluation = None if is_directory else evaluate_export(Project.current(), reference)
    pack = evaluation.pack if evaluation else load_pack(reference)
    if evaluation and not evaluation.verdict.passed and not force:
        return ExportResult(pack.manifest.name, evaluation, None)
    vectors = filter_exportable_vectors(pack.scaled_vectors())
    write_control_vector(output_path, pack.manifest, vectors)
    return ExportResult(pack.manifest.name, evaluation, output_path)
