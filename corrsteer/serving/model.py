"""The steered model behind `mlflow.pyfunc.load_model`, `mlflow models serve` and `serve`."""

import math
import threading
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants as hub_constants
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from corrsteer.errors import InputError
from corrsteer.models.pretrained import load_tokenizer
from corrsteer.pack.pack import Pack
from corrsteer.pack.tokenizer_check import check_loaded_tokenizer
from corrsteer.prompts.template import list_template_fields
from corrsteer.registry.flavor import PARAMETERS
from corrsteer.registry.serving_config import ServingConfig
from corrsteer.serving.alias_poller import AliasPoller
from corrsteer.serving.backends import ServingBackend, TransformersBackend
from corrsteer.serving.model_location import find_project_roots, locate_model
from corrsteer.serving.request_parsing import (
    convert_to_builtins,
    extract_prompts,
    split_parameters,
    validate_parameters,
)
from corrsteer.steering.shared_patches import acquire_shared_patch, patch_attribute

BATCH_SIZE = 16
# More concurrent generations would share the same device, and only use more memory.
MAX_CONCURRENT_GENERATIONS = 4
# An upper bound on the mean token length, to reject a long prompt without tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 32
MIN_TEMPERATURE = 1e-4
MAX_ERROR_CHARACTERS = 500


class LoadedModel(NamedTuple):
    pack: Pack
    backend: ServingBackend
    tokenizer: Any


class ServedModel:
    """Answers requests. Two requests never share a batch, so neither affects the other."""

    def __init__(
        self,
        pack_directory: Path | None,
        config: ServingConfig,
        roots: list[Path] | None = None,
        backend_class: type[ServingBackend] = TransformersBackend,
    ) -> None:
        """A relative model path is looked up in each of `roots`; by default, in `config.root`."""
        self.config, self._semaphore = config, threading.Semaphore(MAX_CONCURRENT_GENERATIONS)
        self._roots, self._backend_class = roots or [Path(config.root)], backend_class
        self._loaded: LoadedModel | None = None
        if config.follow:
            self.poller = AliasPoller(config.follow, config.follow_seconds, self._activate_pack)
        elif pack_directory:
            self._activate_pack(Pack.load(pack_directory))

    def predict(self, request: Any, params: Mapping[str, Any] | None = None) -> list[str]:
        """MLflow's pyfunc interface."""
        try:
            inputs = convert_to_builtins(request)
            inputs, pairs = split_parameters(inputs) if isinstance(inputs, dict) else (inputs, [])
            # MLflow fills in the defaults, which must not conflict with the request's own values.
            params = convert_to_builtins(params or {})
            pairs += [pair for pair in params.items() if pair[1] != PARAMETERS[pair[0]][1]]
            return self.answer_prompts(inputs, pairs)
        except (InputError, RecursionError) as error:
            raise MlflowException.invalid_parameter_value(format_request_error(error)) from None

    def get_raw_model(self) -> Any:
        """MLflow's pyfunc interface: the unsteered model."""
        return self._loaded and self._loaded.backend.model

    def answer_prompts(self, inputs: Any, parameter_pairs: Iterable[tuple[str, Any]]) -> list[str]:
        """Return an answer for each prompt in `inputs`. An invalid request raises `InputError`."""
        loaded = self._loaded  # Read once: a promotion must not change the pack during a request.
        assert loaded is not None
        pack, backend, tokenizer = loaded
        parameters = validate_parameters(parameter_pairs)
        fields = list_template_fields(pack.manifest.prompt.template)
        prompts = extract_prompts(inputs, fields, self.config.max_prompts)
        options = self._build_options(pack, parameters)
        self._check_prompts(loaded, prompts, options["raw"], options["max_new_tokens"])
        answers = []
        for batch in batched(prompts, BATCH_SIZE, strict=False):
            with self._semaphore:
                answers += backend.generate(pack, tokenizer, list(batch), **options)
        return answers

    def _activate_pack(self, pack: Pack) -> None:
        """Switch to `pack`, reusing the loaded model if its weights and dtype match."""
        config, previous, model_key = self.config, self._loaded, self._get_model_key(pack)
        if previous and self._get_model_key(previous.pack) == model_key:
            loaded = previous._replace(pack=pack)
            pack.check_tokenizer(loaded.tokenizer)
        else:
            identity = locate_model(pack.manifest.model, config, self._roots)
            root, (_, dtype) = Path(config.root), model_key
            with _disable_hub_telemetry():
                tokenizer = load_tokenizer(identity, root)
                check_loaded_tokenizer(pack.manifest, tokenizer, identity, root)
                backend = self._backend_class(identity, root, config.device, dtype)
            loaded = LoadedModel(pack, backend, tokenizer)
        loaded.backend.check_pack(pack)
        self._loaded = loaded

    def _get_model_key(self, pack: Pack) -> tuple[str, str]:
        """Return the fingerprint of the weights and the dtype that `pack` is served with."""
        dtype = self.config.dtype or pack.manifest.origin.get("dtype", "auto")
        return pack.manifest.model.fingerprint, dtype

    def _check_prompts(
        self, loaded: LoadedModel, prompts: list[Any], raw: bool, max_new_tokens: int
    ) -> None:
        prompt_format, context_length = loaded.pack.manifest.prompt, loaded.backend.context_length
        limit = min(self.config.max_prompt_tokens, (context_length or math.inf) - max_new_tokens)
        for message in prompt_format.build_messages(prompts, raw) if prompts else ():
            text = prompt_format.render_plain_text(message)
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise InputError(f"A prompt is not valid Unicode: {error}.") from None
            if (
                len(text) > MAX_CHARACTERS_PER_TOKEN * limit
                or len(prompt_format.encode(loaded.tokenizer, [message])[0]) > limit
            ):
                raise InputError(f"A prompt is too long: it may have {max(0, limit):,} tokens.")

    def _build_options(self, pack: Pack, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments of `Pack.generate` for a request."""
        default = pack.manifest.grading.max_new_tokens
        maximum, tokens = max(default, self.config.max_new_tokens), parameters["max_new_tokens"]
        if tokens > maximum:
            raise InputError(f"max_new_tokens must be from 1 to {maximum:,}, not {tokens!r}.")
        options = {name: parameters[name] for name in ("scale", "raw")}
        if (temperature := parameters["temperature"]) >= MIN_TEMPERATURE:
            options |= {"do_sample": True, "temperature": float(temperature)}
        return options | {"max_new_tokens": tokens or default}


def format_request_error(error: InputError | RecursionError) -> str:
    """Return the message for the client, truncated because it may quote the request."""
    if isinstance(error, RecursionError):
        return "The request is nested too deeply."
    return str(error)[:MAX_ERROR_CHARACTERS]


def _disable_hub_telemetry() -> AbstractContextManager[None]:
    """Disable telemetry while our downloads run, then restore the host program's setting."""
    name = "HF_HUB_DISABLE_TELEMETRY"
    return acquire_shared_patch(
        name, lambda stack: stack.enter_context(patch_attribute(hub_constants, name, True))
    )


def load_served(path: Path, config: Mapping[str, Any]) -> ServedModel:
    """Load the version at `path`. Stored loaders import this function by name."""
    serving_config = ServingConfig.from_mapping(config)
    recorded_config = Model.load(path).flavors["python_function"].get("config", {})
    # A root that the caller set is final. The recorded one is stale once the project has moved.
    is_recorded_root = serving_config.root == (recorded_config.get("root") or ".")
    roots = find_project_roots(path, Path(serving_config.root)) if is_recorded_root else None
    return ServedModel(path, serving_config, roots)
