"""Small packs for tests that do not need the pipeline."""

import pandas as pd

from corrsteer.models.identity import ModelIdentity
from corrsteer.pack.manifest import Grading, Manifest
from corrsteer.pack.pack import Pack, save_pack
from corrsteer.prompts.formatting import PromptFormat
from corrsteer.steering.interventions import Intervention
from tests.tiny_models import HIDDEN_SIZE, LABELS, LAYER_COUNT


def make_pack(directory, vectors, architecture="llama", **fields):
    sites = vectors.sites if isinstance(vectors, Intervention) else vectors
    features = pd.DataFrame(
        {
            "site": str(site),
            "layer": site.layer,
            "feature": 1,
            "coefficient": 1.0,
            "chosen_by": "gradient",
        }
        | dict.fromkeys(["r", "firing_rate", "firing_rate_success", "firing_rate_failure"], 0.5)
        | {"top_examples": ["0" * 15], "promotes": ["red"], "kind": "semantic", "neuronpedia": ""}
        for site in sites
    )
    defaults = {
        "name": "colours",
        "variant": "T",
        "model": ModelIdentity("tiny", None, "f" * 64, architecture, LAYER_COUNT, HIDDEN_SIZE),
        "sites": [str(site) for site in sites],
        "scale": 1.0,
        "prompt": PromptFormat("{text}", chat=False),
        "grading": Grading("label", "colour", LABELS, 1),
        "saes": {},
    }
    save_pack(directory, Manifest(**defaults | fields), vectors, features)
    return Pack.load(directory)
