from datasets import Dataset, DatasetDict
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM

import corrsteer
from tests.projects import PACK
from tests.synthetic_model import build_synthetic_model, build_synthetic_rows
from tests.tiny_models import build_tiny_tokenizer


def test_a_generation_task_of_lm_evaluation_harness_runs_on_a_steered_model(registry):
    rows = Dataset.from_list(
        [{"q": q, "a": a} for q, a in build_synthetic_rows(12, signals=["w4"])]
    )
    task = {
        "task": "colours",
        "custom_dataset": lambda **_: DatasetDict(test=rows),
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "q",
        "doc_to_target": "a",
        "generation_kwargs": {"max_gen_toks": 1, "do_sample": False, "until": []},
        "metric_list": [{"metric": "exact_match"}],
    }
    model, scores = build_synthetic_model(), []
    for scale in (0, 1):
        with corrsteer.load_pack(PACK).steer(model, scale):
            harness = HFLM(model, tokenizer=build_tiny_tokenizer(), batch_size=4)
            results = simple_evaluate(harness, tasks=[dict(task)], bootstrap_iters=0)
        scores.append(results["results"]["colours"]["exact_match,none"])
    assert scores == [0, 1]
