"""The HTTP server of `corrsteer serve`, which implements MLflow's scoring protocol."""

import asyncio
import csv
import json
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.message import Message

import mlflow
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from corrsteer.errors import InputError
from corrsteer.registry.serving_config import ServingConfig
from corrsteer.serving.alias_poller import logger
from corrsteer.serving.model import ServedModel, format_request_error
from corrsteer.serving.request_bodies import DECODERS, check_body_size
from corrsteer.serving.request_parsing import reject_unknown_keys

JSON_TYPE = "application/json"


def enable_version_logging() -> None:
    """Log each loaded or rejected version to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


@contextmanager
def open_listener(host: str, port: int) -> Iterator[socket.socket]:
    """Bind the port. Called before the weights load, so that a port in use fails early."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Port {port} on {host} cannot be used ({error.strerror}). Pass --port."
        ) from error
    with listener:
        yield listener


def run_server(
    served: ServedModel, listener: socket.socket, on_ready: Callable[[int], None]
) -> None:
    csv.field_size_limit(served.config.max_body_bytes)
    on_ready(listener.getsockname()[1])
    uvicorn.Server(uvicorn.Config(create_app(served), log_level="warning")).run([listener])


def create_app(served: ServedModel) -> Starlette:
    async def get_health(_: Request) -> Response:
        return Response("\n", media_type=JSON_TYPE)

    async def get_version(_: Request) -> Response:
        return Response(mlflow.__version__, media_type=JSON_TYPE)

    def answer_body(media_type: str, body: bytes) -> Response:
        request = DECODERS[media_type](body, served.config)
        answers = served.answer_prompts(request.inputs, request.parameters)
        return _create_response(answers if request.is_inline else {"predictions": answers})

    async def invoke_model(request: Request) -> Response:
        header = Message()
        header["Content-Type"] = request.headers.get("Content-Type", "")
        media_type = header.get_content_type()
        if media_type not in DECODERS or header.get_content_charset("utf-8") != "utf-8":
            message = f"Content-Type must be one of {', '.join(DECODERS)}, in UTF-8."
            return Response(message, 415, media_type="text/plain")
        try:
            reject_unknown_keys(request.query_params, [], "the query string")
            body = await _read_body(request, served.config)
            return await asyncio.to_thread(answer_body, media_type, body)
        except (InputError, RecursionError) as error:
            return _create_error(400, "INVALID_PARAMETER_VALUE", format_request_error(error))
        except ClientDisconnect:
            return _create_error(400, "BAD_REQUEST", "The request body is incomplete.")
        except Exception as error:
            logger.exception("A request failed.")
            message = f"The model failed with {type(error).__name__}. See the server's log."
            return _create_error(500, "INTERNAL_ERROR", message)

    return Starlette(
        routes=[
            Route("/ping", get_health),
            Route("/health", get_health),
            Route("/version", get_version),
            Route("/invocations", invoke_model, methods=["POST"]),
        ]
    )


async def _read_body(request: Request, config: ServingConfig) -> bytes:
    check_body_size(int(request.headers.get("Content-Length", 0)), config)
    body = bytearray()
    # A chunked body has no Content-Length.
    async for chunk in request.stream():
        check_body_size(len(body) + len(chunk), config)
        body += chunk
    return bytes(body)


def _create_response(content: object, status_code: int = 200) -> Response:
    return Response(json.dumps(content), status_code, media_type=JSON_TYPE)


def _create_error(status_code: int, error_code: str, message: str) -> Response:
    return _create_response({"error_code": error_code, "message": message}, status_code)
