"""One worker that scores the answers of many requests together."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from rmkit.data.example import Example
from rmkit.rewards.base import PendingScores, Reward, SampledIds, Scores, TrainingProgress
from rmkit.rewards.calls import context_key, joined
from rmkit.rewards.variation import without_members

MOST_ANSWERS_PER_BATCH = 512  # one request may be larger


class QueueFull(Exception):
    """The job would put more answers in the queue than it may hold."""


@dataclass(frozen=True)
class Scored:
    """What a job comes to."""

    scores: list[Scores]
    notes: Counter[str]  # of the job's whole batch


@dataclass(eq=False)
class Job:
    """The answers of one request."""

    examples: list[Example]
    ids: SampledIds = None
    training: TrainingProgress | None = None
    alone: bool = False  # in a batch of its own, so that the notes are its own
    future: Future[Scored] = field(default_factory=Future)

    @cached_property
    def size(self) -> int:
        """The number of answers."""
        return sum(len(example.responses) for example in self.examples)

    @cached_property
    def kind(self) -> Hashable:
        """Jobs share a batch only if a reward function would get the same arguments for each of them alone."""
        if self.alone:
            return id(self)
        forms = {(type(example), example.is_chat, *example.columns) for example in self.examples}
        return frozenset(forms), self.ids is None, self.training


class _Batch:
    """Several jobs as one call. With `shares_prompts`, all answers to the same prompt are one example."""

    def __init__(self, jobs: Sequence[Job], *, shares_prompts: bool) -> None:
        self.jobs = jobs
        self.size = sum(job.size for job in jobs)
        self.examples: list[Example] = []
        self.ids: list[list[list[int]]] = []
        self._places: list[list[tuple[int, slice]]] = []  # for each job's examples: which example, which responses
        index_of: dict[Hashable, int] = {}
        for job in jobs:
            places = []
            for position, example in enumerate(job.examples):
                key = context_key(example) if shares_prompts else len(self.examples)
                index = index_of.setdefault(key, len(self.examples))
                if index == len(self.examples):
                    self.examples.append(replace(example, responses=[], written=None))
                    self.ids.append([])
                responses = self.examples[index].responses
                places.append((index, slice(len(responses), len(responses) + len(example.responses))))
                self.examples[index] = joined([self.examples[index], example])
                self.ids[index] += job.ids[position] if job.ids else []
            self._places.append(places)

    def start(self, reward: Reward) -> PendingScores:
        first = self.jobs[0]
        return reward.start(self.examples, self.ids if first.ids else None, first.training)

    def deliver(self, scores: list[Scores], notes: Counter[str]) -> None:
        for job, places in zip(self.jobs, self._places, strict=True):
            job.future.set_result(Scored([np.asarray(scores[index][span]) for index, span in places], notes))


class Batcher:
    """Jobs wait only while the reward is busy, and are then scored together.

    A GPU gets the next batch while it works on the last, so that it never waits for HTTP or for the tokenizer. A second
    thread does nothing but wait for its results.
    """

    def __init__(self, reward: Reward, max_queue: int, on_batch: Callable[[int, Counter[str]], None]) -> None:
        """`on_batch` is told each scored batch's number of answers, and what the reward noted of them."""
        self._reward = reward
        self._max_queue = max_queue
        self._on_batch = on_batch
        self._changed = threading.Condition()
        self._queue: deque[Job] = deque()
        self._running: deque[_Batch] = deque()
        self._last_size = 0
        self._closed = False
        self.queued_answers = 0
        self._receiver = ThreadPoolExecutor(1, "rmkit-results")
        self._worker = threading.Thread(target=self._work, name="rmkit-scoring", daemon=True)
        self._worker.start()

    @property
    def is_alive(self) -> bool:
        """Whether jobs are being scored."""
        return self._worker.is_alive()

    def submit(self, job: Job) -> Future[Scored]:
        """Queue a job, or raise QueueFull."""
        with self._changed:
            if self.queued_answers + job.size > self._max_queue:
                raise QueueFull
            job.future.set_running_or_notify_cancel()  # so that nobody cancels it under the worker
            self._queue.append(job)
            self.queued_answers += job.size
            if self._is_ready():
                self._changed.notify()
        return job.future

    def close(self) -> None:
        """Finish the queue, and stop."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._worker.join()
        self._receiver.shutdown()

    def _is_ready(self) -> bool:
        """Behind a running batch, the next one waits to be as large: small batches would cost more than they hide."""
        if not self._running:
            return bool(self._queue) or self._closed
        return len(self._running) == 1 and self.queued_answers >= self._running[0].size

    def _take(self) -> list[Job]:
        limit = MOST_ANSWERS_PER_BATCH
        if self._reward.runs_ahead:  # clients that wait for their replies settle into two equal groups
            limit = min(limit, (self.queued_answers + self._last_size + 1) // 2)
        jobs = [self._queue.popleft()]
        size = jobs[0].size
        others = []
        while self._queue and size + self._queue[0].size <= limit:
            job = self._queue.popleft()
            if job.kind == jobs[0].kind:
                jobs.append(job)
                size += job.size
            else:
                others.append(job)
        self._queue.extendleft(reversed(others))
        self.queued_answers -= size
        self._last_size = size
        return jobs

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._is_ready)
                if not self._queue:
                    return
                jobs = self._take()
            self._score(jobs)

    def _score(self, jobs: Sequence[Job]) -> None:
        earlier_notes = self._reward.notes.copy()
        try:
            batch = _Batch(jobs, shares_prompts=not self._reward.pairwise)
            pending = batch.start(self._reward)
        except BaseException as error:
            self._isolate(jobs, error)
            return
        notes = without_members(self._reward.notes - earlier_notes)
        with self._changed:
            self._running.append(batch)
        if self._reward.runs_ahead:
            self._receiver.submit(self._finish, batch, pending, notes)
        else:
            self._finish(batch, pending, notes)

    def _finish(self, batch: _Batch, pending: PendingScores, notes: Counter[str]) -> None:
        try:
            scores = pending()
        except BaseException as error:
            self._requeue_alone(batch.jobs, error)
        else:
            self._on_batch(batch.size, notes)
            batch.deliver(scores, notes)
        finally:
            with self._changed:
                self._running.remove(batch)
                self._changed.notify()

    def _isolate(self, jobs: Sequence[Job], error: BaseException) -> None:
        """Halve a batch that failed until the job that fails it is alone."""
        if len(jobs) == 1:
            jobs[0].future.set_exception(error)
            return
        middle = len(jobs) // 2
        self._score(jobs[:middle])
        self._score(jobs[middle:])

    def _requeue_alone(self, jobs: Sequence[Job], error: BaseException) -> None:
        """For a failure that shows only in the results, such as a score that is not finite."""
        if len(jobs) == 1:
            jobs[0].future.set_exception(error)
            return
        with self._changed:
            self._queue.extendleft(replace(job, alone=True) for job in reversed(jobs))
            self.queued_answers += sum(job.size for job in jobs)
