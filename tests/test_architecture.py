import subprocess
import sys
import tomllib

import pytest

from corrsteer.scaffold.project import DEMO_FILES, PROJECT_FILES
from corrsteer.utils.io import PACKAGE_DIRECTORY


def list_imported_modules(*modules):
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_the_engine_needs_none_of_the_pipelines_libraries():
    modules = list_imported_modules("corrsteer.engine.loading", "corrsteer.engine.inference")
    assert not modules & {"sae_lens", "datasets", "mlflow", "dvc", "prefect", "pandera", "ray"}


@pytest.mark.parametrize(
    "module", ["cli.app", "pipeline.stages.resolve", "promotion.transitions", "refit.flow"]
)
def test_a_module_that_runs_no_model_does_not_import_torch(module):
    assert "torch" not in list_imported_modules(f"corrsteer.{module}")


def test_the_wheel_includes_every_file_that_init_copies():
    pyproject = tomllib.loads((PACKAGE_DIRECTORY.parent / "pyproject.toml").read_text())
    included = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert set(included) == {"params.yaml", *PROJECT_FILES, *DEMO_FILES}
