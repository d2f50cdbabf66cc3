"""Writes a control vector for llama.cpp."""

from collections.abc import Mapping
from pathlib import Path

from gguf import GGUFWriter
from torch import Tensor

from corrsteer.errors import InputError
from corrsteer.models.sites import Site
from corrsteer.pack.manifest import Manifest
from corrsteer.utils.io import write_atomically


def filter_exportable_vectors(vectors: Mapping[Site, Tensor]) -> dict[Site, Tensor]:
    exportable = {site: vector for site, vector in vectors.items() if site.is_exportable}
    if not exportable:
        raise InputError(
            "This pack steers only before the output of block 1, which llama.cpp cannot. "
            "Set positions: all to fit one that it can apply."
        )
    return exportable


def write_control_vector(path: Path, manifest: Manifest, vectors: Mapping[Site, Tensor]) -> None:
    """Write a GGUF file, in which `direction.N` is added to the output of block N."""
    directions: dict[int, Tensor] = {}
    for site, vector in sorted(vectors.items(), key=lambda item: item[0]):
        directions[site.previous_block_index] = (
            directions.get(site.previous_block_index, 0) + vector
        )
    with write_atomically(path) as temporary_path:
        writer = GGUFWriter(temporary_path, "controlvector")
        writer.add_string("controlvector.model_hint", manifest.model.architecture)
        writer.add_int32("controlvector.layer_count", max(directions))
        writer.add_name(manifest.name)
        writer.add_string("corrsteer.pack_hash", manifest.hash)
        for block, vector in directions.items():
            writer.add_tensor(f"direction.{block}", vector.float().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def is_control_vector(path: Path) -> bool:
    """Whether `path` is empty or a control vector, as opposed to a model's GGUF file."""
    with path.open("rb") as file:
        header = file.read(256)
    return not header or (header.startswith(b"GGUF") and b"controlvector" in header)
