"""The pyfunc loader module. Every registered version stores a copy of this file."""

import sys
from pathlib import Path
from typing import Any


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> Any:
    # Appended, so that an installed CorrSteer takes precedence over the bundled code.
    if (bundle_path := str(Path(__file__).with_name("carried.zip"))) not in sys.path:
        sys.path.append(bundle_path)
    # Stored versions import this by name, so it must keep its module path.
    from corrsteer.serving.model import load_served

    return load_served(Path(path), model_config or {})
