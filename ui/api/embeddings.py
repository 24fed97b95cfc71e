"""/v1/embeddings, on the sentence encoders that are stored or served."""

import asyncio
import base64
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, field_validator
from starlette.requests import Request

from tokenpace.engine.core.errors import Cancelled
from tokenpace.engine.core.events import Embedded
from tokenpace.engine.front import Front
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.engine.tasks.encoders import MAX_TEXTS, EmbeddingRequest
from tokenpace.ui.api.async_stream import AsyncStream
from tokenpace.ui.api.errors import ApiError
from tokenpace.ui.api.fields import Fields


class EmbeddingsBody(Fields):
    model: str
    input: list[str] = Field(min_length=1, max_length=MAX_TEXTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = Field(default=None, description='One of the encoder\'s own prefixes, such as "query".')

    @field_validator("input", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _texts(cls, given: Any) -> Any:
        if isinstance(given, list) and any(isinstance(each, int | list) for each in given):
            raise ValueError(
                "Token ids are those of another tokenizer. Send text (in LangChain, check_embedding_ctx_length=False)"
            )
        return [given] if isinstance(given, str) else given


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str


class EmbeddingList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Embedding]
    model: str
    usage: dict[str, int]


async def embed(front: Front, served: ServedTargets, body: EmbeddingsBody, request: Request) -> EmbeddingList:
    target = str(await asyncio.to_thread(served.spelling, body.model))
    asked = EmbeddingRequest(target=target, texts=body.input, prompt_name=body.prompt_name)
    stream = await asyncio.to_thread(front.stream_embeddings, asked)
    hung_up = asyncio.ensure_future(request.receive())  # the body has been read, so only a disconnection can come
    hung_up.add_done_callback(lambda _: stream.cancel())
    try:
        with AsyncStream(stream) as events:
            results = [event async for event in events if isinstance(event, Embedded)]
    finally:
        hung_up.cancel()
    if not results:
        raise Cancelled
    vectors, tokens = results[0].vectors, results[0].tokens
    if body.dimensions not in (None, width := len(vectors[0])):
        message = f"This encoder's vectors have {width} dimensions, and cannot be shortened. Leave `dimensions` out."
        raise ApiError(400, message, "dimensions", "invalid_value")

    def encoded(vector: list[float]) -> list[float] | str:
        return vector if body.encoding_format == "float" else base64.b64encode(np.array(vector, "<f4").data).decode()

    return EmbeddingList(
        data=[Embedding(index=index, embedding=encoded(vector)) for index, vector in enumerate(vectors)],
        model=served.public_name(target),
        usage={"prompt_tokens": tokens, "total_tokens": tokens},
    )
