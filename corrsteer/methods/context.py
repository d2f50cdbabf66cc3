"""The inputs of a `TrainedMethod`: data, model, SAEs and settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from corrsteer.data.task_data import TaskData
from corrsteer.engine.engine import Engine
from corrsteer.features.logit_lens import build_model_feature_filter
from corrsteer.features.selection import FeatureFilter
from corrsteer.features.shards import compute_example_digests
from corrsteer.methods.base import TrainedMethod
from corrsteer.methods.candidates import Candidate
from corrsteer.methods.gradient.batches import GUARD_ANCHOR_FRACTION, Anchor
from corrsteer.methods.gradient.training_data import TrainingExample, build_training_examples
from corrsteer.methods.settings import FitInputs
from corrsteer.models.sites import Site
from corrsteer.saes.loading import SiteSae
from corrsteer.utils.io import hash_value, read_json, write_json


@dataclass(frozen=True)
class FitContext:
    data: TaskData
    inputs: FitInputs
    engine: Engine
    saes: Mapping[Site, SiteSae]
    features: pd.DataFrame  # the feature table of the fit split
    cache_directory: Path  # specific to the code hash
    # A method appends (task loss, anchor loss) at each step, for the training curve.
    losses: list[tuple[float, float]] = field(default_factory=list)

    def fit(self, method: TrainedMethod[Any]) -> list[Candidate]:
        """Call `method.fit` with the method's own settings section."""
        values = self.inputs.method_settings.get(method.name)
        return method.fit(self, None if values is None else method.settings_class(**values))

    def build_anchors(self) -> list[Anchor]:
        """Return the general prompts, unless the pack never steers them, and anchored guards."""
        data, tokenizer, anchors = self.data, self.engine.tokenizer, []
        if not self.inputs.task_only and self.inputs.trigger == "none":
            anchors.append(Anchor(data.encode_general_prompts(tokenizer, "anchor")))
        for name in self.inputs.anchored_guards:
            task_format = data.guards[name].task_format
            messages = list(data.get_guard_split(name, "fit")["message"])
            prompts = task_format.prompt.encode(tokenizer, messages)
            anchors.append(Anchor(prompts, task_format.max_new_tokens, GUARD_ANCHOR_FRACTION))
        return anchors

    @cached_property
    def feature_filter(self) -> FeatureFilter:
        """The filter that enforces the `exclude` and `positions` settings."""
        return build_model_feature_filter(
            self.engine, self.saes, self.inputs.exclude, self.inputs.positions
        )

    @cached_property
    def training_examples(self) -> list[TrainingExample]:
        """Tokenized prompts and target completions. Cached on disk, as sampling takes minutes."""
        settings = self.inputs.tune
        cache_key = [
            self.inputs.model_dump(include={"identity", "model", "positions", "seed"}),
            [settings.learn_from, settings.samples, str(self.engine.model.dtype)],
            self.data.task_format.to_dict(),
            compute_example_digests(self.data.splits["fit"]),
        ]
        path = self.cache_directory / f"{hash_value(cache_key)[:32]}.json"
        if path.is_file():
            return [TrainingExample(*values) for values in read_json(path)]
        dataset = self.data.get_dataset("fit")
        if examples := build_training_examples(self.engine, *dataset, settings, self.inputs.seed):
            write_json(path, examples)
        return examples
