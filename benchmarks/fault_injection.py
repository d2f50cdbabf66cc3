"""Injects faults into real refits at random points, and checks that the next refit recovers.

    python -m benchmarks.fault_injection [--seed N] [--only TRIAL...]

Linux only. A reference refit of the tests' synthetic model runs first. Each trial starts from a
copy of that project with one stage undone and only the old champion in its registry. Later stages
then run again unless the interrupted stage's outputs are byte-identical.
"""

import argparse
import json
import math
import os
import random
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from ruamel.yaml import YAML

from corrsteer.features.shards import SHARD_EXAMPLES
from corrsteer.pipeline.stage_inputs import STAGES
from corrsteer.registry.project_record import get_tracked_path, list_record_paths
from corrsteer.utils.io import read_json
from tests.auditing import build_audit_environment
from tests.projects import PACK, SCRIPTS, ProjectFixture
from tests.servers import find_free_port, run_server, wait_for_exit
from tests.synthetic_model import HARD_SIGNALS, SIGNALS, build_synthetic_rows, save_synthetic_model

STEPS = (*STAGES, "gate")
KILL_COUNT = 20
GRADER = """\
import contextlib, os, time

def grade(reply, answer, row):
    if os.environ.get("DVC_STAGE", "").startswith("generate"):
        with contextlib.suppress(OSError), open("../answered", "a") as call_log:
            call_log.write(".")
        time.sleep(0.002)
    return reply.strip() == answer
"""


class Refit:
    """A running `corrsteer refit`, with the time of each write and of each stage's end."""

    def __init__(self, workspace):
        log = workspace.root.with_name("audit.log")
        log.write_text("")
        self.process = workspace.start(
            "corrsteer", "refit", **build_audit_environment(log, os.environ.get("PYTHONPATH"))
        )
        self.root, self.log, self.lines = str(workspace.root), log.open(), []
        self.times = [[time.monotonic()]]  # for each step so far: its start, then its writes
        self.reader = threading.Thread(target=self._read)
        self.reader.start()

    def _read(self):
        for line in self.process.stderr:
            self.lines.append(line.strip())
            if line.startswith(f"{PACK}: {STEPS[len(self.times) - 1]} "):
                self.times.append([time.monotonic()])

    def wait_for_write(self, step, write=0, seconds=math.inf):
        """Return at write number `write` of `step`, after `seconds`, or when the refit exits."""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            if (len(self.times) - 1, len(self.times[-1]) - 1) >= (step, write):
                return
            if not (line := self.log.readline()):
                time.sleep(0.002)
            elif (event := json.loads(line))[0] == "written" and event[1].startswith(self.root):
                self.times[-1].append(time.monotonic())

    def list_processes(self):
        with suppress(psutil.NoSuchProcess):
            refit = psutil.Process(self.process.pid)
            return [refit, *refit.children(recursive=True)]
        return []

    def wait(self):
        self.process.stdout.read()
        self.reader.join()
        return self.process.wait()


def kill_refit(processes):
    processes[0].kill()


def kill_largest(processes):
    """Kill the process with the most memory, as the out-of-memory killer does."""
    max(processes, key=lambda process: process.memory_info().rss).kill()


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def fill_disk(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_FSIZE, (0, 0))


def send_interrupt(processes):
    processes[0].send_signal(signal.SIGINT)


def create_project_with_champion(directory):
    """A project whose champion is weak, and whose next refit has every stage to run."""
    rows = build_synthetic_rows(2400, [*SIGNALS, *HARD_SIGNALS])
    workspace = ProjectFixture.create(
        directory / "first/p", save_synthetic_model(directory / "planted"), rows
    )
    (workspace.root / "tallied.py").write_text(GRADER)
    workspace.update_settings(
        {"task.grader": "tallied:grade", "task.labels": [], "task.max_new_tokens": 1}
    )
    workspace.update_settings({"variants": ["S"], "calibrate.scales": [1]})
    workspace.build()
    assert workspace.run_gate()[1].outcome == "promoted"
    workspace.update_settings({"variants": ["S", "A", "P", "T"], "calibrate.scales": [1, 2]})
    return workspace


def copy_with_step_undone(finished, initial, step, directory):
    workspace = finished.copy(directory / "p", "store", "runs", "tmp", "champion")
    shutil.copytree(initial.project.store.parent, workspace.project.store.parent)
    for record_path in list_record_paths(workspace.project):  # They are ahead of the earlier store.
        record_path.unlink(missing_ok=True)
    shutil.copy(get_tracked_path(initial.project), get_tracked_path(workspace.project))
    yaml, path = YAML(), workspace.root / "dvc.lock"
    lock = yaml.load(path)
    for output in lock["stages"].pop(f"{step}@{PACK}", {}).get("outs", []):
        output_path = workspace.root / output["path"]
        shutil.rmtree(output_path) if output_path.is_dir() else output_path.unlink()
    yaml.dump(lock, path)
    workspace.run("dvc", "gc", "--workspace", "--force")
    return workspace


@contextmanager
def poll_champion(workspace):
    """Yield a growing list of the champion hashes pulled in a thread. A failed pull raises."""
    champion_hashes, stop_event = [], threading.Event()

    def poll():
        while not stop_event.wait(0.5):
            champion_hashes.append(workspace.get_champion_hash())

    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(poll)
        try:
            yield champion_hashes
        finally:
            stop_event.set()
        work.result()


def clear_shard_cache(workspace):
    """Delete the cached shards, and return the grader's emptied call log."""
    shutil.rmtree(workspace.project.cache / PACK / "shards")
    (call_log := workspace.root.with_name("answered")).write_text("")
    return call_log


def inject_fault(workspace, step, fault, times, generator):
    """Apply `fault` at a random time before a random write of `step`."""
    if step == "generate":
        clear_shard_cache(workspace)
    write = generator.randrange(len(times) - 1)
    delay = generator.uniform(0, times[write + 1] - times[write])
    refit = Refit(workspace)
    refit.wait_for_write(STEPS.index(step), write)
    refit.wait_for_write(STEPS.index(step), write + 1, delay)
    processes, interrupted_step = refit.list_processes(), STEPS[len(refit.times) - 1]
    fault(processes)
    status = refit.wait()
    assert not wait_for_exit(processes, timeout_seconds=5)
    last_line = f": {refit.lines[-1][:110]}" if fault in (fill_disk, send_interrupt) else ""
    if interrupted_step != step:  # It had fewer writes to make than the reference refit.
        return None
    position = f"after write {write} of {len(times) - 1}"
    return f"{fault.__name__} in {interrupted_step}, {position}; exit {status}{last_line}"


def kill_in_a_shard(workspace, generator):
    """Kill the refit in mid-shard, an interval too short for a random time to hit."""
    call_log, answers = (
        clear_shard_cache(workspace),
        generator.randrange(SHARD_EXAMPLES, 3 * SHARD_EXAMPLES),
    )
    refit = Refit(workspace)
    refit.wait_for_write(STEPS.index("generate"), write=1)
    while call_log.stat().st_size < answers:
        assert refit.process.poll() is None, refit.lines
        time.sleep(0.001)
    kill_all(refit.list_processes())
    return f"kill_all in generate, after {call_log.stat().st_size} answers; exit {refit.wait()}"


def damage_shard(workspace, generator):
    shard = generator.choice(sorted(workspace.project.cache.rglob("*.safetensors")))
    content = bytearray(shard.read_bytes())
    content[generator.randrange(len(content))] ^= 1
    shard.write_bytes(content)
    return "one bit of a shard flipped"


SHARD_FAULTS = (damage_shard, kill_in_a_shard)


def plan_trials(generator):
    steps = [*STEPS, "generate", "generate", "generate"]
    steps += generator.sample(STEPS, KILL_COUNT - len(steps))
    yield from ((step, generator.choice([kill_refit, kill_largest, kill_all])) for step in steps)
    yield from ((step, fill_disk) for step in ("generate", generator.choice(STAGES), "register"))
    yield from ((step, send_interrupt) for step in ("generate", "register"))
    yield from (("generate", fault) for fault in SHARD_FAULTS)


def run_trials(directory, generator, only):
    initial = create_project_with_champion(directory)
    finished = initial.copy(directory / "finished/p", "build", "cache")
    reference_refit = Refit(finished)
    reference_refit.wait_for_write(len(STEPS))
    assert reference_refit.wait() == 0, reference_refit.lines
    old, new = initial.get_champion_hash(), finished.get_champion_hash()
    assert old != new
    fit = read_json(finished.build_directory / "metrics/prepare.json")["fit"]

    pending = [
        trial for n, trial in enumerate(plan_trials(generator), start=1) if not only or n in only
    ]
    for number, (step, fault) in enumerate(pending, start=1):
        workspace = copy_with_step_undone(finished, initial, step, directory / str(number))
        call_log = directory / f"{number}/answered"
        call_log.write_text("." * fit)
        times = reference_refit.times[STEPS.index(step)]
        with poll_champion(workspace) as champion_hashes:
            description = (
                fault(workspace, generator)
                if fault in SHARD_FAULTS
                else inject_fault(workspace, step, fault, times, generator)
            )
            if description is None:
                pending.append((step, fault))
                continue
            print(f"{number:2}. {description}", flush=True)
            workspace.run("corrsteer", "refit")
        repeated = len(call_log.read_text()) - fit
        assert workspace.result() == finished.result() and workspace.get_champion_hash() == new
        assert repeated <= SHARD_EXAMPLES and champion_hashes and set(champion_hashes) <= {old, new}
        assert workspace.run_json("show", f"{PACK}/latest")["version"] == 2
        history = workspace.run_json("history", PACK)["history"]
        assert [event["version"] for event in history] == [1, 2]
        print(
            f"    same pack; {repeated} examples answered twice; {len(champion_hashes)} pulls",
            flush=True,
        )
        shutil.rmtree(directory / str(number))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", help="by their numbers")
    options = parser.parse_args()
    # A shell's background jobs inherit an ignored Ctrl-C, and would pass that on.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as directory:
        port = find_free_port()
        for name in ("PREFECT_HOME", "CORRSTEER_CACHE", "DVC_SITE_CACHE_DIR"):
            os.environ[name] = f"{directory}/{name.lower()}"
        server = [SCRIPTS / "prefect", "server", "start", "--host", "127.0.0.1", "--port", port]
        with run_server([*server, "--no-services", "--no-ui"], port, health="/api/health"):
            os.environ["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
            run_trials(Path(directory).resolve(), random.Random(options.seed), options.only)
    print("Every trial passed.")
