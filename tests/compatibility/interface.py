"""Describes what users' programs depend on: commands, options, settings and JSON keys."""

import tarfile
from pathlib import Path

import typer

from corrsteer.cli.app import app

ARCHIVE = Path(__file__).with_name("release_0_1_0_project.tar.xz")
# In this order, since the last ones move the champion.
JSON_COMMANDS = [
    ["preview"],
    ["list"],
    ["show", "colours"],
    ["check", "colours"],
    ["history", "colours"],
    ["generate", "colours", "w30 w31 w2 w7", "--compare"],
    ["evaluate", "colours", "--data", "rows.csv"],
    ["pull", "colours", "pulled"],
    ["verify", "pulled"],
    ["report", "colours"],
    ["study", "colours", "--part", "sweep"],
    ["rollback", "colours"],
    ["promote", "colours/2"],
]


def extract_project(directory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


def list_options():
    """Return each command's option names, and the positions of its arguments."""
    options = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        flags = [f for p in command.params if p not in arguments for f in p.opts + p.secondary_opts]
        options[name] = [*(f"argument {index}" for index in range(len(arguments))), *sorted(flags)]
    return options


def flatten_json(value, path=""):
    """Return the leaves of a JSON document by dotted path. The items of a list share one path."""
    if isinstance(value, dict) and value:
        children = [flatten_json(item, f"{path}.{key}".lstrip(".")) for key, item in value.items()]
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        children = [flatten_json(item, f"{path}[]") for item in value]
    else:
        return {path: value}
    return {key: leaf for child in children for key, leaf in child.items()}


def list_json_keys(project):
    """Run `JSON_COMMANDS` in the extracted project, and return the keys that each prints."""
    return {
        command[0]: sorted(
            key for key in flatten_json(project.run_json(*command)) if ".weights." not in key
        )
        for command in JSON_COMMANDS
    }


def describe_default_settings(project):
    """Return every setting of a new project's pack with its value."""
    options = ["--data", "rows.csv", "--prompt-column", "text", "--answer-column", "colour"]
    document = project.run_json("init", "new", *options, "--model", "model", "--saes", "saes")
    settings = flatten_json(document["settings"])
    return settings | dict.fromkeys(["task.data", "model.id", "saes.folder"], "a path")
