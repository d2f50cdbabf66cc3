"""Finds the numeric literals in plain text, Markdown and LaTeX, and computes their values."""

import unicodedata
from fractions import Fraction
from typing import NamedTuple

import regex

from corrsteer.graders.normalization import LATEX_STYLE_COMMAND

# These bound the cost of exact arithmetic. A larger literal has no value.
MAX_LITERAL_LENGTH = 100
MAX_EXPONENT = 400

SUPERSCRIPT_RUN = regex.compile(r"[\u207a\u207b]?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]++")
VULGAR_FRACTION = regex.compile(r"[\u00bc-\u00be\u2150-\u215e]")
SYMBOL_TRANSLATION = str.maketrans(
    "\u2212\u2013\u2012\u2044\u066b\u066c\u2019\u00d7", "---/.,'*", "\r\u200e\u200f"
)
REWRITES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:fbox|framebox)\b", r"\\boxed"),
        (r"<sup>(-?\d{1,3})</sup>", r"^{\1}"),
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\{ ?(-?\d++) ?\\over ?(-?\d++) ?\}", r"{\\frac{\1}{\2}}"),
        (r"\\frac ?(\{-?\d++\}) ?(\d)", r"\\frac\1{\2}"),
        (r"(?<![\w)}])-\\boxed\{", r"\\boxed{-"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\frac ?(\d)\{", r"\\frac{\1}{"),
        (r"\\(?:times|cdot)(?![a-z])|(?<=\d ?)\u00b7(?= ?\d)", "*"),
        (r"\\div(?![a-z])", "\u00f7"),
        (r"\\approx(?![a-z])", "\u2248"),
        (r"\{([-,.])\}", r"\1"),
        (r"\\!|\\(?=[$%])|\^\{?\\circ\}?|\\(?:euro|pounds|degree)\b", ""),
        (rf"{LATEX_STYLE_COMMAND} ?\{{([^{{}}]{{0,200}}+)\}}", r"\1"),
        (rf"{LATEX_STYLE_COMMAND}|\\[,;: ()\[\]]|\\q?quad|~", " "),
        # The exponent of a unit, and a subscript.
        (r"(?<=[\p{L}}] ?)\^(?:[{(] ?-?\d{1,2} ?[})]|-?\d{1,2})|(?<=\p{L})_(?:\{\d++\}|\d++)", ""),
        (r"(?<=\d ?\p{L}{1,4})\*\*[23]\b", ""),
        (r"[^\S\n]++", " "),
    ]
]

DIGITS = r"(?:[1-9]\d{0,2}(?: \d{3}(?![\d/]|-\p{L}))++|\d++)(?:[.,']\d++)*+|(?<![\w.])\.\d++"
SIGNED_DIGITS = rf" ?[-+]? ?\p{{Sc}}?(?:{DIGITS}) ?"
EXPONENT = r"\^(?:[{(] ?(?P<exponent>[-+]?\d++) ?[})]|(?P<exponent>[-+]?\d++))"
SCALE_WORDS = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALE_WORDS |= {"万": 10**4, "萬": 10**4, "만": 10**4, "亿": 10**8, "億": 10**8, "억": 10**8}
LITERAL = regex.compile(
    # A minus after an operand subtracts, and one before a space is usually a bullet or a dash.
    r"(?P<minus>(?<![\p{Latin}\d)}%-])-|(?<=[{=(] ?|(?<!\d)\$|\bis )- |\b(?i:negative) "
    r"|(?<=\bis )minus )?(?:\p{Sc} ?)?"
    rf"(?:(?:(?P<whole>\d{{1,9}}) ?)?\\frac ?\{{(?P<numerator>{SIGNED_DIGITS})\}} ?"
    rf"\{{(?P<denominator>{SIGNED_DIGITS})\}}"
    r"|(?P<whole>\d{1,9}) (?:and )?(?P<numerator>\d{1,2})/(?P<denominator>\d{1,3})\b"
    rf"|(?P<numerator>{DIGITS})(?:[eE](?P<exponent>[-+]?\d{{1,3}})\b| ?[*x] ?10{EXPONENT}"
    rf"|(?P<power>{EXPONENT})| ?/ ?(?P<denominator>-?(?:{DIGITS})))?)"
    rf"(?: ?(?P<scale>{'|'.join(SCALE_WORDS)})(?![a-z]))?"
)
# Searched backwards: the digits of a name such as CO2, but not of an amount such as USD5.
NAME_PREFIX = regex.compile(r"(?r)\p{Latin}(?<!USD|EUR|GBP|INR|CHF|\bR[sMp]?|\d ?x)")
# A literal in these contexts is part of a time, a date, a ratio or a symbolic expression.
SYMBOLIC_PREFIX = regex.compile(
    r"(?r)(?:sqrt|\u221a|\\frac|\\log|\\ln|\\sin|\\cos|\\tan|\\pm|\u00b1|\^|\d:|\d/|\} ?\{"
    r"|(?:\\pi|\u03c0|\b[xyzn]) ?[-+*/]|\d[万萬亿億])(?:\[\d\])? ?[{(]?(?<!\d: )"
)
SYMBOLIC_SUFFIX = regex.compile(
    r" ?[-+*/]? ?(?:\\?sqrt|\\?pi\b|[\u221a\u03c0])|[:/]\d|\^|[xyzni]\b| ?[-+/] ?[xyzn]\b"
    r"|\.?\\overline|(?<=[万萬亿億])\d"
)
DECIMAL_POINT_FORMAT = regex.compile(
    r"(?:\d*+|(?!0)\d{1,3}(?:[, ']\d{3})++|\d{1,2}(?:,\d\d(?=,))++,\d{3})(?:\.\d++)?"
)
DECIMAL_COMMA_FORMAT = regex.compile(r"(?:\d++|(?!0)\d{1,3}(?:[. ']\d{3})++)(?:,\d++)?")


class NumericLiteral(NamedTuple):
    start: int
    end: int
    value: Fraction | None  # None if it does not denote one rational number
    scale: int  # The factor of a word such as "million", which `value` includes


def normalize_math(text: str) -> str:
    """Rewrite Unicode and LaTeX notation into the forms that `find_literals` reads."""
    text = SUPERSCRIPT_RUN.sub(r"^\g<0>", text)
    text = unicodedata.normalize("NFKC", VULGAR_FRACTION.sub(r" \g<0>", text))
    text = text.translate(SYMBOL_TRANSLATION)
    for pattern, replacement in REWRITES:
        text = pattern.sub(replacement, text)
    return text


def find_literals(text: str, dot_groups_thousands: bool = False) -> list[NumericLiteral]:
    """List the literals in `text`, an output of `normalize_math`.

    `dot_groups_thousands` decides whether `3.450` is 3450 or 3.45.
    """
    literals = []
    for match in LITERAL.finditer(text):
        start, end = match.span()
        if text[start].isdecimal() and NAME_PREFIX.match(text, 0, start):
            continue
        is_symbolic = SYMBOLIC_PREFIX.match(text, 0, start) or SYMBOLIC_SUFFIX.match(text, end)
        has_value = not is_symbolic and end - start <= MAX_LITERAL_LENGTH
        value = _evaluate_literal(match, dot_groups_thousands) if has_value else None
        scale = SCALE_WORDS.get(match["scale"], 1)
        literals.append(NumericLiteral(start, end, value and value * scale, scale))
    return literals


def _evaluate_literal(match: regex.Match[str], dot_groups_thousands: bool) -> Fraction | None:
    numerator = _parse_decimal(match["numerator"], dot_groups_thousands)
    denominator = _parse_decimal(match["denominator"] or "1", dot_groups_thousands)
    exponent = int(match["exponent"] or 0)
    if numerator is None or not denominator or abs(exponent) > MAX_EXPONENT:
        return None
    if not match["power"]:
        value = int(match["whole"] or 0) + numerator / denominator * Fraction(10) ** exponent
    elif numerator or exponent > 0:
        value = numerator**exponent
    else:
        return None
    return -value if match["minus"] else value


def _parse_decimal(text: str, dot_groups_thousands: bool) -> Fraction | None:
    digits = regex.sub(r"^[-+ \p{Sc}]++", "", text).rstrip()
    has_comma_format = DECIMAL_COMMA_FORMAT.fullmatch(digits)
    if DECIMAL_POINT_FORMAT.fullmatch(digits) and not (
        dot_groups_thousands and has_comma_format and "." in digits
    ):
        magnitude = Fraction(regex.sub(r"[, ']", "", digits))
    elif has_comma_format:
        magnitude = Fraction(regex.sub(r"[. ']", "", digits).replace(",", "."))
    else:
        return None
    return -magnitude if "-" in text else magnitude
