"""Control arms, drift metrics and the logit lens, against plain forward passes."""

import pandas as pd
import pytest
import torch

from corrsteer.engine.engine import Engine
from corrsteer.evaluation.drift import REPLY_TOKENS, DriftProbe
from corrsteer.features.logit_lens import is_structural
from corrsteer.methods.candidates import Candidate, add_directions
from corrsteer.methods.controls import build_random_arm, compute_label_log_probabilities
from corrsteer.models.sites import Site
from corrsteer.saes.loading import SiteSae
from tests import tiny_models as tiny
from tests.synthetic_model import build_axis_sae


def test_label_probabilities_are_renormalized_at_each_trie_branch():
    model, prompts = tiny.build_tiny_model(), tiny.build_random_prompts(6)
    actual = compute_label_log_probabilities(
        Engine(model, None), prompts, [[8, 2], [11, 8, 2], [11, 9, 2]]
    )
    for prompt, row in zip(prompts, actual, strict=True):
        logits = model(torch.tensor([[*prompt, 11]])).logits[0]
        first, second = logits[-2, [8, 11]].softmax(0), logits[-1, [8, 9]].softmax(0)
        expected = torch.cat([first[:1], first[1] * second])
        torch.testing.assert_close(row.exp(), expected, atol=1e-4, rtol=1e-3)


def test_random_control_preserves_sites_feature_counts_and_norms():
    saes = {Site(layer): SiteSae(build_axis_sae(Site(layer))) for layer in range(3)}
    rows = [
        (str(Site(layer)), layer, f, 2.0 + f, "random") for layer, f in [(0, 1), (0, 2), (2, 3)]
    ]
    terms = pd.DataFrame(rows, columns=["site", "layer", "feature", "coefficient", "chosen_by"])
    candidate = Candidate("T", add_directions(terms, saes), scale=0.5)
    control = build_random_arm(candidate, saes, seed=0)
    sizes = {
        site: (int(v.count_nonzero()), round(v.norm().item(), 4)) for site, v in control.items()
    }
    assert sizes == {Site(0): (2, 2.5), Site(2): (1, 2.5)}
    assert not torch.equal(control[Site(0)], candidate.build_arm()[Site(0)])


def test_token_agreement_matches_plain_forward_passes():
    model, prompts, site = tiny.build_tiny_model(), tiny.build_random_prompts(30), Site(1)
    arm, matches = tiny.build_random_arm([site], strength=1.0), []
    for prompt in prompts:
        completion = tiny.generate_reference(model, prompt, REPLY_TOKENS, {})[0]
        ids = torch.tensor([prompt + completion[:-1]])
        delta = (torch.arange(ids.shape[1]) >= len(prompt) - 1)[:, None] * arm[site]
        with model.model.layers[1].register_forward_hook(lambda _m, _a, out, v=delta: out + v):
            matches.append(
                model(ids).logits[0, len(prompt) - 1 :].argmax(-1) == torch.tensor(completion)
            )

    probe = DriftProbe(Engine(model, None), prompts)
    (first,), completions = probe.measure_first_tokens([arm]), probe.measure_replies(arm)
    assert first.value == sum(bool(row[0]) for row in matches) / 30
    assert completions.value == pytest.approx(torch.cat(matches).double().mean().item())
    assert 0 < first.lower < first.value < 1 and 0 < completions.lower < completions.value < 1


@pytest.mark.parametrize(
    ("tokens", "structural"),
    [([":", "\n\n", "<|im_end|>", " the"], True), ([" bank", "銀行", "42", ","], False)],
)
def test_punctuation_and_markup_are_structural(tokens, structural):
    assert is_structural(tokens) == structural
