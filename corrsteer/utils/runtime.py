"""Garbage collector and OpenMP settings for CorrSteer's processes, never a host application's."""

import atexit
import gc
import os
import sys

YOUNG_COLLECTIONS_PER_FULL_COLLECTION = 1000
CPU_SAMPLE_SECONDS = 0.2
# In cores. A lower load is attributed to the project's MLflow and Prefect servers.
BUSY_CORE_THRESHOLD = 0.75


def configure_garbage_collector() -> None:
    """Make full collections rare: traversing the libraries took a third of a short stage's time.

    The young generations keep their thresholds, so tensors in reference cycles do not accumulate.
    """
    gc.set_threshold(*gc.get_threshold()[:2], YOUNG_COLLECTIONS_PER_FULL_COLLECTION)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    # Triton, which torch imports on Linux, would report uncollected objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()


def configure_openmp_wait_policy() -> None:
    """Set OMP_WAIT_POLICY=PASSIVE if the cores are contended. Call it before importing torch.

    OpenMP's threads spin between operations, which doubles the speed on idle cores but is much
    slower under contention. The policy changes no result, and a user's setting takes precedence.
    """
    import psutil  # The serving install has no psutil, and every command imports this module.

    if os.environ.keys() & {"OMP_NUM_THREADS", "OMP_WAIT_POLICY"}:
        return
    cpu_percentages = psutil.cpu_percent(CPU_SAMPLE_SECONDS, percpu=True)
    idle_cores = len(cpu_percentages) - sum(cpu_percentages) / 100
    thread_count = psutil.cpu_count(logical=False) or len(cpu_percentages)
    if thread_count - idle_cores >= BUSY_CORE_THRESHOLD:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
