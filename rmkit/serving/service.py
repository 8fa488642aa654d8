"""The HTTP side of the server: keys, limits, errors and replies."""

from __future__ import annotations

import asyncio
import base64
import threading
import time
from collections import Counter
from functools import partial

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from rmkit.app.failures import as_run_error
from rmkit.console import log
from rmkit.data.tokenize.notes import SEPARATOR
from rmkit.endpoint import ApiKey
from rmkit.errors import InputError, clipped
from rmkit.options.serve import ServeOptions
from rmkit.rewards.base import Reward
from rmkit.rewards.calls import flat_rewards
from rmkit.rewards.function import FunctionError
from rmkit.rewards.notes import FindingLog, note_findings
from rmkit.serving import wire
from rmkit.serving.batching import Batcher, Job, QueueFull, Scored
from rmkit.serving.metrics import Metrics
from rmkit.serving.texts import TextReader

UPLOAD_SECONDS = 60  # a stalled client must not hold up a shutdown
MOST_DISCARDED_BYTES = 64 * 2**20


class RewardService:
    """A reward behind `app`. Call `close` when the server has stopped."""

    def __init__(self, reward: Reward, options: ServeOptions) -> None:
        self._reward = reward
        self._options = options
        self._key = ApiKey(options.api_key_variable)
        self._reader = TextReader(reward, refuses_foreign_tokens=options.refuse_foreign_tokens)
        self._findings = FindingLog("Requests")
        self._findings_lock = threading.Lock()
        self._metrics = Metrics(lambda: self._batcher.queued_answers)
        self._batcher = Batcher(reward, options.max_queue, self._count_batch)
        self.answers_scored = 0

        # The documentation pages would load scripts from the internet.
        self.app = FastAPI(title="rmkit", openapi_url=None)
        self.app.add_route("/health", self._health, ["GET"])
        self.app.add_route("/metrics", self._exposition, ["GET"])
        for route in wire.ROUTES:
            self.app.add_route(route, partial(self._answer, route), ["POST", "PUT"])

    def close(self) -> None:
        """Finish the queue, and end the worker."""
        self._batcher.close()

    async def _health(self, request: Request) -> Response:
        """It needs no key, so it says only what a client needs in order to call."""
        is_alive = self._batcher.is_alive
        body = {
            "status": "ok" if is_alive else "broken",
            "server": "rmkit",
            "pairwise": self._reward.pairwise,
            "uses_columns": self._reward.uses_columns,
        }
        return JSONResponse(body, 200 if is_alive else 503)

    async def _exposition(self, request: Request) -> Response:
        self._check_key(request)
        return Response(self._metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def _answer(self, route: str, request: Request) -> Response:
        started = time.perf_counter()
        try:
            self._check_key(request)
            response = await self._score(_parse(wire.ROUTES[route], await self._body(request)))
        except Exception as error:
            response = _error_response(error)
        self._metrics.requests.labels(route, response.status_code).inc()
        self._metrics.seconds.labels(route).observe(time.perf_counter() - started)
        return response

    def _check_key(self, request: Request) -> None:
        if self._key.is_set and not self._key.equals(_offered_key(request)):
            detail = "Send the server's key as a Bearer token, or as the password in the URL."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    async def _body(self, request: Request) -> bytearray:
        """A body that is somewhat too large is still read to its end: some clients would otherwise see no status."""
        limit = self._options.max_request_bytes
        too_large = HTTPException(413, f"The request is above --max-request-bytes ({limit}). Split it, or raise that.")
        if int(request.headers.get("content-length", 0)) > limit + MOST_DISCARDED_BYTES:
            raise too_large
        body = bytearray()
        size = 0
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    size += len(chunk)
                    if size <= limit:
                        body += chunk
                    elif size > limit + MOST_DISCARDED_BYTES:
                        break
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"The request did not arrive whole within {UPLOAD_SECONDS} s.") from None
        if size > limit:
            raise too_large
        return body

    async def _score(self, request: wire.Request) -> Response:
        notes: Counter[str] = Counter()
        job = request.job(self._reader, notes)
        scored = await self._run(job)
        rewards = flat_rewards(scored.scores)
        if None in rewards and not request.takes_none:
            raise InputError(f"The reward does not apply to text {rewards.index(None)}, and this route needs a number.")

        body = request.reply(rewards, "rmkit")
        if job.alone:
            body["notes"] = notes + scored.notes
        if not notes:
            return JSONResponse(body)
        self._count_notes(notes)
        findings = list(note_findings(notes))
        if isinstance(body, dict):
            body["warnings"] = [f"{finding.message} {finding.fix}" for finding in findings]
        return JSONResponse(body, headers={"X-Rmkit-Warning": ", ".join(finding.code for finding in findings)})

    async def _run(self, job: Job) -> Scored:
        limit = self._options.max_queue
        if not job.size:
            return Scored([], Counter())
        if job.size > limit:
            raise HTTPException(413, f"The request has {job.size} answers. Split it, or raise --max-queue ({limit}).")
        if self._reward.pairwise and any(len(example.responses) < 2 for example in job.examples):
            raise InputError("A judge compares answers. Send two or more for each prompt, in a row, to /v1/rewards.")
        try:
            future = self._batcher.submit(job)
        except QueueFull:
            detail = f"The queue is full. Try again shortly, or raise --max-queue ({limit})."
            raise HTTPException(429, detail, {"Retry-After": "1"}) from None
        return await asyncio.wrap_future(future)

    def _count_batch(self, answers: int, notes: Counter[str]) -> None:
        self.answers_scored += answers
        self._metrics.answers.inc(answers)
        self._metrics.batches.observe(answers)
        if notes:
            self._count_notes(notes)

    def _count_notes(self, notes: Counter[str]) -> None:
        for note, count in notes.items():
            self._metrics.notes.labels(note.partition(SEPARATOR)[0]).inc(count)
        with self._findings_lock:
            self._findings.log_new(notes)


def _offered_key(request: Request) -> bytes:
    """Clients that can be given only a URL send its password as Basic authentication."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode()
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""


def _parse(kind: type[wire.Request], body: bytearray) -> wire.Request:
    try:
        request = kind.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        place = problem["loc"][0] if problem["loc"] else "The request"
        raise HTTPException(400 if problem["type"] == "json_invalid" else 422, f"{place}: {problem['msg']}.") from None
    request.check_fields()
    return request


def _error_response(error: Exception) -> Response:
    """A 4xx says that the same request would fail again. Anything else is the server's fault, and is logged."""
    if isinstance(error, InputError | FunctionError):
        error = HTTPException(422, str(error))
    elif not isinstance(error, HTTPException):
        message = str(as_run_error(error))
        log.error(f"A request failed: {message}")
        error = HTTPException(500, message)
    message = clipped(error.detail).encode(errors="replace").decode()
    return JSONResponse({"error": {"message": message, "code": error.status_code}}, error.status_code, error.headers)
