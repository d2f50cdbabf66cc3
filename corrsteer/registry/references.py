"""Resolves a pack reference, such as `routing@champion`, to a registered version."""

from corrsteer.errors import InputError
from corrsteer.pack.references import REFERENCE_PATTERN, resolve_pack_directory
from corrsteer.registry.client import RegistryClient
from corrsteer.registry.errors import RESTORE_ADVICE
from corrsteer.registry.identity import check_registry
from corrsteer.registry.versions import CHAMPION, Version, list_registered_packs, list_versions


def resolve_version(store: RegistryClient, reference: str) -> Version:
    if resolve_pack_directory(reference):
        raise InputError(
            f"{reference} is a directory, which has no evidence. Name a version: NAME/VERSION."
        )
    if not (match := REFERENCE_PATTERN.fullmatch(reference)):
        raise InputError(
            f'"{reference}" is not a pack. Use NAME, NAME@ALIAS, NAME/VERSION, NAME/latest, '
            "a models:/ URI, or a directory that holds pack.json."
        )
    name, requested = match["name"], match["version"]
    check_registry(store, name)
    if not (versions := list_versions(store, name)):
        registered = ", ".join(list_registered_packs(store)) or "none yet; run `corrsteer refit`"
        raise InputError(f'No pack is registered as "{name}". The registry has: {registered}.')
    if requested == "latest":
        return versions[-1]
    alias = match["alias"] or CHAMPION
    for version in versions:
        if version.number == int(requested) if requested else alias in version.aliases:
            return version
    if requested and 0 < int(requested) < versions[-1].number:
        raise InputError(
            f"{name} has no version {requested}: it was deleted in MLflow. To get it back, "
            f"{RESTORE_ADVICE}. Or `corrsteer promote` another version."
        )
    missing = f"version {requested}" if requested else alias
    raise InputError(
        f"{name} has no {missing}. Its newest version is {versions[-1]}; "
        f"`corrsteer check {name}/latest` gives the gate's verdict on that."
    )
