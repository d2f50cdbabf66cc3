import pandas as pd
import pytest
import torch

from corrsteer.models.sites import Site
from corrsteer.saes import cache
from corrsteer.saes.cache import SaeCache
from tests.tiny_models import LAYER_COUNT

CPU = torch.device("cpu")


@pytest.mark.parametrize("resident_count", [0, 1])
def test_results_are_independent_of_sae_cache_capacity(workspace, monkeypatch, resident_count):
    workspace.update_settings({"variants": ["A", "T"]})
    workspace.build("calibrate")
    files = ("features.parquet", "tuned.parquet")
    expected_tables = [pd.read_parquet(workspace.build_directory / name) for name in files]
    directory = workspace.build_directory / "saes"
    sae_bytes = SaeCache.from_directory(directory, workspace.root, CPU)[Site(0)].nbytes
    free_bytes = resident_count * sae_bytes / cache.CACHE_MEMORY_FRACTION
    monkeypatch.setattr(cache, "get_free_memory_bytes", lambda _: free_bytes)

    saes = SaeCache.from_directory(directory, workspace.root, CPU)
    first, second = dict(saes), dict(saes)
    assert [first[site] is second[site] for site in saes] == [
        index < resident_count for index in range(LAYER_COUNT)
    ]
    for path in workspace.project.cache.rglob("*.safetensors"):
        path.unlink()
    workspace.build("calibrate")
    for name, table in zip(files, expected_tables, strict=True):
        pd.testing.assert_frame_equal(pd.read_parquet(workspace.build_directory / name), table)
