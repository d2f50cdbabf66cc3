"""Graders for free text: `exact`, `token_f1`, `regex` and `similarity`."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import regex

from corrsteer.errors import InputError
from corrsteer.graders.base import Grader, GradingInput, TaskValues
from corrsteer.graders.normalization import SPACED_CHARACTER, UNSPACED_SCRIPTS, normalize_text
from corrsteer.pack.manifest import Grading

# One character of an unspaced script, or a word. A number keeps its sign and decimal point.
TOKEN = regex.compile(
    rf"[{UNSPACED_SCRIPTS}]\p{{M}}*|(?:(?<!\w)-(?=\d))?(?:{SPACED_CHARACTER}|(?<=\d)\.(?=\d))++",
    regex.VERSION1,
)
# Deleted, so that "U.S." is "us", "don't" is "dont" and "1,000" is "1000".
INTRAWORD_PUNCTUATION = regex.compile(
    r"(?<=\w)['\u2019](?=\w)|(?<=\b\p{L})\.(?=\p{L}\b)|(?<=\d),(?=\d{3}\b)"
)
ARTICLES = frozenset({"a", "an", "the"})


def grade_exact(reply: str, answer: str) -> float:
    """Compare `answer` with as many leading lines of `reply` as it has.

    An empty `answer` matches only a blank `reply`.
    """
    lines = reply.strip().split("\n")[: answer.strip().count("\n") + 1]
    return float(_normalize_sentence("\n".join(lines)) == _normalize_sentence(answer))


def _normalize_sentence(text: str) -> str:
    normalized = normalize_text(text)
    return normalized.rstrip(" .!\u3002") or normalized


class ExactGrader(Grader):
    allows_empty_answers = True

    def score(self, reply: str, answer: str) -> float:
        return grade_exact(reply, answer)


class TokenF1Grader(Grader):
    """Scores the F1 of the common tokens. An answer without tokens must match exactly."""

    allows_empty_answers = allows_partial_replies = True

    def score(self, reply: str, answer: str) -> float:
        reply_counts, answer_counts = _count_tokens(reply), _count_tokens(answer)
        if not answer_counts:
            return grade_exact(reply, answer)
        common_count = (reply_counts & answer_counts).total()
        return 2 * common_count / (reply_counts.total() + answer_counts.total())


def _count_tokens(text: str) -> Counter[str]:
    tokens = TOKEN.findall(INTRAWORD_PUNCTUATION.sub("", normalize_text(text)))
    # The last token is never an article: "vitamin A".
    return Counter([token for token in tokens[:-1] if token not in ARTICLES] + tokens[-1:])


class RegexGrader(Grader):
    """Requires a match of `pattern`; its first group (or all of it) must equal any answer."""

    settings = ("pattern",)
    needs_answers = answers_are_replies = False

    def score(self, reply: str, answer: str) -> float:
        match = re.search(self.grading.options["pattern"], reply.strip())
        if match is None or not answer:
            return float(match is not None)
        return float(normalize_text(match[min(1, match.re.groups)] or "") == normalize_text(answer))

    @classmethod
    def validate_settings(cls, task: TaskValues) -> None:
        try:
            re.compile(task["pattern"] or "(")
        except re.error as error:
            cause = f" ({error})" if task["pattern"] else ""
            raise ValueError(f"the regex grader needs a valid pattern{cause}") from error


class SimilarityGrader(Grader):
    """Scores a cross-encoder's similarity, or whether that reaches `threshold`."""

    settings = ("grader_model", "threshold")
    default_model = "cross-encoder/stsb-distilroberta-base"
    allows_empty_answers = allows_partial_replies = True

    def __init__(self, grading: Grading, root: Path) -> None:
        super().__init__(grading, root)
        from corrsteer.graders.model_based import Classifier  # Imports torch.

        name = str(self.get_model_name(grading.options))
        self._model = Classifier(name, grading.pin, root)
        if len(self._model.labels) != 1:
            raise InputError(
                f"{name} gives {len(self._model.labels)} scores for a pair, not one similarity. "
                "Use a cross-encoder trained on STS."
            )

    def score_batch(self, inputs: Sequence[GradingInput]) -> Sequence[object]:
        replies, answers = [item.reply.strip() for item in inputs], [item.answer for item in inputs]
        similarities = self._model.compute_logits(replies, answers)[:, 0].sigmoid().tolist()
        return list(map(self._score_pair, replies, answers, similarities, strict=True))

    def _score_pair(self, reply: str, answer: str, similarity: float) -> float:
        if (is_exact := grade_exact(reply, answer)) or not (reply and answer):
            return is_exact
        threshold = self.grading.options.get("threshold")
        return similarity if threshold is None else float(similarity >= threshold)
