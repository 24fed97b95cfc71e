"""One request to a server, from sending it to its run."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from datetime import UTC, datetime

import httpx

from tokenpace.engine.core.errors import ModelError, TokenpaceError
from tokenpace.engine.core.events import Event, Progress, Started
from tokenpace.engine.core.policy import BATCH, RunPolicy
from tokenpace.engine.core.run import FinishReason, Run, Runtime
from tokenpace.engine.serving.recorder import Recorder
from tokenpace.engine.serving.remote.call import RemoteCall
from tokenpace.engine.serving.remote.client import Client
from tokenpace.engine.serving.remote.failures import EndpointFault
from tokenpace.engine.serving.remote.redaction import Redactor
from tokenpace.engine.serving.remote.reply import RemoteReply, estimate_tokens

log = logging.getLogger(__name__)

_LAST_BYTES_S = 0.1


class RemoteExchange:
    def __init__(
        self, call: RemoteCall, index: int, policy: RunPolicy, recorder: Recorder, emit: Callable[[Event], None]
    ) -> None:
        self.call = call
        self.index = index
        self.contended = False
        self.policy = policy
        self._session = recorder.session
        self._clock = recorder.clock
        self._emit = emit
        self._machine, self._versions = recorder.provenance
        self._created_at = datetime.now(UTC)
        self._queued = self._sent = self._clock()

    async def run(self, client: Client, redactor: Redactor) -> Run:
        """Raises if the reply cannot start. Once it has, an error or a cancellation still gives a run."""
        call, index = self.call, self.index
        self._queued = self._clock()
        response = await client.open(
            call, self._start_clock, lambda text: self._emit(Progress("wait", text, None, index))
        )
        guess = estimate_tokens(call.plain_prompt)
        self._emit(Started(str(call.target), call.prompt, guess, False, tuple(call.warnings()), index))
        reply = RemoteReply(call, redactor, lambda delta: self._emit(replace(delta, index=index)))
        interruption: FinishReason | None = None
        error, timeout_s = None, client.endpoint.timeout_s
        arriving = client.chunks(response)
        try:
            with client.explained(timeout_s):
                async with asyncio.timeout(timeout_s) as patience:
                    async for chunks in arriving:
                        time_s = self._clock() - self._sent
                        for chunk in chunks:
                            if chunk.error is not None or chunk.finish_reason in ("error", "abort"):
                                said = client.quote(chunk.error or "it gave no reason")
                                raise ModelError(f"The endpoint {call.target.device} failed in mid-reply: {said}")
                            if not reply.over:
                                reply.accept(chunk, time_s)
                            if chunk.written:  # empty chunks could go on for ever
                                patience.reschedule(asyncio.get_running_loop().time() + timeout_s)
                        if reply.over:
                            break
            if reply.was_closed:
                await _read_to_the_end(arriving)
            if not reply.complete:
                raise ModelError(f"The endpoint {call.target.device} closed the stream early: the reply is cut short.")
        except asyncio.CancelledError:
            interruption = None if reply.complete else "cancelled"
        except TokenpaceError as failure:
            log.info("A reply from %s broke off", call.target.device, exc_info=True)
            if not reply.complete and self.policy is BATCH and isinstance(failure, EndpointFault):
                raise  # a record would count as done, and resuming would pass it by
            if not reply.complete:
                interruption, error = "error", str(failure)
        finally:
            with contextlib.suppress(asyncio.CancelledError):  # the reply stands
                await response.aclose()
        return self._record(reply, client, interruption, error)

    def _start_clock(self) -> None:
        self._sent = self._clock()

    def _record(self, reply: RemoteReply, client: Client, interruption: FinishReason | None, error: str | None) -> Run:
        call, fields = self.call, reply.finish(interruption)
        served, warnings = client.quote(reply.model), [*call.warnings(), *map(client.quote, fields.pop("warnings"))]
        # A version is often added to the name. A batch would say it on every row.
        if served and not served.startswith(call.target.model) and (served, call.target.model) not in client.renamings:
            client.renamings.add((served, call.target.model))
            warnings.append(f"The server answered as the model {served}, not {call.target.model}.")
        return Run(
            id=uuid.uuid4().hex,
            created_at=self._created_at,
            session=self._session,
            kind=self.policy.kind,
            target=str(call.target),
            revision=None,
            tokenizer=None,
            runtime=Runtime(
                backend="remote",
                device_name=f"Remote endpoint {call.target.device}",
                details={"path": call.path, "served_model": served or None},
            ),
            prompt=call.prompt,
            token_ids=[],
            prompt_token_ids=[],
            token_times_s=[],
            forced_tokens=0,
            error=error,
            load_s=None,
            queue_s=self._sent - self._queued,
            cold=False,
            contended=self.contended,
            batch_size=1,
            peak_memory_bytes=None,
            model_memory_bytes=None,
            model_disk_bytes=None,
            machine=self._machine,
            versions=self._versions,
            warnings=warnings,
            workload=call.request.workload,
            owner=call.request.owner,
            remote=True,
            images=tuple(call.request.all_images),
            **fields,
        )


async def _read_to_the_end(arriving: AsyncIterator[object]) -> None:
    """A connection can be used again only if its last bytes were read. The reply stands whatever they are."""
    with contextlib.suppress(TimeoutError, httpx.HTTPError, ValueError):
        async with asyncio.timeout(_LAST_BYTES_S):
            async for _ in arriving:
                pass
