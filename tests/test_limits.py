"""Input at a limit is accepted, and input above it is rejected with the limit's value."""

import os

import pandas as pd
import pytest

import corrsteer
from corrsteer.errors import InputError
from corrsteer.models.sites import Site
from tests.packs import make_pack
from tests.projects import ProjectFixture
from tests.synthetic_model import build_synthetic_rows, write_rows
from tests.tiny_models import build_random_arm

INIT = ["init", "new", "--prompt-column", "text", "--answer-column", "colour", "--data"]
TOO_LONG = "w20 " * 300


@pytest.mark.parametrize("sizes", [[2.5], [1.25, 1.25]], ids=["a file", "a directory"])
def test_more_than_2_gib_of_data_is_rejected_before_reading(workspace, sizes):
    (workspace.root / "many").mkdir()
    files = [
        write_rows(workspace.root / f"many/{n}.csv", build_synthetic_rows(9))
        for n in range(len(sizes))
    ]
    for file, size in zip(files, sizes, strict=True):
        os.truncate(file, int(size * 2**30))  # A sparse file uses no disk space.
    data, message = "many" if files[1:] else "many/0.csv", "holds 2.50 GiB, and at most 2 GiB"
    result = workspace.run_cli(*INIT, data)
    assert result.status == 2 and message in result.err
    workspace.update_settings({"task.data": data})
    with pytest.raises(InputError, match=message):
        workspace.build("resolve")


def test_a_text_of_a_million_characters_is_read_and_a_longer_one_is_not(workspace):
    workspace.write_rows([("x" * 10**6, "red"), *build_synthetic_rows(30)])
    assert sum(workspace.run_json("preview")["splits"].values()) == 31
    workspace.write_rows([*build_synthetic_rows(30), ("x" * (10**6 + 1), "red")])
    result = workspace.run_cli("preview")
    assert result.status == 0 and "cell is too long: 1 (rows.csv, line 32)" in result.out
    assert "has 1,000,001 characters, and at most 1,000,000" in result.out


@pytest.mark.parametrize("file", ["rows.csv", "general.csv"])
def test_a_prompt_beyond_the_models_context_is_skipped_before_weights_load(workspace, file, capsys):
    write_rows(workspace.root / "general.csv", build_synthetic_rows(300))
    workspace.update_settings({"general_prompts": {"data": "general.csv", "column": "text"}})
    write_rows(workspace.root / file, [*build_synthetic_rows(300), (TOO_LONG, "red")])
    workspace.build("prepare")
    expected = f"too long: 1 ({file}, line 302). First: it has 301 tokens, and the context allows"
    assert expected in capsys.readouterr().err
    for table in (workspace.build_directory / "examples").glob("*.parquet"):
        assert not pd.read_parquet(table).isin([TOO_LONG.strip()]).any(axis=None)


def test_a_thousand_labels_are_accepted_and_more_are_not(workspace):
    labels = ["red", "green", "blue", *(f"shade {number}" for number in range(997))]
    workspace.update_settings({"task.labels": labels})
    assert len(workspace.run_json("preview")["labels"]) == 1000
    workspace.update_settings({"task.labels": [*labels, "dark"]})
    result = workspace.run_cli("preview")
    assert result.status == 2 and "task.labels: there are 1,001, and at most 1,000" in result.err


@pytest.mark.parametrize("name", ["pack.json", "vectors.safetensors", "features.parquet"])
def test_a_packs_file_of_more_than_64_mib_is_rejected_before_reading(tmp_path, name):
    make_pack(tmp_path, build_random_arm([Site(0)]))
    os.truncate(tmp_path / name, 65 * 2**20)
    with pytest.raises(InputError, match=f"{name} holds 65.0 MiB, .* at most 64 MiB"):
        corrsteer.load_pack(tmp_path)
    assert ProjectFixture(tmp_path).run_cli("verify", tmp_path).status == 1
