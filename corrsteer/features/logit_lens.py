"""The logit lens: interpret a feature by the tokens that its direction promotes."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from corrsteer.engine.engine import Engine
from corrsteer.features.selection import FeatureFilter, build_feature_filter
from corrsteer.features.settings import ExcludeSettings
from corrsteer.models.hooks import find_decoder
from corrsteer.models.sites import Positions, Site

if TYPE_CHECKING:
    from corrsteer.saes.loading import SiteSae

PROMOTED_TOKENS = 8
MARKUP_PATTERN = re.compile(r"<[^>]*>|\[[A-Z_/]+\]|&\w+;|\\\w+")


def compute_promoted_tokens(engine: Engine, directions: Tensor) -> list[list[str]]:
    """Return the tokens whose logits each direction raises most on the direct path."""
    model, tokenizer = engine.model, engine.tokenizer
    head = model.get_output_embeddings()
    hidden_states = directions.to(head.weight)
    norms = [part for part in find_decoder(model)[0].children() if "Norm" in type(part).__name__]
    if norms:
        # Subtracting the output at zero removes the final norm's bias.
        hidden_states = norms[-1](hidden_states) - norms[-1](hidden_states * 0)
    logits = hidden_states.to(head.weight) @ head.weight[: len(tokenizer)].T
    top_token_ids = logits.topk(min(PROMOTED_TOKENS, logits.shape[1])).indices.tolist()
    return [[tokenizer.decode([token]) for token in tokens] for tokens in top_token_ids]


def is_structural(tokens: Sequence[str]) -> bool:
    """Return whether at least half of `tokens` are punctuation, whitespace or markup."""
    is_nonword = [not re.search(r"[^\W_]", MARKUP_PATTERN.sub("", token)) for token in tokens]
    return 2 * sum(is_nonword) >= len(tokens)


def build_model_feature_filter(
    engine: Engine, saes: Mapping[Site, SiteSae], exclude: ExcludeSettings, positions: Positions
) -> FeatureFilter:
    def flag_structural(site: Site, features: list[int]) -> list[bool]:
        directions = saes[site].compute_directions(features)
        return list(map(is_structural, compute_promoted_tokens(engine, directions)))

    flag_excluded = flag_structural if exclude.structural else None
    return build_feature_filter(exclude.features, flag_excluded, positions)
