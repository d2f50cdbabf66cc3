import shutil

import pytest
from playwright.sync_api import sync_playwright

from corrsteer.registry.client import open_store
from tests.projects import ProjectFixture
from tests.synthetic_model import HARD_SIGNALS, build_synthetic_rows
from tests.tiny_models import WORDS, build_tiny_tokenizer

MARKUP = "</script><script>alert(1)</script> **bold** [link](http://127.0.0.1/) $x_$ &amp; \x1b[31m"
ESCAPED_MARKUP = MARKUP.replace("\x1b", r"\x1b")
SIGNALS = ["w0", "w4", *HARD_SIGNALS]
# Disables the network requests that Chromium makes at startup.
OFFLINE_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="session")
def gated_project(tmp_path_factory, synthetic_directory, empty_store):
    """Version 1 is the champion and 2 was refused. Prompts and wrong replies hold MARKUP."""
    directory = shutil.copytree(
        synthetic_directory, tmp_path_factory.mktemp("report") / "synthetic"
    )
    build_tiny_tokenizer([MARKUP if word == "dark" else word for word in WORDS]).save_pretrained(
        directory / "model"
    )
    rows = [(f"{MARKUP} {text}", label) for text, label in build_synthetic_rows(300, SIGNALS)]
    rows += [rows[0], rows[1], ("", "red")]  # These are set aside.
    workspace = ProjectFixture.create(directory.with_name("project"), directory, rows, empty_store)
    for variants, scale in (["S"], 2.0), (["S", "A", "P"], 0.5):
        workspace.update_settings({"variants": variants, "calibrate.scales": [scale]})
        workspace.build()
        workspace.run_gate()
    return workspace


@pytest.fixture
def workspace(gated_project, tmp_path):
    return gated_project.copy(tmp_path / "copy")


@pytest.fixture
def store(workspace):
    with open_store(workspace.project) as store:
        yield store


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)
