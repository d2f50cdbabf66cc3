"""The inputs and timer that the engine and the hook baseline share."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch
from hook_baseline import HookBaseline
from pipeline_utils import CLINC, SHARED_DATA
from sae_lens import TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata

from corrsteer.config.loading import parse_pack
from corrsteer.data.examples import Examples, load_examples
from corrsteer.data.settings import SourceSettings
from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.engine import Engine
from corrsteer.engine.loading import load_engine
from corrsteer.features.collection import PoolingConfig
from corrsteer.features.shard_job import collect_shard
from corrsteer.features.shards import SHARD_EXAMPLES, merge_statistics
from corrsteer.features.table import build_feature_table
from corrsteer.graders.base import Grader
from corrsteer.graders.registry import load_grader
from corrsteer.models.identity import find_model
from corrsteer.models.loading import load_model
from corrsteer.models.sites import Site
from corrsteer.project import Project
from corrsteer.saes.loading import SiteSae
from corrsteer.saes.settings import TrainingSettings
from corrsteer.scaffold.task_inference import infer_task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser):
    parser.add_argument("--data", type=Path, default=SHARED_DATA, help="one directory per data set")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="auto")


def measure_seconds(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def build_untrained_sae(site, hidden_size, features, device="cpu"):
    """Return an SAE with random weights, which is as fast as a trained one."""
    torch.manual_seed(site.layer)
    config = TopKSAEConfig(
        d_in=hidden_size,
        d_sae=features,
        k=TrainingSettings().active,
        device=str(device),
        metadata=SAEMetadata(hook_name=str(site)),
    )
    return TopKSAE(config).requires_grad_(False)


@dataclass
class SpeedComparison:
    engine: Engine
    baseline: HookBaseline
    saes: dict
    examples: Examples
    task_format: TaskFormat
    grade: Grader

    @classmethod
    def from_task(cls, name, arguments):
        """`name` is clinc, or a benchmark of the catalogue."""
        root = Path.cwd()
        if name == "clinc":
            data = str(arguments.data / CLINC.relative_to(SHARED_DATA))
            task = {"data": data} | infer_task(SourceSettings(data=data), root, "text", "topic")
        else:
            task = {"benchmark": name, "data": str(arguments.data / name.split("-")[0])}
        model = {"id": arguments.model, "dtype": arguments.dtype}
        pack = parse_pack(name, {"model": model, "task": task}, root)
        examples = load_examples(pack.task, root, seed=0)
        identity = find_model(arguments.model, None, Project(root)).identity
        engine = load_engine(identity, root, pack.model)
        task_format = TaskFormat.from_task(pack.task, engine.tokenizer, examples.labels)
        baseline_model = load_model(identity, root, dtype=arguments.dtype)
        features = TrainingSettings().expansion * identity.width
        saes = {
            site: SiteSae(build_untrained_sae(site, identity.width, features, engine.device))
            for site in map(Site, range(identity.layers))
        }
        baseline = HookBaseline(baseline_model, task_format.max_new_tokens, engine.end_tokens)
        return cls(
            engine, baseline, saes, examples, task_format, load_grader(task_format.grading, root)
        )

    def encode_prompts(self, examples):
        return self.task_format.prompt.encode(self.engine.tokenizer, list(examples["message"]))

    def grade_completions(self, completions, examples):
        return self.grade(
            [self.engine.decode_answer(self.task_format.prompt, r) for r in completions], examples
        )

    def collect_features(self, fit):
        """Collect feature statistics in shards, as the pipeline does."""
        parts = (
            fit[start : start + SHARD_EXAMPLES] for start in range(0, len(fit), SHARD_EXAMPLES)
        )
        shards = (
            collect_shard(self.engine, self.saes, p, self.task_format, self.grade, PoolingConfig())
            for p in parts
        )
        return build_feature_table(merge_statistics(shard.statistics for shard in shards))

    def collect_with_baseline(self, fit):
        def grade(completions, rows):
            return self.grade_completions(completions, fit.iloc[rows])

        return self.baseline.collect_statistics(self.encode_prompts(fit), grade, self.saes)
