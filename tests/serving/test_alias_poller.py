import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

import corrsteer
from corrsteer.errors import InputError, TransientError
from tests.projects import PACK
from tests.servers import wait_until
from tests.synthetic_model import build_synthetic_model
from tests.tiny_models import build_tiny_model


def test_a_pack_is_downloaded_again_only_if_its_cached_copy_is_corrupt(registry, tmp_path):
    first = corrsteer.load_pack(PACK)
    (cached,) = (tmp_path / "cache").rglob("vectors.safetensors")
    cached.write_bytes(b"damaged")
    assert corrsteer.load_pack(f"{PACK}/1").manifest == first.manifest
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalArtifactRepository, "_download_file", None)
        assert corrsteer.load_pack(PACK).manifest == first.manifest


def test_files_swapped_in_the_registry_are_refused(registry):
    first, second = (path.parent for path in registry.project.store.parent.rglob("pack.json"))
    first.rename(first.with_name("temporary"))
    second.rename(first)
    first.with_name("temporary").rename(second)
    with pytest.raises(InputError, match="not the pack that was registered"):
        corrsteer.load_pack(PACK)


def test_the_poller_loads_a_promotion_and_a_rollback(registry):
    with corrsteer.follow(f"{PACK}@champion", build_synthetic_model(), every=0.05) as champion:
        assert champion.pack.manifest.scale == 1
        assert registry.run_cli("promote", f"{PACK}/2").status == 0
        wait_until(lambda: champion.pack.manifest.scale == 2)
        assert registry.run_cli("rollback", PACK).status == 0
        wait_until(lambda: champion.pack.manifest.scale == 1)


def test_the_last_pack_is_used_during_a_registry_outage_and_restart(registry, caplog):
    def raise_connection_error(*_):
        raise MlflowException("Connection refused")

    with corrsteer.follow(PACK, every=3600) as champion:
        registry.run_cli("promote", f"{PACK}/2")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(MlflowClient, "get_registered_model", raise_connection_error)
            assert champion.refresh().manifest.scale == 1 and "Keeping" in caplog.text
            with corrsteer.follow(PACK, every=3600) as restarted:
                assert restarted.pack.manifest.scale == 1
            for load_uncached in (
                lambda: corrsteer.follow(f"{PACK}/2"),
                lambda: corrsteer.load_pack(PACK),
            ):
                with pytest.raises(TransientError, match="did not answer"):
                    load_uncached()
        assert champion.refresh().manifest.scale == 2 and champion.error is None


def test_a_new_champion_for_other_weights_is_skipped(registry):
    model = build_synthetic_model()
    with corrsteer.follow(PACK, model, every=3600) as champion:
        model.load_state_dict(build_tiny_model().state_dict())
        registry.run_cli("promote", f"{PACK}/2")
        assert champion.refresh().manifest.scale == 1 and "other values" in str(champion.error)


def test_a_missing_store_is_a_transient_error(registry, tmp_path):
    store_directory = registry.project.store.parent
    with corrsteer.follow(PACK, every=3600) as champion:
        registry.run_cli("promote", f"{PACK}/2")
        store_directory.rename(tmp_path / "unmounted")
        assert champion.refresh().manifest.scale == 1 and isinstance(champion.error, TransientError)
        with corrsteer.follow(PACK, every=3600) as restarted:
            assert restarted.pack.manifest.scale == 1
        (tmp_path / "unmounted").rename(store_directory)
        assert champion.refresh().manifest.scale == 2 and champion.error is None


def test_an_unwritable_cache_falls_back_to_a_temporary_directory(
    registry, tmp_path, monkeypatch, caplog
):
    # Below a regular file, since permissions do not restrict root.
    monkeypatch.setenv("CORRSTEER_CACHE", str(registry.root / "rows.csv/cache"))
    assert corrsteer.load_pack(PACK).manifest.scale == 1 and "CORRSTEER_CACHE" in caplog.text
    assert registry.run_cli("pull", PACK, tmp_path / "pulled").status == 0
    with corrsteer.follow(PACK, every=3600) as champion:
        registry.run_cli("promote", f"{PACK}/2")
        assert champion.refresh().manifest.scale == 2 and champion.error is None
