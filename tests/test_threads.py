import os
from unittest import mock

import psutil
import pytest

from corrsteer.utils.runtime import configure_openmp_wait_policy


@pytest.mark.parametrize(
    ("loads", "cores", "environment", "policy"),
    [
        ([100, 0], 2, {}, "PASSIVE"),
        ([20, 10], 2, {}, None),
        ([100, 0, 0, 0], 2, {}, None),
        ([100, 100], 2, {"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE"),
        ([100, 0], 2, {"OMP_NUM_THREADS": "1"}, None),
    ],
    ids=["a busy core", "free cores", "a spare hardware thread", "user policy", "user count"],
)
def test_the_wait_policy_is_passive_only_under_contention(
    monkeypatch, loads, cores, environment, policy
):
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: loads)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: cores)
    with mock.patch.dict(os.environ, environment, clear=True):
        configure_openmp_wait_policy()
        assert os.environ.get("OMP_WAIT_POLICY") == policy
