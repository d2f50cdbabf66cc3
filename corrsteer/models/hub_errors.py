"""Classifies a failure of the Hugging Face Hub as transient or permanent."""

from collections.abc import Iterator
from http import HTTPStatus

from corrsteer.errors import ModelNotFoundError, TransientError
from corrsteer.utils.privacy import redact_credentials

TRANSIENT_CLIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
PROBED_FILES = (
    *("config.json", "model.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)


def raise_for_hub_error(name: str, revision: str | None, error: BaseException) -> None:
    """Raise a TransientError if the Hub is unavailable, or a ModelNotFoundError for no `revision`.

    Return for any other cause, including a missing repository, which the Hub does not distinguish
    from a private one.
    """
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    causes = list(_iterate_causes(error))
    if any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
        raise ModelNotFoundError(
            f'The model "{name}" has no revision "{revision or "main"}" on the Hub. Set '
            "model.revision to one that exists, and run `corrsteer refit`."
        ) from error
    statuses = [c.response.status_code for c in causes if isinstance(c, errors.HfHubHTTPError)]
    unreachable = (httpx.TransportError, ConnectionError, errors.LocalEntryNotFoundError)
    if statuses:
        is_transient = any(code >= 500 or code in TRANSIENT_CLIENT_STATUSES for code in statuses)
    else:
        is_transient = any(isinstance(cause, unreachable) for cause in causes)
    if is_transient:
        summary = redact_credentials(str(error)).partition("\n")[0]
        raise TransientError(
            f'The model "{name}" is not a local directory or fully in the Hugging Face cache, and '
            "the Hub is not available. Check the name, the network and HF_HUB_OFFLINE, then try "
            f"again.\nHub error: {summary}"
        ) from error


def probe_hub(name: str, revision: str) -> None:
    """Request the metadata of the model's main files, and raise as `raise_for_hub_error` does.

    transformers treats a file that it could not download as absent, which hides the cause.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    for file_name in PROBED_FILES:
        try:
            get_hf_file_metadata(hf_hub_url(name, file_name, revision=revision))
        except (OSError, httpx.HTTPError) as error:
            raise_for_hub_error(name, revision, error)


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
