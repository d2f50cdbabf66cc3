"""Find residual-stream SAEs in sae-lens's catalogue of published releases."""

import difflib
import re
from collections import defaultdict

from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

from corrsteer.errors import InputError

# The catalogue omits hook points, so they are inferred from names and verified at load time.
RESIDUAL_PATTERN = re.compile(r"-res\b|resid[-_](pre|post)|_lxr_|qwen-scope|r1_distill|goodfire")
UNSUPPORTED_PATTERN = re.compile(r"transcoder|temporal|sae_?bench|splitting|mistral-7b-res-wg")
LAYER_PATTERN = re.compile(r"(?:(?<=layer_)|(?<=layer)|(?<=blocks\.)|(?<=^l))\d+")
INSTRUCTION_SUFFIX = re.compile(r"-(it|instruct|chat|base|pt)$")
# Catalogue names that differ from the Hub's.
HUB_NAMES = {"gpt2-small": "gpt2"}


def find_release(model_id: str) -> str | None:
    """Return the release with the most layers for `model_id` or its base model, if any."""
    model_name = _normalize_model_name(model_id)
    family, ranks = INSTRUCTION_SUFFIX.sub("", model_name), {}
    for name, release in get_pretrained_saes_directory().items():
        release_model = _normalize_model_name(release.model)
        is_same_family = INSTRUCTION_SUFFIX.sub("", release_model) == family
        is_residual = RESIDUAL_PATTERN.search(f"{name} {next(iter(release.saes_map))}")
        if is_same_family and is_residual and not UNSUPPORTED_PATTERN.search(name):
            rank = -len(list_sae_series(name)[1]), release_model != model_name
            ranks[name] = (*rank, "canonical" not in name, _extract_integers(name), name)
    return min(ranks, key=ranks.__getitem__, default=None)


def list_sae_series(release: str, pattern: str | None = None) -> tuple[str, dict[int, str]]:
    """Return an id pattern and its SAE ids by layer. Default: most layers, then fewest features."""
    directory = get_pretrained_saes_directory()
    if release not in directory:
        suggestions = ", ".join(difflib.get_close_matches(release, directory)) or "none"
        raise InputError(
            f'"{release}" is neither a directory nor a sae-lens release (similar: {suggestions}).'
        )
    series: dict[str, dict[int, str]] = defaultdict(dict)
    for sae_id in directory[release].saes_map:
        if match := LAYER_PATTERN.search(sae_id):
            series[LAYER_PATTERN.sub("{layer}", sae_id, count=1)][int(match[0])] = sae_id
    if pattern is None and series:
        pattern = min(
            series,
            key=lambda name: (-len(series[name]), "1m" in name, _extract_integers(name), name),
        )
    if pattern is None or pattern not in series:
        raise InputError(
            f'{release} has no series "{pattern}". Set saes.sae_id to one of: '
            f"{', '.join(list(series)[:8])}."
        )
    return pattern, dict(sorted(series[pattern].items()))


def get_neuronpedia_id(release: str, sae_id: str) -> str | None:
    neuronpedia_ids: dict[str, str | None] = get_pretrained_saes_directory()[release].neuronpedia_id
    return neuronpedia_ids.get(sae_id)


def _normalize_model_name(model: str) -> str:
    name = model.split("/")[-1].lower().removeprefix("meta-")
    return HUB_NAMES.get(name, name)


def _extract_integers(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", name)]
