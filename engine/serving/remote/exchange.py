"""Sends one request to a server, tries again where that can help, and makes the run of its reply."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from datetime import UTC, datetime

import httpx

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.events import Delta, Event, Progress, Started
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.run import FinishReason, Run, Runtime
from tokenpace.engine.serving.recorder import Recorder
from tokenpace.engine.serving.remote import client as http
from tokenpace.engine.serving.remote.call import RemoteCall
from tokenpace.engine.serving.remote.client import Client
from tokenpace.engine.serving.remote.failures import Transient, Unavailable
from tokenpace.engine.serving.remote.redaction import KeyRedactor
from tokenpace.engine.serving.remote.reply import RemoteReply, estimate_tokens

log = logging.getLogger(__name__)

_LAST_BYTES_S = 0.1
_RETRIES_WHILE_SOMEONE_WAITS = 2  # for a server that fails; a busy one gets all the tries
_FAILED_ENDINGS = ("error", "abort", "insufficient_system_resource")


class RemoteExchange:
    """One request to a server, with its retries and its clock."""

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
        self._has_started = False

    async def run(self, client: Client, redactor: KeyRedactor) -> Run:
        """Returns the run, or raises. Only a reply whose text has been streamed becomes a run that failed."""
        self._queued, tries = self._clock(), 0
        while True:
            try:
                return await self._attempt(client, redactor)
            except Transient as error:
                is_busy, name = error.code == "endpoint_busy", client.endpoint.name
                pauses = http.BACK_OFF_S[: _RETRIES_WHILE_SOMEONE_WAITS if self.policy.live and not is_busy else None]
                if tries >= len(pauses):
                    raise
                if (error.retry_after_s or 0) > client.endpoint.timeout_s:
                    message = f"The endpoint {name} is busy. Try again in {error.retry_after_s:,.0f} s."
                    raise Unavailable(message, "endpoint_busy") from None
                pause_s = pauses[tries] if error.retry_after_s is None else error.retry_after_s
                message = f"{name} {'is busy' if is_busy else 'failed'}: trying again in {pause_s:.0f} s"
            self._emit(Progress("wait", message, None, self.index))
            await asyncio.sleep(pause_s)
            tries += 1

    async def _attempt(self, client: Client, redactor: KeyRedactor) -> Run:
        call, held = self.call, list[Delta]()
        response = await client.open(call, self._start_clock)
        if not self._has_started:
            self._has_started, guess = True, estimate_tokens(call.plain_prompt)
            self._emit(Started(str(call.target), call.prompt, guess, False, tuple(call.warnings()), self.index))
        # Deltas that nobody reads as they come are held back, so that a reply which breaks off can be asked again.
        show = self._emit if self.policy.streamed else held.append
        in_thought = self.policy.streamed and call.target.model in client.open_thinkers
        reply = RemoteReply(call, redactor, lambda delta: show(replace(delta, index=self.index)), in_thought)
        interruption: FinishReason | None = None
        error = None
        try:
            await self._read(client, response, reply)
        except asyncio.CancelledError:
            interruption = None if reply.complete else "cancelled"
        except TokenpaceError as failure:
            log.info("A reply from %s broke off", call.target.device, exc_info=True)
            if not reply.complete and not (self.policy.streamed and reply.has_shown_text):
                raise
            if not reply.complete:
                interruption, error = "error", failure.notice
        finally:
            with contextlib.suppress(asyncio.CancelledError):  # a cancellation must not lose a whole reply
                await response.aclose()
        if not interruption and reply.is_missing:
            who = f"The endpoint {call.target.device}"
            if reply.was_filtered:
                raise InputError(f"{who} withheld its reply, because of its content filter.", "endpoint_refused")
            raise Transient(f"{who} answered with no reply in it. Check the server.", "endpoint_no_reply")
        run = self._record(reply, client, interruption, error)
        if reply.closed_unopened:
            client.open_thinkers.add(call.target.model)
        elif in_thought and not run.reasoning and not interruption:
            client.open_thinkers.discard(call.target.model)
        for delta in held:
            self._emit(delta)
        return run

    async def _read(self, client: Client, response: httpx.Response, reply: RemoteReply) -> None:
        who, timeout_s = f"The endpoint {client.endpoint.name}", client.endpoint.timeout_s
        arriving = client.chunks(response)
        with client.explained(timeout_s):
            async with asyncio.timeout(timeout_s) as patience:
                async for chunks in arriving:
                    time_s = self._clock() - self._sent
                    for chunk in chunks:
                        if chunk.error is not None or chunk.finish_reason in _FAILED_ENDINGS:
                            said = client.quote(chunk.error or "it gave no reason")
                            raise Transient(f"{who} failed in mid-reply: {said}", "endpoint_failed")
                        if not reply.over:
                            reply.accept(chunk, time_s)
                        if chunk.written:  # empty chunks could go on for ever
                            patience.reschedule(asyncio.get_running_loop().time() + timeout_s)
                    if reply.over:
                        break
        if reply.was_closed:
            await _read_to_the_end(arriving)
        if not reply.complete:
            raise Transient(f"{who} closed the stream early: the reply is cut short.", "endpoint_cut")

    def _start_clock(self) -> None:
        self._sent = self._clock()

    def _record(self, reply: RemoteReply, client: Client, interruption: FinishReason | None, error: str | None) -> Run:
        call, fields = self.call, reply.finish(interruption)
        served = client.quote(reply.model)
        warnings = [*call.warnings(), *(each.reworded(client.quote(each)) for each in fields.pop("warnings"))]
        # Servers often add a version to the name. Another name is reported once, and not on every row of a batch.
        if served and not served.startswith(call.target.model) and (served, call.target.model) not in client.renamings:
            client.renamings.add((served, call.target.model))
            message = f"The server answered as the model {served}, not {call.target.model}."
            warnings.append(Notice(message, "other_model_answered", field="target", severity="serious"))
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
    """Reads a response's last bytes, without which its connection cannot be used again. They cannot fail the reply."""
    with contextlib.suppress(TimeoutError, httpx.HTTPError, ValueError):
        async with asyncio.timeout(_LAST_BYTES_S):
            async for _ in arriving:
                pass
