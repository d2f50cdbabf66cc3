from corrsteer.engine.batching import TokenBudget, plan_batches
from tests.tiny_models import build_tiny_model

LENGTHS = [60, 250, 80, 70]


def test_long_prompt_gets_a_separate_batch_for_one_token_completions():
    budget = TokenBudget(build_tiny_model(), None)
    assert plan_batches(LENGTHS, 20, 1, 1, budget) == [[1], [2, 3, 0]]


def test_long_prompt_shares_a_batch_for_long_completions():
    budget = TokenBudget(build_tiny_model(), None)
    assert plan_batches(LENGTHS, 20, 1, 512, budget) == [[1, 2, 3, 0]]
