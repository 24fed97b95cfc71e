"""/v1, /health and /metrics."""

import logging
import time
import uuid
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

import tokenpace
from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.image_files import IMAGE_LIMITS
from tokenpace.engine.engine import Engine
from tokenpace.engine.hosting.policy import VisitorPolicy
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.engine.hosting.visitor import Visitor
from tokenpace.ui.api import shapes
from tokenpace.ui.api.bodies import ChatBody, ChoicesBody, CompletionBody
from tokenpace.ui.api.embeddings import EmbeddingList, EmbeddingsBody, embed
from tokenpace.ui.api.errors import ApiError, from_engine, from_validation
from tokenpace.ui.api.metrics import Metrics
from tokenpace.ui.api.response import GenerationResponse
from tokenpace.ui.api.responses.body import ResponsesBody

log = logging.getLogger(__name__)

_STREAMED: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The reply; with `stream`, server-sent events that each hold a part of it.",
        "content": {"text/event-stream": {}},
    }
}
_NO_ROUTE = (
    "There is no such route. This server has /v1/chat/completions, /v1/completions, /v1/responses, /v1/embeddings "
    "and /v1/models."
)


def add_api(
    app: FastAPI, engine: Engine, served: ServedTargets, has_key: bool, policy: VisitorPolicy | None = None
) -> Metrics:
    metrics = Metrics(served.public_name)
    engine.watchers.append(metrics.record)
    v1 = _protocol(engine, served, has_key, policy)
    _explain_errors(v1, served)
    app.mount("/v1", v1)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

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
        description="OpenAI's protocol. A field that is null counts as left out.",
        docs_url=None,  # both pages would fetch scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": failure, "5XX": failure},
        dependencies=[Depends(HTTPBearer(auto_error=False))] if has_key else [],  # describes what Gate checks
        generate_unique_id_function=lambda route: route.name,
    )
    started = int(time.time())

    def respond(body: ChoicesBody | ResponsesBody, request: Request) -> GenerationResponse:
        if policy is None:
            return GenerationResponse(engine, served, body, IMAGE_LIMITS)
        caller = request.state.caller
        if not (caller.name or body.prompt_cache_key):  # strangers can share an address
            body = body.model_copy(update={"prompt_cache_key": uuid.uuid4().hex})
        return GenerationResponse(Visitor(engine, policy, caller), served, body, policy.limits.for_a_picture)

    @v1.post("/chat/completions", response_model=shapes.ChatCompletion, responses=_STREAMED)
    async def create_chat_completion(body: ChatBody, request: Request) -> Response:
        return respond(body, request)

    @v1.post("/completions", response_model=shapes.Completion, responses=_STREAMED)
    async def create_completion(body: CompletionBody, request: Request) -> Response:
        return respond(body, request)

    @v1.post("/responses", response_model=shapes.ResponseObject, responses=_STREAMED)
    async def create_response(body: ResponsesBody, request: Request) -> Response:
        return respond(body, request)

    @v1.post("/embeddings")
    async def create_embeddings(body: EmbeddingsBody, request: Request) -> EmbeddingList:
        return await embed(Visitor(engine, policy, request.state.caller) if policy else engine, served, body, request)

    @v1.get("/models")
    def list_models() -> shapes.ModelList:
        return shapes.ModelList(data=[shapes.Model(id=name, created=started) for name in served.ids()])

    @v1.get("/models/{model:path}")
    def retrieve_model(model: str) -> shapes.Model:
        served.spelling(model)
        return shapes.Model(id=model, created=started)

    return v1


def _explain_errors(v1: FastAPI, served: ServedTargets) -> None:
    async def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):  # not logged, since it quotes the body
            return from_validation(error.errors()[0]).response()
        log.info("An API request was refused", exc_info=error)
        if isinstance(error, HTTPException):
            message = _NO_ROUTE if error.status_code == 404 else error.detail
            return ApiError(error.status_code, message).response(error.headers)
        return from_engine(error, served.folders()).response()

    for kind in (RequestValidationError, HTTPException, ApiError, TokenpaceError, Exception):
        v1.add_exception_handler(kind, explain)
