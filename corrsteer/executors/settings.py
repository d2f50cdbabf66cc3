"""The `ray` section of a pack."""

from pydantic import Field

from corrsteer.utils.settings import Settings


class RaySettings(Settings):
    workers: int = Field(0, ge=0)
    """Copies of the model for `generate`, `calibrate` and `evaluate`. With 0, Ray is not used."""
    gpus: int | None = Field(None, ge=0)
    """GPUs per worker. By default 1 if the cluster has any, unless `model.device` is `cpu`."""
    cpus: int | None = Field(None, ge=1)
    """CPUs per worker. By default this machine's divided by `workers`, or 1 with `RAY_ADDRESS`."""
