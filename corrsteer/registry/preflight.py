"""Finds a registry state that would fail a refit, before the refit's stages run."""

from contextlib import suppress

from corrsteer.errors import TransientError
from corrsteer.project import Project
from corrsteer.registry.client import has_store, open_store
from corrsteer.registry.event_log import PromotionEventLog
from corrsteer.registry.identity import check_registry_for_build
from corrsteer.registry.versions import EVENT_LOG_TAG, find_registered_model


def check_registry_before_refit(project: Project, name: str) -> None:
    if not has_store(project):
        return
    # A server that is down may be up again by the `register` stage, and finished stages are kept.
    with suppress(TransientError), open_store(project) as store:
        check_registry_for_build(store, name)
        if (model := find_registered_model(store, name)) and EVENT_LOG_TAG in model.tags:
            PromotionEventLog(store, name).check_writable()
