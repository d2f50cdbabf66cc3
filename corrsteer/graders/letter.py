"""The `letter` grader, for multiple-choice questions."""

import re
import unicodedata
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

import regex

from corrsteer.errors import InputError
from corrsteer.graders.base import Conversion, Grader, Options, TaskValues
from corrsteer.graders.label_matching import NEGATION_BEFORE
from corrsteer.graders.normalization import ANSWER_MARKER, normalize_text, strip_markup

# Words that can follow the name of an option, and not the article "a" or the pronoun "I".
WORD_AFTER_OPTION = (
    r"(?:is|isn['\u2019]t|and|or|nor|but|because|since|as|given|seems|appears|looks|fits|matches"
    r"|describes|explains|follows|holds|makes|gives|has|does|for|with|which|here"
    r"|then|in|due)\b"
)
MODAL_VERB = r"(?:was|would|should|must|could|might|may|can|will|cannot)\b"
ENGLISH_WORD = (
    rf"(?:[Aa] (?!{WORD_AFTER_OPTION}|{MODAL_VERB})|[Ii] (?!{WORD_AFTER_OPTION}))"
    r"(?=[\"'\u201c$]?[\p{Latin}\p{Greek}\d])"
)
# Not a part of "it's", "U.S.", "X-ray", "20 °C" or "\Delta".
LETTER_START = r"(?<![\p{Latin}\d\\\u00b0]|\p{Latin}['\u2019.-])"
LETTER_END = r"(?![\p{Latin}\d+#]|['\u2019-][\p{Latin}\d]|\.\p{Latin}\.)"
# After a marker, "A" is an option before a name or a lone quantity: "A Paris", "A 12 volts".
OPTION_A = r"A (?:\p{Lu}\p{Ll}|\$?\d++(?:[.,/]\d++)*+ ?[\p{L}/%\u00b0]{0,20}+ ?(?:\.(?!\S)|\n|$))"
NAMED_LETTER = (
    r"[\s:$(\[\"'\u201c\u2018<>=-]{0,20}+"
    r"(?i:(?:clearly|probably|definitely|therefore|most likely|likely) )?"
    r"(?P<noun>(?i:(?:the )?(?:option|choice|letter)) ?)?[ :$(\[\"'\u201c]{0,5}+"
    rf"(?(noun)|(?!(?!{OPTION_A}){ENGLISH_WORD}))"
    rf"{LETTER_START}(?P<letter>[A-Z]|[a-z](?= ?(?:[.,)\]$\"'\n]|$)| because| since)){LETTER_END}"
)
NAMED_ANSWER = regex.compile(
    rf"(?:{ANSWER_MARKER}|(?i:(?<!(?:wrong|incorrect) )\b(?:choice|option|letter|correct)"
    r"(?: is| would be|:)|\bI(?: would| will|['\u2019]d|['\u2019]ll)? "
    rf"(?:choose|pick|select|go with))|故选|选择|选){NAMED_LETTER}"
)
LETTER = regex.compile(
    rf"{LETTER_START}(?:(?<=(?i:option|choice) )|(?!{ENGLISH_WORD}))"
    r"(?<!\d |(?i:vitamin|hepatitis) )"
    rf"(?P<letter>[A-Z]|[a-z](?=[.)\]$]| ?$)(?<!\w\(.)){LETTER_END}"
)
LEADING_PADDING = regex.compile(r"[\s$(\[\"'\u201c\u2018#>\u2022-]*+")
# A second option directly after the first: "B or C", "A, B, C".
FURTHER_OPTION = regex.compile(
    rf"[)$]?(?:,? (?:or|and) | ?[,/] ?)[($]?(?!{ENGLISH_WORD})[A-Z]{LETTER_END}"
    r"(?! (?:is|was|would)\b| (?:and|or) [A-Z] are\b)"
)
AFFIRMATION = regex.compile(
    r"[)$\]]?(?: (?:is|would be|seems) (?:the )?(?:correct|right|best|answer)\b"
    r"|: (?i:correct|right)(?=[.,\n]|$))"
)
REJECTION = regex.compile(
    r"[)$\]]?(?:(?:,| and| or) [A-Z]\b){0,4} (?:(?:is|are|was) (?:wrong|incorrect|false|not)"
    r"|isn['\u2019]t|aren['\u2019]t|does not|doesn['\u2019]t|cannot|can['\u2019]t|fails)\b"
    r"|\)?: (?i:wrong|incorrect)(?=[.,\n]|$)"
)
CONCLUSION = regex.compile(
    r"(?r)(?:(?i:\b(?:so|therefore|thus|hence|leaves|leaving|but)),? "
    r"(?i:it is |it['\u2019]s |it must be )?(?i:option )?|\n ?|[.:] )[($]?"
)
TEXT_END = regex.compile(r"[)$\].!\s]*+$")
OPTION_LABEL_END = regex.compile(r"[$\]]? ?(?:[.:\n]|\)(?! (?:is|was|has|does)\b)|$)")
# Emphasis sets a letter apart as parentheses do, so that "**A** 12 V" has no article.
EMPHASIZED_LETTER = regex.compile(r"(?<=\*\*|__|\\(?:text|math)bf\{)[A-Z](?=\*\*|__|\})")
LINE_START = regex.compile(r"(?r)\n ?\(?")
# Above this fraction of unmatched answers, the cause is a setting and not an invalid row.
MAX_UNMATCHED_FRACTION = 0.1


def parse_letter(reply: str) -> str | None:
    """Return the capital letter of the one option that `reply` selects, if any."""
    text = EMPHASIZED_LETTER.sub(r"(\g<0>)", unicodedata.normalize("NFKC", reply))
    text = regex.sub(r"[^\S\n]++", " ", strip_markup(text).strip())
    match = _find_named_answer(text) or _find_selected_letter(text)
    if match is None or FURTHER_OPTION.match(text, match.end()):
        return None
    return str(match["letter"]).upper()


def _find_named_answer(text: str) -> regex.Match[str] | None:
    matches = [m for m in NAMED_ANSWER.finditer(text) if not REJECTION.match(text, m.end())]
    return matches[-1] if matches else None


def _find_selected_letter(text: str) -> regex.Match[str] | None:
    matches = [match for match in LETTER.finditer(text) if not _is_rejected(text, match)]
    if not matches:
        return None
    if affirmed := [match for match in matches if AFFIRMATION.match(text, match.end())]:
        return affirmed[-1]
    first, last = matches[0], matches[-1]
    is_leading = LEADING_PADDING.fullmatch(text, 0, first.start())
    if is_leading and OPTION_LABEL_END.match(text, first.end()):
        return first
    if CONCLUSION.match(text, 0, last.start()) and TEXT_END.match(text, last.end()):
        return last
    # One option that is restated on a line of its own, unlike a list of all the options.
    restated = [
        match
        for match in matches
        if LINE_START.match(text, 0, match.start()) and OPTION_LABEL_END.match(text, match.end())
    ]
    if len(restated) == 1:
        return restated[0]
    is_unique = len({match["letter"].upper() for match in matches}) == 1
    return first if is_leading or is_unique else None


def _is_rejected(text: str, match: regex.Match[str]) -> bool:
    prefix = text[max(0, match.start() - 60) : match.start()].lower()
    prefix = prefix.removesuffix("(").removesuffix("option ")
    return bool(NEGATION_BEFORE.match(prefix) or REJECTION.match(text, match.end()))


class LetterGrader(Grader):
    uses_options = replies_are_labels = answers_are_labels = True
    splits_lists = "always"
    invalid_answer_reason = "answer names none of its options"

    def score(self, reply: str, answer: str) -> float:
        return float(parse_letter(reply) == answer.strip().upper())

    @classmethod
    def convert_answers(
        cls, answers: Sequence[tuple[str, Options]], task: TaskValues
    ) -> list[Conversion]:
        """Read all `answers` in one way, since an option's text can look like a letter."""
        base = task["first_option"]
        interpretations = [
            [match(answer, options, base) for answer, options in answers]
            for match in (_match_index, _match_text)
        ]
        best, other = sorted(interpretations, key=lambda letters: letters.count(None))
        error_count = best.count(None)
        is_shifted = _count_other_base_errors(answers, base) <= error_count
        if (error_count and is_shifted) or error_count > MAX_UNMATCHED_FRACTION * len(answers):
            answer, options = answers[best.index(None)]
            raise InputError(
                f"{task['data']}: the answer {answer!r} names none of its options "
                f"({str(options)[:120]}). Answers are letters, the options' own texts, or numbers "
                "with task.first_option set."
            )
        if other.count(None) == error_count and other != best:
            raise InputError(
                f"{task['data']}: the answers could be letters or the options' own texts. Set "
                "task.first_option to read them as letters, or give them as numbers."
            )
        return [Conversion([letter] if letter else []) for letter in best]


def _count_other_base_errors(answers: Sequence[tuple[str, Options]], base: int | None) -> int:
    """Count the answers that would be unmatched if `base` (`first_option`) had its other value."""
    if base is None or not any(answer.isdecimal() for answer, _ in answers):
        return len(answers)
    return sum(_match_index(answer, options, 1 - base) is None for answer, options in answers)


def _match_index(answer: str, options: Options, base: int | None) -> str | None:
    letters = LETTERS[: len(options)] if options else LETTERS
    if answer.isdecimal() and base is not None:
        index = int(answer) - base
        return letters[index] if 0 <= index < len(letters) else None
    letter = re.fullmatch(r"\(?([A-Z])[.)]?", answer.upper())
    return letter[1] if letter and letter[1] in letters else None


def _match_text(answer: str, options: Options, base: int | None) -> str | None:
    if not options or base is not None:
        return None
    keys, key = list(map(normalize_text, options)), normalize_text(answer)
    return LETTERS[keys.index(key)] if keys.count(key) == 1 else None
