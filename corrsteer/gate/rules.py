"""The gate: a pure function from evidence and thresholds to a verdict with reasons."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from corrsteer.evaluation.labels import LabelChange, find_harmed_labels
from corrsteer.evaluation.statistics import Comparison
from corrsteer.evaluation.summary import TokenAgreement
from corrsteer.gate.attempts import (
    AttemptForecast,
    compute_attempt_level,
    describe_required_examples,
)
from corrsteer.gate.settings import GateSettings

# A metric that equals its threshold must not fail through floating-point rounding.
EPSILON = 1e-12
# How much worse than the champion a challenger for a changed task may be, at its lower bound.
NON_INFERIORITY_MARGIN = 0.02
MAX_LABELS_NAMED = 5
SIGNIFICANCE_RULE = "significance"
REFIT_ADVICE = "Run `corrsteer refit`."
FORCE_ADVICE = "use `corrsteer promote --force --reason`."


class Recall(NamedTuple):
    label_count: int  # in the test split
    mean: float
    lower: float


@dataclass(frozen=True)
class GateInputs:
    """The measurements that the rules read. None is a required measurement that is missing."""

    test: Comparison
    attempt: int = 1
    recall: Recall | None = None  # only for a closed set of labels
    task_only: bool = False
    token_agreement: TokenAgreement | None = None
    guards: Mapping[str, Comparison | None] = field(default_factory=dict)
    champion: int | None = None
    against_champion: Comparison | None = None
    forecast: AttemptForecast | None = None  # by default, the attempt after this one
    against_constant: Comparison | None = None  # the commonest answer, where there is no recall
    labels: Sequence[LabelChange] = ()  # against the unsteered model
    labels_against_champion: Sequence[LabelChange] = ()
    champion_problems: Sequence[str] = ()  # why the champion no longer qualifies
    task_changed: bool = False  # the prompt, labels or grader, since the champion was built
    model_changed: bool = False  # the candidate's own local model, since it was built


class RuleResult(NamedTuple):
    rule: str
    passed: bool
    found: str  # the measured value and the threshold, as a sentence
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.rule}: {self.found}." + ("" if self.passed else f" {self.advice}")


@dataclass(frozen=True)
class Verdict:
    checks: Sequence[RuleResult]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def reasons(self) -> list[str]:
        """The failed rules, or all rules if none failed."""
        return [str(check) for check in self.checks if check.passed == self.passed]


def evaluate_rules(inputs: GateInputs, gate: GateSettings) -> Verdict:
    checks = [
        _check_gain(inputs.test, gate),
        _check_significance(SIGNIFICANCE_RULE, "", inputs.test, inputs, gate),
        *_check_answer_changes(inputs.test, gate),
    ]
    if inputs.model_changed:
        finding = "its model's files have changed since it was built"
        checks.append(
            RuleResult("model", False, finding, "Restore them, or run `corrsteer refit`.")
        )
    if inputs.recall:
        checks.append(_check_mean_recall(inputs.recall))
    if inputs.against_constant:
        checks.append(_check_against_constant(inputs.against_constant))
    if inputs.labels:
        checks.append(_check_labels("each label", "the unsteered model", inputs.labels, gate))
    if not inputs.task_only:
        checks.append(_check_drift(inputs.token_agreement, gate))
    checks += [check_guard(name, result, gate) for name, result in inputs.guards.items()]
    if changes := inputs.labels_against_champion:
        baseline = f"version {inputs.champion}"
        checks.append(_check_labels(f"each label against {baseline}", baseline, changes, gate))
    if inputs.champion is not None:
        checks.append(_check_against_champion(inputs, gate))
    return Verdict(checks)


def _format_points(fraction: float) -> str:
    return f"{100 * fraction:+.1f} points"


def _format_gain(result: Comparison) -> str:
    return f"{_format_points(result.gain)} (at least {_format_points(result.gain_lower)})"


def _check_gain(test: Comparison, gate: GateSettings) -> RuleResult:
    return RuleResult(
        "gain",
        test.gain >= gate.min_gain - EPSILON,
        f"{_format_points(test.gain)} over the unsteered model, and "
        f"{_format_points(gate.min_gain)} needed",
        "Try more fit examples, D if it is off, or a larger model: steering adds no knowledge.",
    )


def _check_significance(
    rule: str, prefix: str, result: Comparison, inputs: GateInputs, gate: GateSettings
) -> RuleResult:
    level = compute_attempt_level(gate.alpha, inputs.attempt)
    finding = (
        f"{prefix}p = {result.p:.2g} on {result.n:,} examples, and at most {level:.2g} allowed "
        f"at attempt {inputs.attempt}"
    )
    advice = "There is no gain for more examples to settle."
    if result.gain > 0 and result.z > 0:
        forecast = inputs.forecast or AttemptForecast(inputs.attempt + 1)
        advice = describe_required_examples(result, inputs.test.n, gate.alpha, forecast)
    return RuleResult(rule, result.p <= level, finding, advice)


def _check_labels(
    rule: str, baseline: str, changes: Sequence[LabelChange], gate: GateSettings
) -> RuleResult:
    if not (harmed := find_harmed_labels(changes, gate.max_label_drop)):
        finding = f"none of {len(changes):,} is significantly below the recall that it must keep"
        return RuleResult(rule, True, finding)
    descriptions = [
        f"{change.label} falls from {change.before.value:.0%} right with {baseline} to "
        f"{change.after.value:.0%} on {change.row_count:,} examples, and "
        f"{change.before.value * change.compute_required_ratio(gate.max_label_drop):.0%} needed"
        for change in harmed[:MAX_LABELS_NAMED]
    ]
    if len(harmed) > MAX_LABELS_NAMED:
        descriptions.append(f"so do {len(harmed) - MAX_LABELS_NAMED:,} more")
    advice = "Add fit examples of each label named, or use smaller calibrate.scales."
    return RuleResult(rule, False, "; ".join(descriptions), advice)


def _check_answer_changes(test: Comparison, gate: GateSettings) -> Iterator[RuleResult]:
    advice = "Smaller scales or a stronger anchor change fewer answers."
    yield RuleResult(
        "side effects",
        test.ser <= gate.max_ser + EPSILON,
        f"{test.broken:g} of {test.changed:g} changed answers broke (SER {test.ser:.2f}), "
        f"and at most {gate.max_ser:.2f} allowed",
        advice,
    )
    for name, count, limit in (
        ("broken", test.broken, gate.max_broken),
        ("changed", test.changed, gate.max_changed),
    ):
        if limit is not None:
            maximum = limit if isinstance(limit, int) else limit * test.n
            finding = f"{count:g} of {test.n:,}, and at most {maximum:g} allowed"
            yield RuleResult(f"{name} answers", count <= maximum + 1e-9, finding, advice)


def _check_mean_recall(recall: Recall) -> RuleResult:
    chance = 1 / recall.label_count
    return RuleResult(
        "more than one answer",
        recall.lower > chance + EPSILON,
        f"mean recall per label is {recall.mean:.1%} (at least {recall.lower:.1%}), "
        f"and one constant answer gets {chance:.1%}",
        "Add examples of the labels that it misses; `corrsteer show` lists each label's score.",
    )


def _check_against_constant(result: Comparison) -> RuleResult:
    return RuleResult(
        "more than one answer",
        result.gain_lower > 0,
        f"{_format_gain(result)} over always giving the "
        f"commonest answer, which gets {result.unsteered:.1%}, and a bound above 0 needed",
        "Add examples of the other answers.",
    )


def _check_drift(agreement: TokenAgreement | None, gate: GateSettings) -> RuleResult:
    if agreement is None:
        return RuleResult("drift", False, "not measured", REFIT_ADVICE)
    return RuleResult(
        "drift",
        min(agreement.first, agreement.reply) >= gate.min_kept - EPSILON,
        f"on general prompts it keeps {agreement.first:.1%} of first tokens and "
        f"{agreement.reply:.1%} of reply tokens, and {gate.min_kept:.0%} needed",
        "Raise calibrate.min_kept, or set task_only: true if the pack serves nothing else.",
    )


def check_guard(name: str, result: Comparison | None, gate: GateSettings) -> RuleResult:
    rule = f"guard {name}"
    if result is None:
        finding = "not measured for this version as the guard is now defined"
        return RuleResult(rule, False, finding, REFIT_ADVICE)
    is_within_limit = result.gain > -gate.max_guard_drop + EPSILON or result.gain >= 0
    finding = (
        f"{_format_gain(result)}, and above {_format_points(-gate.max_guard_drop)} "
        f"({_format_points(-gate.max_guard_drop_bound)}) needed"
    )
    return RuleResult(
        rule,
        is_within_limit and result.gain_lower > -gate.max_guard_drop_bound,
        finding,
        f"More than {result.n:,} guard examples would narrow the bound."
        if is_within_limit
        else f"Set guards.{name}.anchor to true, give it more rows, or raise calibrate.min_kept.",
    )


def _check_against_champion(inputs: GateInputs, gate: GateSettings) -> RuleResult:
    rule, result = f"against version {inputs.champion}", inputs.against_champion
    if problems := "; ".join(inputs.champion_problems):
        finding = f"not compared, as that version no longer qualifies: {problems}"
        return RuleResult(rule, True, finding)
    if result is None:
        finding = "the champion could not be scored on any test row that neither had seen"
        return RuleResult(rule, False, finding, f"Add new rows, or {FORCE_ADVICE}")
    if not inputs.task_changed:
        return _check_significance(rule, f"{_format_points(result.gain)}, ", result, inputs, gate)
    return RuleResult(
        rule,
        result.gain_lower > -NON_INFERIORITY_MARGIN,
        f"{_format_gain(result)} on {result.n:,} examples, and a bound above "
        f"{_format_points(-NON_INFERIORITY_MARGIN)} needed, as the prompt, labels or grader "
        "changed",
        "More test examples would narrow the bound."
        if result.gain > -NON_INFERIORITY_MARGIN
        else f"Undo the change, or {FORCE_ADVICE}",
    )
