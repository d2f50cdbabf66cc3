"""Serves a pack over HTTP."""

from collections.abc import Callable

from corrsteer.pack.references import resolve_pack_directory
from corrsteer.project import Project
from corrsteer.registry.serving_config import ServingConfig
from corrsteer.serving.model import ServedModel
from corrsteer.serving.server import enable_version_logging, open_listener, run_server


def run_pack_server(reference: str, host: str, port: int, on_ready: Callable[[int], None]) -> None:
    """Serve `reference` until interrupted. `on_ready` receives the port that was bound."""
    enable_version_logging()
    directory, project = resolve_pack_directory(reference), Project.find_nearest()
    config = {"follow": "" if directory else reference, "root": project.root if project else "."}
    with open_listener(host, port) as listener:
        run_server(ServedModel(directory, ServingConfig.from_mapping(config)), listener, on_ready)
