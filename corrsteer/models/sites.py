"""Sites: the points in the residual stream that SAEs read and packs edit."""

import re
from typing import Literal, NamedTuple, Self

from corrsteer.errors import InputError

Point = Literal["resid_pre", "resid_post"]
# Generation positions are the last prompt token and all after it.
Positions = Literal["generation", "all"]

SITE_PATTERN = r"^blocks\.(\d+)\.hook_resid_(pre|post)$"
# SAEs trained on a transformers model name the block whose output they read.
BLOCK_PATTERN = r"(?:^|\.)(?:layers|h)\.(\d+)$"


class Site(NamedTuple):
    """The input (`resid_pre`) or output (`resid_post`) of a block, counted from 0."""

    layer: int
    point: Point = "resid_post"

    def __str__(self) -> str:
        return f"blocks.{self.layer}.hook_{self.point}"

    @property
    def previous_block_index(self) -> int:
        """The index of the block that outputs this site; -1 for the embeddings."""
        return self.layer - (self.point == "resid_pre")

    @property
    def is_exportable(self) -> bool:
        """Whether llama.cpp accepts a vector here, which it does from the output of block 1."""
        return self.previous_block_index >= 1

    @classmethod
    def parse(cls, name: str) -> Self:
        if match := re.match(SITE_PATTERN, name):
            return cls(int(match[1]), "resid_pre" if match[2] == "pre" else "resid_post")
        if match := re.search(BLOCK_PATTERN, name):
            return cls(int(match[1]))
        raise InputError(
            f'"{name}" is not a site in the residual stream. '
            "Use SAEs trained at blocks.N.hook_resid_pre or blocks.N.hook_resid_post."
        )
