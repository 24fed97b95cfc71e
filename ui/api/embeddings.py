"""Serves /v1/embeddings, on the sentence encoders that are stored or served."""

import base64
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from tokenpace.engine.core.errors import Cancelled
from tokenpace.engine.core.events import Embedded
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.tasks.encoders import MAX_TEXTS, EmbeddingRequest
from tokenpace.ui.api.answer import Answer
from tokenpace.ui.api.bodies import Fields, Json, listed
from tokenpace.ui.api.errors import invalid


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
        return listed(given)


@dataclass
class EmbeddingsAnswer(Answer):
    asked: EmbeddingsBody
    _target: str = ""

    def start(self) -> Stream:
        self._target = str(self.served.spelling(self.asked.model))
        request = EmbeddingRequest(target=self._target, texts=self.asked.input, prompt_name=self.asked.prompt_name)
        return self.front.stream_embeddings(request)

    def read(self, stream: Stream) -> Json:
        if not (results := [event for event in stream if isinstance(event, Embedded)]):
            raise Cancelled
        vectors: list[Any] = results[0].vectors
        if self.asked.dimensions not in (None, width := len(vectors[0])):
            message = f"This encoder's vectors have {width} dimensions, and cannot be shortened."
            raise invalid("dimensions", f"{message} Leave `dimensions` out.")
        if self.asked.encoding_format == "base64":
            vectors = [base64.b64encode(np.array(vector, "<f4").data).decode() for vector in vectors]
        return {
            "object": "list",
            "data": [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)],
            "model": self.served.public_name(self._target),
            "usage": {"prompt_tokens": results[0].tokens, "total_tokens": results[0].tokens},
        }
