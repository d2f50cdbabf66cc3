"""Opens the executor of a stage: a Ray cluster, or an engine in this process."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from corrsteer.config.loading import load_pack_settings
from corrsteer.engine.executor import Executor
from corrsteer.engine.loading import load_engine
from corrsteer.executors.ray_executor import RayExecutor
from corrsteer.models.sites import Positions
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.stage_inputs import ModelInputs


def open_cluster(
    build: BuildArtifacts, inputs: ModelInputs, positions: Positions = "generation"
) -> AbstractContextManager[RayExecutor | None]:
    # Read from params.yaml, not from `inputs`, so that a change to `ray` reruns no stage.
    settings = load_pack_settings(build.project, build.name).ray
    if not settings.workers:
        return nullcontext()
    return RayExecutor(settings, inputs.identity, build.project, inputs.model, positions)


@contextmanager
def open_executor(
    build: BuildArtifacts, inputs: ModelInputs, positions: Positions
) -> Iterator[Executor]:
    with open_cluster(build, inputs, positions) as cluster:
        yield cluster or load_engine(inputs.identity, build.project.root, inputs.model, positions)
