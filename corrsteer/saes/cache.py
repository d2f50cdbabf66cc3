"""A mapping from site to SAE that keeps only as many SAEs loaded as fit in device memory."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd
import torch

from corrsteer.errors import InputError
from corrsteer.models.devices import get_free_memory_bytes
from corrsteer.models.sites import Site
from corrsteer.saes.loading import SiteSae, load_sae
from corrsteer.saes.schemas import SAES
from corrsteer.utils.parquet import read_table

# The fraction of free memory that resident SAEs may use. The rest is for batches.
CACHE_MEMORY_FRACTION = 0.5


class SaeCache(Mapping[Site, SiteSae]):
    def __init__(self, root: Path, device: torch.device) -> None:
        self._root, self._device = root, device
        self._remaining_bytes = CACHE_MEMORY_FRACTION * get_free_memory_bytes(device)
        self._locations: dict[Site, tuple[str, str]] = {}  # (release, location)
        self._unverified_hashes: dict[Site, str] = {}
        self._resident: dict[Site, SiteSae] = {}
        self._transient: dict[Site, SiteSae] = {}

    @classmethod
    def from_directory(cls, directory: Path, root: Path, device: torch.device) -> SaeCache:
        return cls.from_records(read_table(directory / "saes.parquet", SAES), root, device)

    @classmethod
    def from_records(cls, records: pd.DataFrame, root: Path, device: torch.device) -> SaeCache:
        """Create a cache from a `SAES` table. Each SAE's hash is verified when it first loads."""
        cache = cls(root, device)
        for record in records.to_dict("records"):
            site = Site.parse(record["site"])
            cache._locations[site] = record["release"], record["location"]
            cache._unverified_hashes[site] = record["hash"]
        return cache

    def put(self, site: Site, sae: SiteSae) -> None:
        self._locations[site] = sae.release, sae.location
        # No eviction: sites are accessed cyclically, so an LRU policy would miss every time.
        if sae.nbytes <= self._remaining_bytes:
            self._resident[site] = sae
            self._remaining_bytes -= sae.nbytes
        else:
            self._transient = {site: sae}

    def __getitem__(self, site: Site) -> SiteSae:
        if sae := self._resident.get(site) or self._transient.get(site):
            return sae
        self._transient = {}
        sae = load_sae(*self._locations[site], self._root, self._device)
        if site in self._unverified_hashes and sae.compute_hash() != self._unverified_hashes[site]:
            raise InputError(
                f"The SAE {sae.release} {sae.location} has changed since it was checked. "
                "Run `dvc repro --force` to build on the new weights."
            )
        self._unverified_hashes.pop(site, None)
        self.put(site, sae)
        return sae

    def __contains__(self, site: object) -> bool:
        return site in self._locations

    def __iter__(self) -> Iterator[Site]:
        return iter(sorted(self._locations))

    def __len__(self) -> int:
        return len(self._locations)
