"""The built-in graders by name."""

from pathlib import Path

from corrsteer.graders.base import Grader
from corrsteer.graders.custom import FunctionGrader
from corrsteer.graders.json_values import JsonFieldsGrader, JsonGrader
from corrsteer.graders.labels import LabelGrader, LabelSetGrader
from corrsteer.graders.letter import LetterGrader
from corrsteer.graders.number import NumberGrader
from corrsteer.graders.refusal import RefusalGrader
from corrsteer.graders.text import ExactGrader, RegexGrader, SimilarityGrader, TokenF1Grader
from corrsteer.pack.manifest import Grading

GRADERS: dict[str, type[Grader]] = {
    "exact": ExactGrader,
    "label": LabelGrader,
    "label_set": LabelSetGrader,
    "token_f1": TokenF1Grader,
    "letter": LetterGrader,
    "number": NumberGrader,
    "regex": RegexGrader,
    "json": JsonGrader,
    "json_fields": JsonFieldsGrader,
    "refusal": RefusalGrader,
    "similarity": SimilarityGrader,
}
# The task settings that only some graders read.
GRADER_SETTINGS = list(dict.fromkeys(name for cls in GRADERS.values() for name in cls.settings))


def get_grader_class(name: str) -> type[Grader]:
    """Return the class of a built-in grader. Any other `name` is a `module:function`."""
    return GRADERS.get(name, FunctionGrader)


def load_grader(grading: Grading, root: Path) -> Grader:
    """Build the grader of `grading`. Its model or function is looked up from `root`."""
    return get_grader_class(grading.grader)(grading, root)
