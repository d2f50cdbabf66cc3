"""The `number` grader: selects the final answer among the numbers in a reply."""

from bisect import bisect_left
from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import regex

from corrsteer.graders.base import Conversion, Grader
from corrsteer.graders.instructions import MAX_SHORT_ANSWER_WORDS, AnswerType, Instruction
from corrsteer.graders.normalization import ANSWER_MARKER
from corrsteer.graders.number_parsing import NumericLiteral, find_literals, normalize_math
from corrsteer.graders.text import grade_exact

# Only this many characters after a marker are read, which keeps the time linear.
MAX_STATEMENT_LENGTH = 300

HASH_MARKER = regex.compile(r"####(?!#)")
BOX_MARKER = regex.compile(r"\\boxed ?\{?")
PHRASE_MARKER = regex.compile(ANSWER_MARKER)
CORRECTION_MARKER = regex.compile(r"(?i)\b(?:should be|it is|it's|i meant?|make that)\b")
RECONSIDERATION = regex.compile(r"(?i)\b(?:wait|actually|however|but|sorry|correct\w*|final|no,)")
RETRACTION = regex.compile(
    r"(?i)(?:\b(?:is|was)|'s) (?:wrong|off|incorrect|not right)\b|\b(?:my|a) mistake\b|\boops\b"
    r"|\ban error\b|\bmiscalculated\b|\bscratch that\b"
)
# What may separate a marker from the number that it introduces.
MARKER_PADDING = regex.compile(
    r"(?i)(?:[^\w\\]|_|\\boxed|\b(?:about|approx\w*|around|roughly|exactly|actually|therefore"
    r"|thus|then|simply|just|indeed|still|equal to|usd|rs|\w(?= ?=))\b){0,40}+"
)
# "#### 1. Add the tax" is a heading, and "1. Add the tax" a list item.
ENUMERATOR = regex.compile(r"(?<=[\n#][ *]{0,3})(?P<index>\d{1,2})[.):][ *]++\p{L}")
SENTENCE_END = regex.compile(r"[.!?](?=[\s*]|$)|[\n\u3002]")
UNIT = r"[ )$%*]*+(?:(?!x )\p{L}++(?: ?/ ?\p{L}++)? ?){0,2}"
OPERATOR = regex.compile(
    rf"{UNIT}(?:[-+*/x\u00f7]|plus|minus|times|divided by)[ ($]*+|[ )]*\*[ (]*"
)
EQUALS_SIGN = regex.compile(rf"{UNIT}(?:=|equals)[ ($*]*+(?:\\boxed\{{)?")
ALTERNATIVE = regex.compile(r"[ $*]*+or (?:maybe |perhaps |possibly )?[ $*]*+")
VERIFICATION = regex.compile(
    r"(?i)\b(?:check|checking|checks out|verification|verify|proof)[ *]*+:|\bindeed,"
    r"|\b(?:to|let's|let us|let me|we can) (?:double[- ])?(?:check|verify|confirm)\b"
)
CONCLUSION = regex.compile(r"(?i)(?:[.!\u2713] |\n)\W{0,3}(?:so|therefore|thus|hence)\b")
EXPLANATION = regex.compile(r"(?P<comma>, )(?:because|since|not)\b|\bbecause\b")
PARENTHETICAL = regex.compile(r" \([^()\n]*+\)(?![ $]*+[-+*/=x\u00f7])")
BOLD_SPAN = regex.compile(r"\*\*[^*\n]++\*\*")
# Words of languages that write 3450 as 3.450.
DOT_GROUPING_CONTEXT = regex.compile(
    r"(?i)\d ?\u20ac|\b(?:sind|ist|beträgt|kostet|antwort|insgesamt|ergebnis|respuesta|resultado"
    r"|cuesta|quedan|resposta|são|custa|risposta|sono|totale|antwoord|zijn|adalah)\b"
)
DECIMAL_COMMA = regex.compile(r",(?:\d{1,2}|\d{4,})$|^\D*0,|\.\d+,")


class Statement(NamedTuple):
    """A final answer that a marker introduces."""

    position: int
    literal: NumericLiteral


class NumericText:
    """A normalized text with its numeric literals."""

    def __init__(self, text: str, dot_groups_thousands: bool = False) -> None:
        self.text = normalize_math(text)
        self.literals = find_literals(self.text, dot_groups_thousands)
        self._literal_ends = [literal.end for literal in self.literals]
        self._list_indices = {0, *map(int, ENUMERATOR.findall(f"\n{self.text}"))}

    def get_literals(self, start: int, end: int) -> list[NumericLiteral]:
        """Return the literals that end within `text[start:end]`."""
        first, last = (bisect_left(self._literal_ends, index + 1) for index in (start, end))
        return self.literals[first:last]

    def find_statement(self) -> Statement | None:
        """Return the last statement of the most explicit kind, or the one that corrects it."""
        kinds = [
            self._find_last_statement(marker) for marker in (HASH_MARKER, BOX_MARKER, PHRASE_MARKER)
        ]
        statements = [statement for statement in kinds if statement is not None]
        if not statements:
            return None
        statement, latest = statements[0], max(statements, key=lambda item: item.position)
        between = (self.text, statement.literal.end, latest.position)
        if RECONSIDERATION.search(*between) or RETRACTION.search(*between):
            statement = latest
        if retraction := RETRACTION.search(self.text, statement.literal.end):
            return self._find_last_statement(CORRECTION_MARKER, retraction.end()) or statement
        return statement

    def _find_last_statement(self, marker: regex.Pattern[str], start: int = 0) -> Statement | None:
        for match in reversed(list(marker.finditer(self.text, start))):
            end = min(match.end() + MAX_STATEMENT_LENGTH, len(self.text))
            if not self.get_literals(match.end(), end):
                continue
            if marker is BOX_MARKER:
                literal = self._read_box(match.end(), end)
            else:
                literal = self._read_statement(match, end)
            if literal is not None:
                return Statement(match.end(), literal)
        return None

    def _read_box(self, start: int, end: int) -> NumericLiteral | None:
        depth = 1
        for index in range(start, end):
            depth += {"{": 1, "}": -1}.get(self.text[index], 0)
            if depth == 0:
                end = index
                break
        if parenthetical := PARENTHETICAL.search(self.text, start + 1, end):
            end = parenthetical.start()
        literals = self.get_literals(start, end)
        if not literals:
            return None
        literal, operand_count = self._read_equation(literals)
        is_approximated = "\u2248" in self.text[literal.end : end]
        is_single = operand_count == len(literals) or is_approximated
        return literal if is_single else literal._replace(value=None)

    def _read_statement(self, marker: regex.Match[str], end: int) -> NumericLiteral | None:
        start = marker.end()
        literals = self.get_literals(start, end)
        if item := ENUMERATOR.match(self.text, literals[0].start):
            # In "Answer:\n18. She sells 9 eggs.", 18 is no list index, since there is no item 17.
            index = int(item["index"])
            if marker.re is not PHRASE_MARKER or max(index - 1, 0) in self._list_indices:
                return None
        # After a bare "Answer:" a whole worked solution may follow.
        is_conclusive = marker.re is not PHRASE_MARKER or marker["final"] or marker["verb"]
        if MARKER_PADDING.fullmatch(self.text, start, max(start, literals[0].start)):
            literal, operand_count = self._read_equation(literals)
            is_alternative = literal.value is None
            return literal if is_conclusive or operand_count == 1 or is_alternative else None
        if marker.re is not PHRASE_MARKER or not is_conclusive:
            return None
        padding = MARKER_PADDING.match(self.text, start, end)
        sentence_end = SENTENCE_END.search(self.text, padding.end() if padding else start, end)
        return self._read_sentence(start, sentence_end.start() if sentence_end else end)

    def _read_equation(self, literals: list[NumericLiteral]) -> tuple[NumericLiteral, int]:
        """Return the result of the equation that starts at `literals[0]`, and its literal count.

        The result is the last side that is a single number: 7 in `3 + 4 = 7` and `7 = 3 + 4`.
        """
        sides = [[literals[0]]]
        for left, right in pairwise(literals):
            gap = (self.text, left.end, right.start)
            if EQUALS_SIGN.fullmatch(*gap):
                sides.append([right])
            elif OPERATOR.fullmatch(*gap) or self._is_alternative(left, right):
                sides[-1].append(right)
            else:
                break
        results = [side[0] for side in sides if len(side) == 1]
        result = results[-1] if results else sides[-1][-1]._replace(value=None)
        return result, sum(map(len, sides))

    def _is_alternative(self, left: NumericLiteral, right: NumericLiteral) -> bool:
        """Detect "18 or 19", but not the restatements "1/2 or 0.5" and "0.5 or 50%"."""
        is_restatement = left.value == right.value or self.text.startswith("%", right.end)
        return not is_restatement and bool(ALTERNATIVE.fullmatch(self.text, left.end, right.start))

    def find_last_literal(self) -> NumericLiteral | None:
        """Return the result of the last sentence with a number, ignoring a final verification."""
        end = len(self.text)
        if self.literals and (check := VERIFICATION.search(self.text, self.literals[0].end)):
            conclusion = CONCLUSION.search(self.text, check.end())
            if conclusion is None or not self.get_literals(conclusion.end(), end):
                end = check.start()
        literals = self.get_literals(0, end)
        if not literals:
            return None
        last = literals[-1]
        window_start = max(0, last.start - MAX_STATEMENT_LENGTH)
        boundaries = SENTENCE_END.finditer(self.text, window_start, last.start + 1)
        start = max((match.end() for match in boundaries), default=window_start)
        return self._read_sentence(start, min(end, last.end + MAX_STATEMENT_LENGTH))

    def _read_sentence(self, start: int, end: int) -> NumericLiteral | None:
        literals = self.get_literals(start, end)
        if not literals:
            return None
        bold = list(self._find_enclosed_literals(BOLD_SPAN, start, end))
        if len(bold) == 1 and not regex.search(r"=|:\*\*", self.text[bold[0].end : end]):
            return bold[0]
        if explanation := EXPLANATION.search(self.text, literals[0].end, end):
            claims = self.get_literals(start, explanation.start())
            reasons = [literal.value for literal in literals[len(claims) :]]
            is_derivation = literals[-1].value in {claim.value for claim in claims}
            if not is_derivation and (explanation["comma"] or claims[-1].value in reasons):
                literals = claims
        parenthesized = set(self._find_enclosed_literals(PARENTHETICAL, literals[0].end, end))
        return [literal for literal in literals if literal not in parenthesized][-1]

    def _find_enclosed_literals(
        self, pattern: regex.Pattern[str], start: int, end: int
    ) -> Iterator[NumericLiteral]:
        for match in pattern.finditer(self.text, start, end):
            yield from self.get_literals(*match.span())


def find_final_literal(reply: str) -> NumericLiteral | None:
    """Return the literal that `reply` gives as its final answer, if any."""
    text = NumericText(reply, dot_groups_thousands=bool(DOT_GROUPING_CONTEXT.search(reply)))
    statement = text.find_statement()
    return statement.literal if statement else text.find_last_literal()


def parse_number_answer(answer: str) -> Fraction | None:
    """Return the value of a right answer, or None unless it is exactly one number.

    A worked solution counts if it marks its result, as with `#### 18`. A decimal comma does not
    count: in a column of such answers, `1,250` would be misread as 1250.
    """
    text = NumericText(answer[max(answer.rfind("####"), 0) :])
    if statement := text.find_statement():
        literal = statement.literal
    elif len(text.literals) == 1:
        literal = text.literals[0]
    else:
        return None
    if literal.value is None or DECIMAL_COMMA.search(text.text[literal.start : literal.end]):
        return None
    return literal.value


class NumberGrader(Grader):
    """Compares the final number of the reply with that of the answer, by exact value."""

    allows_empty_answers = allows_partial_replies = True
    splits_lists = "always"
    invalid_answer_reason = "answer is not one number"
    min_reply_tokens = 256  # The number comes last, so a truncated reply is wrong.

    def score(self, reply: str, answer: str) -> float:
        if not answer:
            return grade_exact(reply, answer)
        literal = find_final_literal(reply)
        if literal is None or literal.value is None:
            return 0.0
        # "4 million" also matches 4, since the question can make "million" the unit.
        return float(parse_number_answer(answer) in (literal.value, literal.value / literal.scale))

    @classmethod
    def convert_answer(cls, text: str, labels: tuple[str, ...]) -> Conversion:
        return Conversion([] if parse_number_answer(text) is None else [text])

    @classmethod
    def draft_instruction(cls, answer_type: AnswerType, noun: str | None) -> Instruction:
        reply_format = "Reply with only the number."
        if answer_type.word_count > MAX_SHORT_ANSWER_WORDS:
            marker = "#### and " if "####" in answer_type.texts[0] else ""
            reply_format = f"Work step by step, and end with {marker}the number."
        return Instruction(f"Solve the problem. {reply_format}", reply_format, "Answer:", "Problem")
