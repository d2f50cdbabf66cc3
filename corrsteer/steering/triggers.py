"""Triggers: each decides once for a prompt whether an intervention applies to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from corrsteer.errors import InputError
from corrsteer.models.sites import Site

TENSOR_PREFIX = "trigger."
# Stands for a token outside `TemplateTrigger.vocabulary`. No template contains it.
UNKNOWN_TOKEN = "\0"


class TemplateTrigger:
    """Fires if the newest user turn is in a prompt template.

    It compares text, since a token can span the boundary of a field. `steer` has no tokenizer, so
    `vocabulary` holds the tokens that can overlap the template. All strings are concatenated token
    strings without whitespace.
    """

    def __init__(
        self, turn_headers: Sequence[str], literals: Sequence[str], vocabulary: Mapping[int, str]
    ) -> None:
        """Any of `turn_headers` can precede a user turn. `literals` surround the fields."""
        self.turn_headers, self.literals, self.vocabulary = turn_headers, literals, vocabulary

    def matches(self, token_ids: Sequence[int]) -> bool:
        text = "".join([self.vocabulary.get(token, UNKNOWN_TOKEN) for token in token_ids])
        ends = (text.rfind(header) + len(header) for header in self.turn_headers if header in text)
        if not text.startswith(self.literals[0], position := max(ends, default=0)):
            return False
        for literal in self.literals:
            if (position := text.find(literal, position)) < 0:
                return False
            position += len(literal)
        return True

    def to_dict(self) -> dict[str, Any]:
        return {
            "type": "template",
            "turn_headers": list(self.turn_headers),
            "literals": list(self.literals),
            "vocabulary": {str(token): text for token, text in sorted(self.vocabulary.items())},
        }

    def to_tensors(self) -> dict[str, Tensor]:
        return {}

    @classmethod
    def from_stored(cls, content: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        vocabulary = {int(token): text for token, text in content["vocabulary"].items()}
        return cls(content["turn_headers"], content["literals"], vocabulary)


@dataclass(frozen=True, eq=False)
class ProbeTrigger:
    """Fires if `h / |h| @ weight > threshold`, for the last prompt token's `h` at `site`."""

    site: Site
    weight: Tensor  # [hidden_size]
    threshold: float

    def compute_scores(self, hidden_states: Tensor) -> Tensor:
        states = torch.nn.functional.normalize(hidden_states.float(), dim=-1)
        return states @ self.weight.to(states.device)

    def to_dict(self) -> dict[str, Any]:
        return {"type": "probe", "site": str(self.site), "threshold": self.threshold}

    def to_tensors(self) -> dict[str, Tensor]:
        return {f"{TENSOR_PREFIX}weight": self.weight}

    @classmethod
    def from_stored(cls, content: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        weight = tensors[f"{TENSOR_PREFIX}weight"]
        return cls(Site.parse(content["site"]), weight, content["threshold"])


Trigger = TemplateTrigger | ProbeTrigger
TRIGGER_TYPES: dict[str, type[Trigger]] = {"template": TemplateTrigger, "probe": ProbeTrigger}

# Whether a trigger fired: on every row of a batch, on none, or for each row [rows].
Decision = bool | Tensor


def load_trigger(content: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Trigger:
    """Return the trigger that pack.json's `trigger` and the pack's tensors describe."""
    if content["type"] not in TRIGGER_TYPES:
        raise InputError(
            f"The pack has a trigger of type={content['type']!r}, and this CorrSteer supports "
            f"{', '.join(TRIGGER_TYPES)}. Upgrade CorrSteer."
        )
    return TRIGGER_TYPES[content["type"]].from_stored(content, tensors)


def decide_by_template(trigger: TemplateTrigger, prompts: Sequence[Sequence[int]]) -> Decision:
    return _reduce_decision(torch.tensor(list(map(trigger.matches, prompts))))


def decide_by_probe(trigger: ProbeTrigger, hidden_states: Tensor) -> Decision:
    """`hidden_states` [rows, hidden_size] are those of each prompt's last token."""
    fired = trigger.compute_scores(hidden_states) > trigger.threshold
    # A compiled graph cannot branch on a tensor's values.
    return fired if torch.compiler.is_compiling() else _reduce_decision(fired)


def _reduce_decision(fired: Tensor) -> Decision:
    """Return a bool if all rows agree, so that later passes need no mask."""
    count = int(fired.sum())
    return fired if 0 < count < len(fired) else count > 0
