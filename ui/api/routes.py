"""Adds the API's routes to the server: /v1, /health and /metrics."""

import logging
import time
import uuid
from functools import partial
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

import tokenpace
from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.engine import Engine
from tokenpace.engine.front import Front
from tokenpace.engine.hosting.policy import VisitorPolicy
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.engine.hosting.visitor import Visitor
from tokenpace.ui.api import shapes
from tokenpace.ui.api.answer import Answer
from tokenpace.ui.api.anthropic import CountBody, MessageAnswer, MessagesBody
from tokenpace.ui.api.bodies import Body
from tokenpace.ui.api.completions import ChatAnswer, ChatBody, CompletionAnswer, CompletionBody
from tokenpace.ui.api.content import Uploads
from tokenpace.ui.api.embeddings import EmbeddingsAnswer, EmbeddingsBody
from tokenpace.ui.api.errors import ApiError, from_engine, from_validation
from tokenpace.ui.api.metrics import Metrics
from tokenpace.ui.api.responses import ResponseAnswer, ResponsesBody

log = logging.getLogger(__name__)

_REPLY = "The reply; with `stream`, server-sent events that each hold a part of it."
_STREAMED: dict[int | str, Any] = {200: {"description": _REPLY, "content": {"text/event-stream": {}}}}
_NO_ROUTE = "There is no such route. GET /v1/openapi.json lists those that this server has."
_OLLAMA_ROUTES = ("chat", "generate", "tags", "show", "ps", "version", "pull", "embed", "embeddings")
_NOT_OLLAMA = (
    "This is Tokenpace, which speaks OpenAI's and Anthropic's protocols and not Ollama's. Choose an OpenAI-compatible "
    "provider in your client, with this server's address and /v1 as its base URL."
)


def add_api(
    app: FastAPI, engine: Engine, served: ServedTargets, has_key: bool, policy: VisitorPolicy | None = None
) -> Metrics:
    metrics = Metrics(served.public_name)
    engine.watchers.append(metrics.record)
    app.mount("/v1", _protocol(engine, served, has_key, policy))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    async def point_to_v1() -> Response:
        return JSONResponse({"error": _NOT_OLLAMA}, 404)  # Ollama's clients show an error of this shape

    for route in _OLLAMA_ROUTES:
        app.add_api_route(f"/api/{route}", point_to_v1, methods=["GET", "POST"])

    @app.get("/metrics")
    def scrape(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    return metrics


def _protocol(engine: Engine, served: ServedTargets, has_key: bool, policy: VisitorPolicy | None) -> FastAPI:
    failure = {"model": shapes.Failure, "description": "An error"}
    v1 = FastAPI(
        title="Tokenpace",
        version=tokenpace.__version__,
        description="OpenAI's and Anthropic's protocols. A field that is null counts as left out.",
        docs_url=None,  # FastAPI's two docs pages would load scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": failure, "5XX": failure},
        dependencies=[Depends(HTTPBearer(auto_error=False))] if has_key else [],  # only for the schema; Gate checks it
        generate_unique_id_function=lambda route: route.name,
    )
    started = int(time.time())

    def front_for(request: Request) -> tuple[Front, Uploads]:
        """Returns what a caller may use. In public mode that is a Visitor, which enforces the server's limits."""
        if policy is None:
            return engine, Uploads()
        caller, limits = request.state.caller, policy.limits
        admitted = partial(policy.admission.admitted, caller.client)
        return Visitor(engine, policy, caller), Uploads(limits.for_a_picture, limits.for_a_file, admitted)

    def respond(body: Body, answer: type[Answer], request: Request) -> Answer:
        if policy and not (request.state.caller.name or body.prompt_cache_key):  # strangers can share an IP address
            body = body.model_copy(update={"prompt_cache_key": uuid.uuid4().hex})
        return answer(body, served, *front_for(request))

    @v1.post("/chat/completions", response_model=shapes.ChatCompletion, responses=_STREAMED)
    async def create_chat_completion(body: ChatBody, request: Request) -> Response:
        return respond(body, ChatAnswer, request)

    @v1.post("/completions", response_model=shapes.Completion, responses=_STREAMED)
    async def create_completion(body: CompletionBody, request: Request) -> Response:
        return respond(body, CompletionAnswer, request)

    @v1.post("/responses", response_model=shapes.ResponseObject, responses=_STREAMED)
    async def create_response(body: ResponsesBody, request: Request) -> Response:
        return respond(body, ResponseAnswer, request)

    @v1.post("/messages", response_model=shapes.MessageObject, responses=_STREAMED)
    async def create_message(body: MessagesBody, request: Request) -> Response:
        return respond(body, MessageAnswer, request)

    @v1.post("/messages/count_tokens")
    def count_tokens(body: CountBody, request: Request) -> shapes.TokenCount:
        front, uploads = front_for(request)
        (asked,) = body.requests(str(served.spelling(body.model)), uploads)
        return shapes.TokenCount(input_tokens=front.count_tokens(asked).tokens)

    @v1.post("/embeddings", response_model=shapes.EmbeddingList)
    async def create_embeddings(body: EmbeddingsBody, request: Request) -> Response:
        return EmbeddingsAnswer(body, served, *front_for(request))

    @v1.get("/models")
    def list_models() -> shapes.ModelList:
        return shapes.ModelList(data=[shapes.Model(id=name, created=started) for name in served.ids()])

    @v1.get("/models/{model:path}")
    def retrieve_model(model: str) -> shapes.Model:
        served.spelling(model)
        return shapes.Model(id=model, created=started)

    async def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):  # not logged, since it quotes the body
            return from_validation(error.errors()[0]).response(request.scope)
        log.info("An API request was refused", exc_info=error)
        if not isinstance(error, HTTPException):
            return from_engine(error, served.folders()).response(request.scope)
        refusal = ApiError(error.status_code, _NO_ROUTE if error.status_code == 404 else error.detail)
        refusal.headers = error.headers or refusal.headers
        return refusal.response(request.scope)

    for kind in (RequestValidationError, HTTPException, ApiError, TokenpaceError, Exception):
        v1.add_exception_handler(kind, explain)
    return v1
