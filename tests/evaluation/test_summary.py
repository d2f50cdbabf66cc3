import json
import tarfile
from pathlib import Path

import pytest

from corrsteer.evaluation.summary import Summary

ARCHIVES = Path(__file__).parents[1] / "promotion"


@pytest.mark.parametrize("format_version", [1, 2])
def test_stored_summaries_keep_their_keys_order_and_numeric_types(format_version):
    with tarfile.open(ARCHIVES / f"format_{format_version}_project.tar.xz") as archive:
        names = [name for name in archive.getnames() if name.endswith("/summary.json")]
        documents = [json.load(archive.extractfile(name)) for name in names]
    assert documents
    for document in documents:
        assert json.dumps(Summary.model_validate(document).to_dict()) == json.dumps(document)
