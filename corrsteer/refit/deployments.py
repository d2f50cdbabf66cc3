"""A Prefect deployment for each pack, on the schedule that params.yaml gives it."""

import prefect
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import RunnerDeployment
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from corrsteer.config.loading import list_pack_names, load_pack_settings
from corrsteer.project import Project
from corrsteer.refit.flow import refit


def deployments(project: Project) -> list[RunnerDeployment]:
    """Return one deployment for each pack. Projects import this name in flows/deployments.py."""
    return [_build_deployment(project, name) for name in list_pack_names(project)]


def serve(*served: RunnerDeployment) -> None:
    """Serve the deployments until stopped. Their schedules then pause until the next start."""
    prefect.serve(*served, query_seconds=3)


def _build_deployment(project: Project, name: str) -> RunnerDeployment:
    schedule = load_pack_settings(project, name).schedule
    return RunnerDeployment.from_flow(
        refit,
        name=name,
        description=f"Refit `{name}`, and promote it if it passes the gate.",
        parameters={"pack": name},
        schedules=[Cron(schedule.cron, timezone=schedule.timezone)] if schedule else [],
        # Runs queued behind a slow run would all repeat the same work.
        concurrency_limit=ConcurrencyLimitConfig(
            limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
        ),
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
