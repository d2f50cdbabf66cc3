"""The code that a registered version bundles, and the backend interface."""

import inspect
import subprocess
import sys
from pathlib import Path

from corrsteer.engine.engine import Engine
from corrsteer.models.sites import Site
from corrsteer.models.tokenizer_signature import TokenizerIdentity
from corrsteer.registry.flavor import list_bundled_files
from corrsteer.registry.serving_config import ServingConfig
from corrsteer.serving.model import ServedModel
from corrsteer.utils.io import PACKAGE_DIRECTORY
from tests.packs import make_pack
from tests.tiny_models import build_random_arm, build_tiny_tokenizer


def test_serving_imports_only_bundled_files_and_no_engine():
    code = (
        "import sys, corrsteer.serving.model; "
        "print(*(m.__file__ for n, m in sys.modules.items() if n.startswith('corrsteer')), sep='|')"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code], text=True, cwd=PACKAGE_DIRECTORY.parent
    )
    imported, bundled = set(map(Path, output.strip().split("|"))), set(list_bundled_files())
    # MLflow itself imports the plugin, through an entry point that only an installation has.
    imported.discard(PACKAGE_DIRECTORY / "registry/mlflow_plugin.py")
    assert Path(inspect.getfile(ServedModel)) in imported <= bundled
    assert Path(inspect.getfile(Engine)) not in bundled


def test_served_model_generates_with_the_given_backend(tmp_path):
    class EchoBackend:
        context_length = None

        def __init__(self, identity, root, device, dtype):
            self.model = None

        def check_pack(self, pack):
            self.pack_name = pack.manifest.name

        def generate(self, pack, tokenizer, prompts, **options):
            return [f"{self.pack_name} {prompt} {options['scale']:g}" for prompt in prompts]

    identity = TokenizerIdentity.from_tokenizer(build_tiny_tokenizer(), uses_chat_template=False)
    make_pack(tmp_path, build_random_arm([Site(0)]), tokenizer=identity)
    build_tiny_tokenizer().save_pretrained(tmp_path / "model")
    config = ServingConfig(model_folder=str(tmp_path / "model"))
    served = ServedModel(tmp_path, config, backend_class=EchoBackend)
    assert served.predict(["w1", "w2"], {"scale": 2}) == ["colours w1 2", "colours w2 2"]
