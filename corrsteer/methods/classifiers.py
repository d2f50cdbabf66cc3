"""Classifier controls for label tasks: logistic regression on fixed representations."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from corrsteer.data.splits import SPLITS
from corrsteer.data.task_data import TaskData
from corrsteer.engine.executor import Executor
from corrsteer.engine.inference import record_last_prompt_states
from corrsteer.models.sites import Site

# The layers that the linear probe chooses among, as fractions of the model's depth.
PROBE_DEPTHS = (0.5, 0.67, 0.83, 1.0)
# Inverse strengths of the L2 penalty, chosen on validation.
INVERSE_PENALTIES = (0.01, 0.1, 1.0)
MAX_TRAINING_ROWS = 2000
MAX_ITERATIONS = 1000


def select_classifier_splits(data: TaskData) -> dict[str, pd.DataFrame] | None:
    """Return the rows of each split, or None unless each example has one of several labels."""
    task_format = data.task_format
    if not task_format.grading.labels or not task_format.answers_are_replies:
        return None
    splits = {name: data.splits[name].head(MAX_TRAINING_ROWS) for name in SPLITS}
    if task_format.grader_class.is_multilabel or splits["fit"]["answer"].nunique() < 2:
        return None
    return splits | {"test": data.splits["test"]}


def predict_labels(
    splits: Mapping[str, pd.DataFrame], representations: Sequence[Mapping[str, Tensor]]
) -> list[str]:
    """Return the test labels under the representation and penalty that are best on validation.

    Each of `representations` maps a split to its features [rows, dimensions].
    """

    def fit_and_score(features: Mapping[str, Tensor], penalty: float) -> tuple[float, list[str]]:
        regression = LogisticRegression(C=penalty, max_iter=MAX_ITERATIONS)
        classifier = make_pipeline(StandardScaler(), regression)
        classifier.fit(features["fit"].numpy(), list(splits["fit"]["answer"]))
        predictions = classifier.predict(features["validation"].numpy())
        score = float(np.mean(predictions == splits["validation"]["answer"].to_numpy()))
        return score, classifier.predict(features["test"].numpy()).tolist()

    results = (fit_and_score(item, c) for item in representations for c in INVERSE_PENALTIES)
    return max(results, key=lambda result: result[0])[1]


def predict_with_linear_probe(
    executor: Executor, data: TaskData, layer_count: int
) -> list[str] | None:
    """Classify the unsteered hidden state of the last prompt token. None if not a label task."""
    if (splits := select_classifier_splits(data)) is None:
        return None
    sites = sorted({Site(max(0, round(depth * layer_count) - 1)) for depth in PROBE_DEPTHS})
    states = {
        name: record_last_prompt_states(
            executor,
            data.task_format.prompt.encode(executor.tokenizer, list(rows["message"])),
            sites,
        )
        for name, rows in splits.items()
    }
    return predict_labels(splits, [{name: states[name][site] for name in states} for site in sites])
