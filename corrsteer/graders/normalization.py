"""Text normalization that the graders share."""

import unicodedata

import regex

WORD_JOINERS = regex.compile(r"(?<=[\p{L}\p{N}\p{M}])[_-]++(?=[\p{L}\p{N}])")
# The contents of a character class: scripts that do not separate words with spaces.
UNSPACED_SCRIPTS = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
)
# A word character of any other script. Set difference requires regex.VERSION1.
SPACED_CHARACTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED_SCRIPTS}]]"
LATEX_STYLE_COMMAND = (
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf|tt)|mbox|emph|underline|bm"
    r"|boldsymbol|displaystyle|left|right)(?![A-Za-z])"
)
BOX_COMMAND = regex.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])")
BOX_SYMBOL = "\u25a3"
LATEX_SPACE = regex.compile(r"\\[ ,;:]|\\q?quad")
MARKUP = regex.compile(
    r"~~[^~\n]{1,200}+~~|"  # Struck-out text is retracted.
    rf"{LATEX_STYLE_COMMAND}|\\[()\[\]]|\\(?=[_&%#$*])|[*`{{}}]|</?(?:b|i|u|em|strong|code)>"
    r"|(?<![\w\\])_++|(?<!_)_++(?!\w)|\ufe0f"
)
# Introduces a final answer: "the answer is", "**Final answer**:", "Antwort:", but no wrong one.
ANSWER_MARKER = (
    rf"(?i:{BOX_SYMBOL}|(?<!(?:wrong|incorrect|if the|whether the) )(?P<final>\bfinal )?"
    r"(?:\b(?:answer|antwort|réponse|respuesta|resposta|risposta|antwoord|ответ)|答案|答え|정답)"
    r"(?: here| to (?:the|this|your) (?:question|problem))?[*_\"]{0,3}"
    r"(?:(?P<verb> (?:is|would be|should be|must be|seems to be|ist|lautet|est|es|é|è)\b(?! not\b)"
    r"|[是为為は은])| ?[:=]| -(?= \D)"
    r"|(?<=[#*] ?(?:final )?answer[*_]{0,3}) ?\n|(?<=<answer)>))"
)


def normalize_text(text: str) -> str:
    """Fold letter case, Unicode forms, whitespace, and `_` or `-` between words."""
    return " ".join(WORD_JOINERS.sub(" ", unicodedata.normalize("NFKC", text).casefold()).split())


def strip_markup(text: str) -> str:
    """Remove Markdown, HTML and LaTeX styling. A LaTeX box becomes `BOX_SYMBOL`."""
    return MARKUP.sub("", LATEX_SPACE.sub(" ", BOX_COMMAND.sub(BOX_SYMBOL, text)))
