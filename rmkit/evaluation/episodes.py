"""What is counted of episodes and of failed answers, whether the template can play episodes, and the findings."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, get_args

from rmkit.data.example import Example, digest, full_text
from rmkit.data.tokenize.chat_template import TOOLS
from rmkit.data.tokenize.contexts import lost_by_template
from rmkit.data.tokenize.encoder import Encoder
from rmkit.data.tokenize.pieces import TOOL_DEFINITION
from rmkit.data.tokenize.rendering import TOOLS_ADVICE
from rmkit.errors import InputError
from rmkit.policy.base import Completion, Ending, Outcome
from rmkit.results.decision import UNPROVEN
from rmkit.results.findings import Remedy
from rmkit.results.findings.policy import EPISODES_FAILED, SEEN_PROMPTS
from rmkit.results.findings.rendering import TEMPLATE_LOSES
from rmkit.results.findings.tries import ANSWERS_FAILED
from rmkit.results.result import Result

if TYPE_CHECKING:  # stored answers must not wait for transformers
    from rmkit.policy.tools import Environments

MOST_FAILED = 0.05  # of the episodes; more take `ship` away
MOST_REPEATED = 0.5  # of the held-out episodes, whose task was also drawn for another row
MORE_TASKS = "Make reset() draw from many more tasks, or give each task a row of its own in --data."
EPISODES = "episodes"
FAILED_BY = "episodes/failed by "
ANSWERS = "answers"
ANSWER_FAILED_BY = "answers/failed by "
ENDINGS = [f"episodes/ended/{ending}" for ending in get_args(Ending) if ending != "unknown"]
ERRORS = [f"tools/errors/{outcome}" for outcome in get_args(Outcome) if outcome != "ok"]
PER_EPISODE = ["episodes/turns", "episodes/rewritten", *ENDINGS, "tools/call_frequency"]
PER_CALL = ["tools/failure_frequency", *ERRORS, "tools/shortened"]


def check_template(encoder: Encoder, environments: Environments) -> Result:
    """Refuse a template in which a policy could not call tools. Without the schemas, a prompt may yet describe them."""
    if not any(environment.schemas for environment in environments.by_name.values()):
        return Result()
    lost = lost_by_template(encoder.renderer.format_for(Example([], tools=TOOLS)))
    message = f"{encoder.purpose.label} has no place for a {' or a '.join(sorted(lost))}"
    if lost - {TOOL_DEFINITION}:
        raise InputError(f"{message}, so the policy cannot use tools. {TOOLS_ADVICE}")
    finding = TEMPLATE_LOSES(f"{message}, so the policy is not told of its tools.", fix=TOOLS_ADVICE)
    return Result(findings=[finding] if lost else [])


def count_episodes(answers: Iterable[Completion]) -> Counter[str]:
    """Totals that can be added up over batches and processes. Other answers count for nothing."""
    counts: Counter[str] = Counter()
    for answer in answers:
        if answer.episode is None:
            continue
        errors = [outcome for outcome in answer.episode.outcomes if outcome != "ok"]
        counts.update([EPISODES, f"episodes/ended/{answer.ending}", *(f"tools/errors/{kind}" for kind in errors)])
        counts["episodes/turns"] += sum(message["role"] == "assistant" for message in answer.messages)
        counts["episodes/rewritten"] += len(answer.transcripts()) > 1
        counts["tools/call_frequency"] += len(answer.episode.outcomes)
        counts["tools/failure_frequency"] += len(errors)
        counts["tools/shortened"] += answer.episode.shortened
        if answer.ending == "failed":
            counts[FAILED_BY + answer.error.partition(":")[0]] += 1
    return counts


def episode_metrics(counts: Mapping[str, int]) -> dict[str, float]:
    """Means for an episode, and shares of the calls. The two frequencies are TRL's."""
    if not counts.get(EPISODES):
        return {}
    calls = max(counts.get("tools/call_frequency", 0), 1)
    of_episodes = {name: counts.get(name, 0) / counts[EPISODES] for name in PER_EPISODE}
    return of_episodes | {name: counts.get(name, 0) / calls for name in PER_CALL}


def episode_result(counts: Mapping[str, int]) -> Result:
    """The metrics, and a finding if the environment broke any episode."""
    return Result.merge(Result(metrics=episode_metrics(counts)), failed_episodes(counts))


def failed_episodes(counts: Mapping[str, int], whose: str = "episodes") -> Result:
    """That finding alone, for episodes that the run's metrics do not describe."""
    causes = Counter({name.removeprefix(FAILED_BY): n for name, n in counts.items() if name.startswith(FAILED_BY)})
    if not causes.total():
        return Result()
    by_cause = "; ".join(f"{cause} in {count}" for cause, count in causes.most_common(3))
    message = f"{causes.total()} of {counts[EPISODES]} {whose} failed, and have no score: {by_cause}."
    is_many = causes.total() > MOST_FAILED * counts[EPISODES]
    return Result(findings=[EPISODES_FAILED(message, effect=UNPROVEN if is_many else None)])


def repeated_tasks(examples: Sequence[Example], *sides: Sequence[Completion]) -> Result:
    """A finding if the copies of a row keep getting the same tasks. Training on its other copies then got those too."""
    by_task: defaultdict[str, list[tuple[int, Completion]]] = defaultdict(list)
    for side in sides:
        for example, answer in zip(examples, side, strict=True):
            if example.draw and answer.episode and answer.ending != "failed":
                by_task[digest([example.task, answer.episode.prompt])].append((example.draw, answer))
    shared = [[answer for _, answer in played] for played in by_task.values() if len(dict(played)) > 1]
    repeated = sum(map(len, shared))
    total = sum(answer.ending != "failed" for side in sides for answer in side)
    if repeated <= MOST_REPEATED * total or not _prompt_is_whole_task(shared):
        return Result()
    tasks = "one task" if len(shared) == 1 else f"only {len(shared)} tasks"
    message = (
        f"The environment repeats its tasks, so they are not held out: {repeated} of the {total} evaluated episodes "
        f"had {tasks}, which training draws too."
    )
    return Result(findings=[SEEN_PROMPTS(message, fix=MORE_TASKS, remedy=Remedy("repeat", MORE_TASKS))])


def tasks_played(examples: Sequence[Example], answers: Sequence[Completion]) -> list[str]:
    """The task of each answer. That is its row's, unless `reset` gave the same one to several rows."""
    tasks = [example.prompt_key for example in examples]
    # By the rows' prompt and whether they are copies, and then by the prompt after `reset`.
    places: defaultdict[tuple[str, bool], defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (example, answer) in enumerate(zip(examples, answers, strict=True)):
        # Without a turn, `reset` failed, and drew no task.
        if answer.episode and answer.messages and (example.draw or example.task):
            row = replace(example, draw=0, task=example.task if example.draw else "").prompt_key
            places[row, bool(example.draw)][digest([answer.episode.environment, answer.episode.prompt])].append(index)
    for (row, are_copies), by_prompt in places.items():
        groups = [[answers[index] for index in group if _is_sound(answers[index])] for group in by_prompt.values()]
        # Rows with other columns are other tasks, unless `reset` shows the task and nothing of it is hidden.
        may_repeat = are_copies or (sum(map(bool, groups)) > 1 and _prompt_is_whole_task(groups))
        if not may_repeat or _has_hidden_draw(groups):
            continue
        for prompt, group in by_prompt.items():
            if len({tasks[index] for index in group}) > 1:
                for index in group:
                    tasks[index] = digest([row, prompt])
    return tasks


def _is_sound(answer: Completion) -> bool:
    """Whether its replies follow from its task, and not from a mishap."""
    return answer.ending != "failed" and not (answer.episode and "timeout" in answer.episode.outcomes)


def _has_hidden_draw(groups: Sequence[Sequence[Completion]]) -> bool:
    """Whether episodes with one prompt got other replies, or other rewards, for the same moves."""
    rewards = defaultdict(set)
    for number, answers in enumerate(groups):
        for answer in answers:
            if answer.episode:
                rewards[number, full_text(answer.messages)].add((answer.episode.reward, *answer.episode.early_scores))
    return any(len(set(given)) > 1 for given in (*_replies(groups).values(), *rewards.values()))


def _prompt_is_whole_task(groups: Iterable[Sequence[Completion]]) -> bool:
    """Whether episodes with one prompt are shown to get like replies to like moves. A hidden draw would part them."""
    replies = _replies(groups)
    asked_again = [set(contents) for contents in replies.values() if len(contents) > 1]
    return not replies or {len(contents) for contents in asked_again} == {1}


def _replies(groups: Iterable[Sequence[Completion]]) -> dict[str, list[str]]:
    """By the group, and all that came before them in their episodes."""
    replies: defaultdict[str, list[str]] = defaultdict(list)
    for number, answers in enumerate(groups):
        for answer in answers:
            so_far = digest(number)
            for message in answer.messages:
                if message["role"] != "assistant":
                    replies[so_far].append(message["content"])
                calls = [call["function"] for call in message.get("tool_calls", ())]
                so_far = digest([so_far, calls or message["content"]])
    return replies


def count_failures(answers: Iterable[Completion]) -> Counter[str]:
    """The same for answers that are no episodes: how many there are, and how many failed by each error."""
    single = [answer for answer in answers if answer.episode is None]
    return Counter([ANSWERS] * len(single) + [ANSWER_FAILED_BY + one.error for one in single if one.ending == "failed"])


def failure_result(counts: Mapping[str, int], whose: str = "answers") -> Result:
    """A finding if any of them failed."""
    errors = Counter({name: count for name, count in counts.items() if name.startswith(ANSWER_FAILED_BY)})
    if not errors.total():
        return Result()
    commonest = errors.most_common(1)[0][0].removeprefix(ANSWER_FAILED_BY)
    message = f"{errors.total()} of {counts[ANSWERS]} {whose} failed, and are left out. For example: {commonest}"
    is_many = errors.total() > MOST_FAILED * counts[ANSWERS]
    return Result(findings=[ANSWERS_FAILED(message, effect=UNPROVEN if is_many else None)])
