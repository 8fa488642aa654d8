"""A reward behind a URL: `rmkit serve`, or vLLM running a reward model."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from rmkit.console import log
from rmkit.data.example import Example, Text, digest
from rmkit.data.seen_prompts import Hashes
from rmkit.data.tokenize.encoder import Encoder
from rmkit.endpoint import REWARD, Endpoint, HttpResponse, Request
from rmkit.errors import InputError
from rmkit.models.pretrained import Pretrained
from rmkit.models.tuning import OnFinding
from rmkit.options.base import Options
from rmkit.options.keys import is_url
from rmkit.options.rewards import Rewarding
from rmkit.options.values import RewardSpec, as_list
from rmkit.results.files import plain
from rmkit.rewards.base import Reward, SampledIds, TrainingProgress
from rmkit.rewards.function import FunctionError, column_lists, one_row_each
from rmkit.rewards.model import stored_training_hashes
from rmkit.rewards.rendered import RenderedExample
from rmkit.rewards.score import Score, Scores, by_example
from rmkit.rewards.settings import Loading, ModelSettings, RewardIdentity, RewardKind
from rmkit.rewards.vllm import Body, VllmClassifier, no_scores, template_variables

OWN_ROUTE = "/v1/rewards"
VLLM_ROUTES = ("/classify", "/pooling")
ANSWERS_PER_REQUEST = 256
FUNCTION_RAISED = "function_error"  # the type of such an error
OWN_CONCURRENCY = 4  # some requests wait in its queue while one is scored


class _ServedRow(NamedTuple):
    example: Example
    response: Text
    ids: list[int] | None


class ServedReward(Reward):
    """Without a route in the URL, ours is tried first. `files` may be those of a model in vLLM."""

    def __init__(
        self,
        url: str,
        options: Rewarding,
        settings: ModelSettings,
        files: Sequence[Pretrained] = (),
        report: OnFinding = lambda finding: log.warning(finding.message),
    ) -> None:
        self.name = url.rstrip("/")
        self._route = next((route for route in (OWN_ROUTE, *VLLM_ROUTES) if self.name.endswith(route)), "")
        root = self.name.removesuffix(self._route).removesuffix("/v1")
        self._endpoint = Endpoint(root, REWARD, options.reward_key_variable, options.reward_timeout)
        self._settings = settings

        (health,) = self._endpoint.send([Request("/health")], HttpResponse.json, what="an answer to /health")
        self._is_rmkit = isinstance(health, dict) and health.get("server") == "rmkit"
        self.health: dict[str, Any] = health if self._is_rmkit else {}
        if self._is_rmkit:
            self._route = OWN_ROUTE
            self.pairwise = bool(health.get("pairwise"))
            self.uses_columns = bool(health.get("uses_columns"))
        self.pass_mark = self.health.get("pass_mark", None if self.uses_columns else 0.0)

        # `rmkit serve` has these routes too, for text that is rendered already.
        route = self._route if self._route in VLLM_ROUTES else VLLM_ROUTES[0]
        self._classifier = VllmClassifier(self._endpoint, self._post, route, settings)
        if self._route != OWN_ROUTE:
            self._classifier.recognise(files, report)
        self._notes = self._classifier.notes
        if self._classifier.files:
            self._route = route
            self.pass_mark = self._classifier.files.record.centre or 0.0
        else:
            self._refuse_server_side_options()

    def _refuse_server_side_options(self) -> None:
        templating = self._settings.templating
        allowed_templates = ["auto"] if self._is_rmkit else ["auto", "none"]
        given = {
            "a chat template": templating.chat_template not in allowed_templates,
            "--max-length": templating.max_length is not None,
            "--text-pair": templating.text_pair is not None,
            "--reward-label": self._is_rmkit and self._settings.label is not None,
        }
        for option, is_given in given.items():
            if is_given:
                raise InputError(f"The server at {self.name} runs its own model, so set {option} there, and not here.")

    @property
    def encoders(self) -> list[Encoder]:
        return [self._classifier.encoder] if self._classifier.encoder else []

    def training_hashes(self) -> Hashes:
        files = self._classifier.files
        return stored_training_hashes(files) if files else super().training_hashes()

    def score(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> list[Scores]:
        groups = [self._rows(example, ids[index] if ids else None) for index, example in enumerate(examples)]
        rows = [row for group in groups for row in group]
        if not rows:
            return [Scores.of([]) for _ in examples]
        if not self._route:
            trial = self._post(OWN_ROUTE, [{"prompts": [], "completions": []}])[0]
            self._route = VLLM_ROUTES[0] if trial.is_missing_route else OWN_ROUTE
        if self._route != OWN_ROUTE or isinstance(examples[0], RenderedExample):
            scores = list(map(Score, self._classifier.score(examples)))
        else:
            scores = self._ask_rmkit(groups if self.pairwise else _chunks(rows), training)
        return by_example(scores, examples)

    def may_read(self, argument: str) -> bool:
        """A function behind the URL is sent all of them."""
        return self.uses_columns and not self.pairwise

    def _rows(self, example: Example, ids: Sequence[list[int]] | None) -> list[_ServedRow]:
        """A function behind the URL gets what one in this process would: the written text, and its own columns."""
        if self.uses_columns:
            answers = [(row, row.responses[0]) for row in one_row_each([example])]
        else:
            answers = [(example, text) for text in example.responses]
        return [_ServedRow(row, text, list(ids[index]) if ids else None) for index, (row, text) in enumerate(answers)]

    def _post(self, route: str, bodies: Sequence[Body], concurrency: int = 1) -> list[HttpResponse]:
        def read(reply: HttpResponse) -> HttpResponse:
            if reply.is_transient or reply.status == 401:
                raise no_scores(self._endpoint, reply)  # every other request would fail too, each after its own retries
            return reply

        return self._endpoint.send([Request(route, body) for body in bodies], read, concurrency, "scores")

    # rmkit serve

    def _ask_rmkit(self, chunks: Sequence[list[_ServedRow]], training: TrainingProgress | None) -> list[Score]:
        replies = self._post(OWN_ROUTE, [self._own_body(chunk, training) for chunk in chunks], OWN_CONCURRENCY)
        scores: list[Score] = []
        for chunk, reply in zip(chunks, replies, strict=True):
            if reply.status == 413 and len(chunk) > 1 and not self.pairwise:
                middle = len(chunk) // 2
                scores += self._ask_rmkit([chunk[:middle], chunk[middle:]], training)
            else:
                scores += self._own_scores(reply, len(chunk))
        return scores

    def _own_body(self, rows: list[_ServedRow], training: TrainingProgress | None) -> Body:
        examples = [row.example for row in rows]
        body: Body = {"prompts": [row.prompt for row in examples], "completions": [row.response for row in rows]}
        if any(example.tools for example in examples):
            body["tools"] = [example.tools for example in examples]
        variables = [template_variables(self._settings, example) for example in examples]
        if any(variables):
            body["chat_template_kwargs"] = variables
        if self.uses_columns:
            body["columns"] = column_lists(examples)
            body["completion_ids"] = None if rows[0].ids is None else [row.ids for row in rows]
            body["trainer_state"] = asdict(training) if training else None
        if self._is_rmkit:
            body["notes"] = True
        return plain(body)

    def _own_scores(self, reply: HttpResponse, count: int) -> list[Score]:
        try:
            if reply.status == 422 and json.loads(reply.text)["error"]["type"] == FUNCTION_RAISED:
                raise FunctionError(str(self._endpoint.error(reply)))  # as in this process, so that probing goes on
            body = reply.json()
            values = [None if reward is None else _finite(reward) for reward in body["rewards"]]
            details = body.get("details") or [{}] * len(values)
            scores = [Score.from_record(value, detail) for value, detail in zip(values, details, strict=True)]
            self._notes.update(body.get("notes") or {})
        except (AttributeError, LookupError, TypeError, ValueError):
            raise no_scores(self._endpoint, reply) from None
        if len(scores) != count:
            raise no_scores(self._endpoint, reply)
        return scores


def _chunks(rows: list[_ServedRow]) -> list[list[_ServedRow]]:
    return [rows[start : start + ANSWERS_PER_REQUEST] for start in range(0, len(rows), ANSWERS_PER_REQUEST)]


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return float(value)


def _load(spec: RewardSpec, loading: Loading) -> Reward:
    runtime = loading.runtime
    options = runtime.options.get(Rewarding) or Rewarding()
    files = list(map(runtime.find, as_list(options.reward_files)))
    return ServedReward(str(spec), options, loading.settings, files, runtime.on_finding)


def _identity(spec: RewardSpec, options: Options, settings: ModelSettings) -> RewardIdentity:
    url = str(spec).rstrip("/")
    return RewardIdentity(digest([url, settings.label]), url, served=True)


SERVED = RewardKind(is_url, _load, _identity)
