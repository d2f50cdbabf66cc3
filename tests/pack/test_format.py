import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from pandera.config import config_context

import corrsteer
from corrsteer.errors import CorrSteerError, InputError
from corrsteer.models.sites import Site
from corrsteer.models.tokenizer_signature import TokenizerIdentity
from corrsteer.pack.manifest import Grading, read_manifest, write_manifest
from corrsteer.pack.schemas import PACK_FEATURES
from corrsteer.prompts.formatting import PromptFormat
from corrsteer.utils.io import hash_value, read_json
from corrsteer.utils.parquet import read_table
from tests.packs import make_pack
from tests.projects import ProjectFixture
from tests.synthetic_model import PLANTED, build_synthetic_model
from tests.tiny_models import HIDDEN_SIZE, build_random_arm, build_tiny_tokenizer

ARM = build_random_arm([Site(0), Site(2)])


def test_a_pack_round_trips_through_files_and_pickle(tmp_path):
    make_pack(tmp_path, ARM)
    pack = pickle.loads(pickle.dumps(corrsteer.load_pack(tmp_path)))  # As sent to a worker.
    torch.testing.assert_close(dict(pack.vectors), ARM, atol=0, rtol=0)
    assert list(pack.features["layer"]) == [0, 2]


def test_a_format_1_pack_loads_with_its_labels_features_and_vectors():
    pack = corrsteer.load_pack(Path(__file__).with_name("format_1"))
    assert pack.manifest.grading.labels == ["red", "green", "blue"]
    assert list(pack.features["site"]) == ["blocks.1.hook_resid_post"]
    assert pack.scaled_vectors()[Site(1)].tolist() == [number / 2 for number in range(32)]


def test_a_format_2_pack_loads_and_steers():
    pack = corrsteer.load_pack(Path(__file__).with_name("format_2"))
    assert pack.manifest.hash.startswith("acb0b216a5547f38")
    assert list(pack.features["feature"]) == [PLANTED]
    model, tokenizer = build_synthetic_model(), build_tiny_tokenizer()
    assert pack.generate(model, tokenizer, "w30 w31 w2 w7") == ["green"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("format_1", "6101241fbd1fef8efe674ca76b07688943278658298c9df5302fadaed94b53cd"),
        ("format_2", "acb0b216a5547f38848a7042d11313adeeb10fe93fe54bc062447c4920677666"),
    ],
)
def test_a_released_formats_hash_ignores_later_fields(name, expected):
    manifest = read_manifest(Path(__file__).with_name(name))
    later = replace(manifest, end_tokens=[5], prompt=replace(manifest.prompt, date="2020-01-01"))
    assert manifest.hash == later.hash == expected


def test_a_format_2_manifest_is_written_back_with_its_own_keys(tmp_path):
    fixture = Path(__file__).with_name("format_2")
    write_manifest(shutil.copytree(fixture, tmp_path / "pack"), read_manifest(fixture))
    assert read_json(tmp_path / "pack/pack.json") == read_json(fixture / "pack.json")


def test_a_format_3_manifest_round_trips_with_a_fixed_hash(tmp_path):
    fixture = Path(__file__).with_name("format_2")
    old = read_manifest(fixture)
    manifest = replace(
        old,
        format_version=3,
        tokenizer=TokenizerIdentity.from_tokenizer(build_tiny_tokenizer(), uses_chat_template=True),
        end_tokens=[2, 20],
        prompt=replace(old.prompt, date="2020-01-01"),
    )
    write_manifest(shutil.copytree(fixture, tmp_path / "pack"), manifest)
    assert read_manifest(tmp_path / "pack") == manifest
    assert manifest.hash == "d5b1aecf993949e8a8d5a8449a7fe8e0a972b03488ba28c2f315209381052aa9"


@pytest.mark.parametrize(
    ("version", "section", "key"),
    [(3, None, "future"), (3, "prompt", "future"), (2, "prompt", "date"), (2, None, "end_tokens")],
)
def test_a_key_that_the_format_lacks_is_rejected(tmp_path, version, section, key):
    make_pack(tmp_path, ARM, format_version=version)
    content = read_json(tmp_path / "pack.json")
    del content["checksum"]
    (content[section] if section else content)[key] = "2020-01-01"
    (tmp_path / "pack.json").write_text(json.dumps(content | {"checksum": hash_value(content)}))
    with pytest.raises(InputError, match=f"{key}', which this CorrSteer does not know"):
        corrsteer.load_pack(tmp_path)


def test_the_hash_covers_behaviour_and_not_origin(tmp_path):
    def compute_hash(vectors=ARM, **fields):
        return make_pack(tmp_path, vectors, **fields).manifest.hash

    assert compute_hash() == compute_hash(name="other", origin={"data": "elsewhere.csv"})
    others = [
        compute_hash(scale=2.0),
        compute_hash(grading=Grading("exact", "colour", [], 1)),
        compute_hash(prompt=PromptFormat("Q {text}")),
        compute_hash(build_random_arm([Site(0)])),
        compute_hash(prompt=PromptFormat("{text}", chat=False, date="2020-01-01")),
        compute_hash(end_tokens=[2]),
        compute_hash(tokenizer=TokenizerIdentity(64, {})),
    ]
    assert len({compute_hash(), *others}) == 8


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("vectors.safetensors", lambda b: b[:-1] + b"x", "vectors.safetensors does not match"),
        ("features.parquet", lambda b: b[:-9], "features.parquet does not match"),
        (
            "pack.json",
            lambda b: b.replace(b'"scale": 1.0', b'"scale": 2.0'),
            "pack.json does not match",
        ),
        ("pack.json", lambda b: b.replace(b'"tiny"', b'"tinx"'), "pack.json does not match"),
        (
            "pack.json",
            lambda b: b.replace(b'"features.parquet"', b'"../features.parquet"'),
            "names '../features.parquet', which is outside",
        ),
        ("pack.json", lambda b: b[:50], "pack.json is damaged"),
        ("pack.json", lambda b: b.replace(b'_version": 3', b'_version": 4'), "format version 4"),
    ],
)
def test_a_corrupt_pack_is_rejected_with_the_file_name(tmp_path, name, corrupt, message):
    make_pack(tmp_path, ARM)
    (tmp_path / name).write_bytes(corrupt((tmp_path / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        corrsteer.load_pack(tmp_path)
    result = ProjectFixture(tmp_path).run_cli("verify", tmp_path)
    assert result.status == 1 and message in result.out


def test_a_symlink_is_accepted_only_if_its_target_is_in_the_pack_directory(tmp_path):
    directory = tmp_path / "pack"
    make_pack(directory, ARM)
    link = directory / "vectors.safetensors"
    link.symlink_to(link.rename(directory / "..data"))
    assert ProjectFixture(tmp_path).run_cli("verify", directory).status == 0
    link.unlink()
    link.symlink_to((directory / "..data").rename(tmp_path / "elsewhere"))
    with pytest.raises(InputError, match=r"vectors\.safetensors is a link that leaves"):
        corrsteer.load_pack(directory)


@pytest.mark.parametrize(("value", "message"), [(0.0, "all zero"), (float("nan"), "not finite")])
def test_a_pack_of_zeros_or_nan_is_never_written(tmp_path, value, message):
    with pytest.raises(CorrSteerError, match=message):
        make_pack(tmp_path, {Site(0): torch.full((HIDDEN_SIZE,), value)})
    assert not list(tmp_path.iterdir())


def test_the_environment_cannot_disable_schema_validation(tmp_path):
    path = tmp_path / "features.parquet"
    make_pack(tmp_path, ARM).features.assign(coefficient=float("inf")).to_parquet(path)
    with config_context(validation_enabled=False):
        assert PACK_FEATURES.validate(pd.read_parquet(path)) is not None
        with pytest.raises(CorrSteerError, match=r"coefficient +finite +inf"):
            read_table(path, PACK_FEATURES)


def test_loading_a_directory_imports_no_pipeline_library(tmp_path):
    make_pack(tmp_path, ARM)
    code = "import corrsteer, sys; corrsteer.load_pack(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split()
    assert "torch" in modules
    libraries = {"mlflow", "dvc", "prefect", "sae_lens", "datasets", "pandas", "pydantic"}
    assert not libraries & set(modules)
