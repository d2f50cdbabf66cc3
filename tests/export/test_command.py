import gguf
import pytest
import torch

import corrsteer
from tests.projects import PACK
from tests.synthetic_model import build_synthetic_rows, write_rows

EXPORT = ["export", f"{PACK}/1", "--format", "gguf", "--output", "pack.gguf"]


def read_directions(workspace):
    tensors = gguf.GGUFReader(workspace.root / "pack.gguf").tensors
    return {tensor.name: torch.tensor(tensor.data) for tensor in tensors}


def test_an_export_that_fails_the_gate_is_written_only_with_force(workspace):
    # At this scale the pack needs all three layers, and llama.cpp cannot steer the first.
    workspace.update_settings({"variants": ["A"], "calibrate.scales": [0.2]})
    workspace.build()
    refused = workspace.run_cli(*EXPORT)
    assert refused.status == 1 and not (workspace.root / "pack.gguf").exists()
    assert all(word in refused.out for word in ("judged", "exported", "left out", "FAIL gain"))
    forced = workspace.run_json(*EXPORT, "--force")
    assert forced["judged"]["steered"] == 1 and forced["exported"]["gain"] == 0
    assert set(read_directions(workspace)) == {"direction.1", "direction.2"}


@pytest.mark.parametrize("variant", ["A", "T"])
def test_a_pack_fitted_for_all_positions_is_exported_unchanged(workspace, variant):
    workspace.update_settings(
        {"positions": "all", "variants": [variant], "tune.learning_rate": 0.006}
    )
    workspace.build()
    result = workspace.run_json(*EXPORT)
    pack = corrsteer.load_pack(workspace.build_directory / "pack")
    assert result["passed"] and result["exported"] == result["judged"]
    expected = {f"direction.{site.layer}": v for site, v in pack.scaled_vectors().items()}
    torch.testing.assert_close(read_directions(workspace), expected)


def test_the_export_is_evaluated_on_the_guards(workspace):
    write_rows(
        workspace.root / "guard.csv",
        [(t, "dark") for t, _ in build_synthetic_rows(80, signals=["w4"])],
    )
    guard = {"data": "guard.csv", "prompt": "{text}", "answer": "colour", "chat": False}
    workspace.update_settings({"variants": ["A"], "guards.silence": guard | {"max_new_tokens": 1}})
    workspace.update_settings({"calibrate.scales": [1]})
    workspace.build()
    (reason,) = workspace.run_json(*EXPORT)["reasons"]
    assert reason.startswith("guard silence: -100.0 points")


def test_export_rejects_an_unrelated_output_file_and_a_directory_without_force(workspace):
    workspace.update_settings({"variants": ["A"]})
    workspace.build("calibrate")
    export = ["export", workspace.build_directory / "pack", "--output"]
    for output, message in (("rows.csv", "other than an earlier export"), ("new.gguf", "--force")):
        result = workspace.run_cli(*export, output)
        assert result.status == 2 and message in result.err
    for _ in range(2):  # The second run overwrites the first export.
        assert workspace.run_cli(*export, "new.gguf", "--force").status == 0
