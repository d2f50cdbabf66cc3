"""Control arms for evaluation: random features, and decoding constrained to the labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.batching import Arm, scale_arm
from corrsteer.engine.engine import Engine
from corrsteer.engine.executor import Executor
from corrsteer.engine.inference import map_prompts
from corrsteer.engine.packed_tokens import TokenIds
from corrsteer.engine.prefill import Prefill
from corrsteer.methods.candidates import Candidate
from corrsteer.models.sites import Site

if TYPE_CHECKING:
    from corrsteer.saes.loading import SiteSae

RANDOM_ARM = "random features"
CONSTRAINED_ARM = "labels only"
PRIOR_CORRECTED_ARM = "labels only, prior out"

# A trie maps a token prefix, then the next token, to the indices of the labels that continue so.
TokenPrefix = tuple[int, ...]
LabelTrie = dict[TokenPrefix, dict[int, list[int]]]


def build_random_arm(candidate: Candidate, saes: Mapping[Site, SiteSae], seed: int) -> Arm:
    """Replace `candidate`'s features by random ones, keeping each site's count and vector norm.

    A dynamic candidate keeps its coefficients. It is not refitted to the new directions.
    """
    generator = np.random.default_rng(seed)
    terms, arm = candidate.terms, {}
    if candidate.is_dynamic:
        directions = pd.Series(None, terms.index, object)
        for name, rows in terms.groupby("site"):
            sae = saes[Site.parse(str(name))]
            features = generator.choice(sae.feature_count, len(rows), replace=False).tolist()
            unit_directions = normalize(sae.compute_directions(features), dim=1).numpy()
            directions[rows.index] = pd.Series(list(unit_directions), rows.index)
        return replace(candidate, terms=terms.assign(direction=directions)).build_arm()
    for site, vector in scale_arm(candidate.compute_vectors(), candidate.scale).items():
        coefficients = terms["coefficient"][terms["site"] == str(site)].to_numpy()
        features = generator.choice(
            saes[site].feature_count, len(coefficients), replace=False
        ).tolist()
        direction = torch.tensor(coefficients).float() @ saes[site].compute_directions(features)
        arm[site] = vector.norm() * normalize(direction, dim=0)
    return arm


def compute_label_log_probabilities(
    executor: Executor, prompts: Sequence[TokenIds], labels: Sequence[TokenIds]
) -> Tensor:
    """Return each label's log-probability under constrained decoding: [prompts, labels].

    Only the branching nodes of the label trie contribute, so only the paths to them are scored.
    """
    trie: LabelTrie = {}
    for index, tokens in enumerate(labels):
        for depth, token in enumerate(tokens):
            trie.setdefault(tuple(tokens[:depth]), {}).setdefault(token, []).append(index)
    branches = {path: options for path, options in trie.items() if len(options) > 1}
    # A forward pass over a path also scores the branching nodes that are prefixes of it.
    passes: dict[TokenPrefix, list[TokenPrefix]] = {}
    for prefix in sorted(branches, key=len, reverse=True):
        covering_path = next((path for path in passes if path[: len(prefix)] == prefix), prefix)
        passes.setdefault(covering_path, []).append(prefix)
    length = max(map(len, passes), default=0) + 1
    work = partial(_score_labels, branches, passes, len(labels))
    return torch.tensor(map_prompts(executor, work, prompts, length, length, "Controls"))


def _score_labels(
    branches: LabelTrie,
    passes: dict[TokenPrefix, list[TokenPrefix]],
    label_count: int,
    engine: Engine,
    prefill: Prefill,
    _: object,
) -> list[list[float]]:
    row_count = len(prefill.prompts)
    totals = torch.zeros(row_count, label_count)
    for path, prefixes in passes.items():
        logits = engine.score(prefill, [(*path, 0)] * row_count)[0]
        logits = torch.unflatten(logits, 0, (row_count, -1))
        for prefix in prefixes:
            log_probs = logits[:, len(prefix), list(branches[prefix])].float().log_softmax(-1).cpu()
            for log_prob, indices in zip(log_probs.T, branches[prefix].values(), strict=True):
                totals[:, indices] += log_prob[:, None]
    return totals.tolist()


def generate_constrained_replies(
    executor: Executor, task_format: TaskFormat, test: Sequence[str], validation: Sequence[str]
) -> dict[str, list[str]]:
    """Return each `test` message's most probable label, with and without prior correction.

    The prior is the model's mean probability of each label over the `validation` messages.
    """
    labels, prompt_format = task_format.grading.labels, task_format.prompt
    prompts = prompt_format.encode(executor.tokenizer, [*test, *validation])
    # The end token distinguishes a label from a longer label that it is a prefix of.
    end = executor.end_tokens[:1]
    targets = [tokens + end for tokens in prompt_format.encode_answers(executor.tokenizer, labels)]
    log_probs = compute_label_log_probabilities(executor, prompts, targets)
    test_log_probs, validation_log_probs = log_probs.split([len(test), len(validation)])
    corrected = test_log_probs - validation_log_probs.logsumexp(dim=0)
    scores = {CONSTRAINED_ARM: test_log_probs, PRIOR_CORRECTED_ARM: corrected}
    return {arm: [labels[i] for i in rows.argmax(dim=1).tolist()] for arm, rows in scores.items()}
