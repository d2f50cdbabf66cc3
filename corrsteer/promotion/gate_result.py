"""The gate's verdict and the inputs that it depends on, as stored with a version."""

import json
from dataclasses import dataclass
from typing import Any, Self

from corrsteer.gate.rules import RuleResult, Verdict
from corrsteer.registry.versions import Version

VERDICT_TAG = "corrsteer.verdict"


@dataclass(frozen=True)
class GateResult:
    verdict: Verdict
    attempt: int
    # The cache key: the verdict is reused while the fields below are unchanged.
    thresholds: dict[str, Any]
    evidence_run: str
    champion: int | None
    test_hash: str
    test_size: int
    # Hashes of the remaining inputs, for the version and its champion. Empty prevents reuse.
    inputs_hash: str
    champion_inputs_hash: str

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.verdict.passed,
            "reasons": self.verdict.reasons,
            "checks": [
                {"rule": c.rule, "passed": c.passed, "found": c.found, "advice": c.advice}
                for c in self.verdict.checks
            ],
            "attempt": self.attempt,
            "thresholds": self.thresholds,
            "evidence_run": self.evidence_run,
            "champion": self.champion,
            "test_hash": self.test_hash,
            "test_size": self.test_size,
            "inputs_hash": self.inputs_hash,
            "champion_inputs_hash": self.champion_inputs_hash,
        }

    @classmethod
    def from_version(cls, version: Version) -> Self | None:
        """Return the stored result, or None if there is none for the version's latest evidence."""
        content = json.loads(version.tags.get(VERDICT_TAG, "null"))
        if content is None or content["evidence_run"] != version.evidence_run:
            return None
        checks = [
            RuleResult(c["rule"], c["passed"], c["found"], c["advice"]) for c in content["checks"]
        ]
        return cls(
            Verdict(checks),
            content["attempt"],
            content["thresholds"],
            content["evidence_run"],
            content["champion"],
            content["test_hash"],
            content["test_size"],
            content.get("inputs_hash", ""),
            content.get("champion_inputs_hash", ""),
        )
