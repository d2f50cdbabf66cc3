"""Runs the refit flow in this process. Imports Prefect only after configuring it."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from corrsteer.config.loading import list_pack_names, load_pack_settings
from corrsteer.config.schema import PackSettings
from corrsteer.errors import CorrSteerError
from corrsteer.project import Project
from corrsteer.refit.error_mapping import translate_errors
from corrsteer.refit.prefect_server import configure_prefect, start_ephemeral_server
from corrsteer.utils.console import print_status

if TYPE_CHECKING:
    from corrsteer.refit.result import RefitResult


def run_refits(
    project: Project, names: list[str] | None, *, promote: bool
) -> Iterator[tuple[str, PackSettings, RefitResult | CorrSteerError]]:
    """Refit each pack in `names` (default: all), and yield its name, settings and result.

    An error is yielded, not raised, so that the remaining packs are still refitted.
    """
    packs = {name: load_pack_settings(project, name) for name in names or list_pack_names(project)}
    configure_prefect(project)
    if not os.environ.get("PREFECT_API_URL"):
        print_status("Starting Prefect.")
        start_ephemeral_server(project)
    from corrsteer.refit.flow import refit

    for name, settings in packs.items():
        result: RefitResult | CorrSteerError
        try:
            with translate_errors(project.root):
                # Prefect unwraps the state that the flow returns, which its annotations omit.
                result = cast("RefitResult", refit(name, promote, return_state=True).result())
        except CorrSteerError as error:
            result = error
        except KeyboardInterrupt:
            print_status("Interrupted. Finished stages are kept, and the next refit resumes there.")
            raise
        yield name, settings, result
