"""The `corrsteer` command, and its exit statuses."""

import os
import sys
import traceback
from collections.abc import Callable

import typer

from corrsteer.cli import analysis, deployment, inference, pipeline, project, promotion, registry
from corrsteer.cli.output import print_stderr
from corrsteer.errors import CorrSteerError
from corrsteer.project import Project
from corrsteer.registry.project_record import protect_store
from corrsteer.utils.runtime import configure_garbage_collector

MLFLOW_ENVIRONMENT = {
    # The default retries for four minutes if the server goes down during a command.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}

app = typer.Typer(
    help="Find the SAE features that correlate with success, and steer a language model with them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
PANELS: dict[str, dict[str, Callable[..., None]]] = {
    "Build": {
        "init": project.init_project,
        "preview": project.preview_pack,
        "refit": pipeline.refit_packs,
        "up": pipeline.start_services,
    },
    "Evaluate": {
        "list": registry.list_packs,
        "show": registry.show_pack,
        "report": analysis.report_pack,
        "study": analysis.run_study,
        "check": promotion.check_version,
        "promote": promotion.promote_pack,
        "rollback": promotion.roll_back_pack,
        "history": promotion.show_history,
    },
    "Use": {"generate": inference.generate_completion, "evaluate": inference.evaluate_pack},
    "Deploy": {
        "pull": deployment.pull_version,
        "verify": deployment.verify_pack,
        "serve": deployment.serve_pack,
        "export": deployment.export_version,
    },
    "Registry": {
        "backup": registry.back_up_registry,
        "restore": registry.restore_registry,
        "adopt-registry": registry.adopt_registry,
    },
}
for panel, commands in PANELS.items():
    for name, command in commands.items():
        app.command(name, rich_help_panel=panel)(command)
app.command("stage", hidden=True)(pipeline.run_dvc_stage)


def main() -> None:
    configure_garbage_collector()
    for variable, value in MLFLOW_ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    try:
        if current_project := Project.find_nearest():
            protect_store(current_project)
        app(prog_name="corrsteer")
    except (CorrSteerError, OSError) as error:
        print_stderr(f"Error: {error}")
        sys.exit(getattr(error, "exit_status", CorrSteerError.exit_status))
    except Exception:
        # Python's default exit status, 1, is reserved for a negative result, such as a refusal.
        traceback.print_exc()
        sys.exit(CorrSteerError.exit_status)
