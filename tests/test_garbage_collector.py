import subprocess
import sys

import pytest


def test_a_process_that_imported_triton_exits_without_a_leak_report():
    pytest.importorskip("triton")
    code = "import corrsteer.utils.runtime as r; r.configure_garbage_collector(); import triton"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""
