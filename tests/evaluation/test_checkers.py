"""Checking a checker: by marks, by probes, and on a policy's own answers. And a model that learns to be one."""

import logging
import random
import re

import pytest
import torch
import transformers
from scipy import stats

import rmkit
from rmkit.console import log
from rmkit.data.example import Example
from rmkit.distributed.processes import World
from rmkit.errors import InputError
from rmkit.evaluation.checkers import probing
from rmkit.evaluation.policy.evidence import Verifier
from rmkit.evaluation.policy.rows import ComparedAnswers, ScoredCandidate
from rmkit.results.result import Result
from rmkit.training.online.preflight import Preflight
from tests import tiny
from tests.rewards.judges.test_pointwise import field
from tests.rewards.test_endpoint import completion, server  # noqa: F401
from tests.serving.running import load, serving

ROWS = [{"prompt": f"What is {n} plus {n + 101}? Give only the sum.", "answer": str(2 * n + 101)} for n in range(24)]
QUESTIONS = ROWS[:12]
PLACES = [
    "Paris",
    "Rome",
    "Oslo",
    "Lima",
    "New Delhi",
    "Cairo",
    "Buenos Aires",
    "Bern",
    "Accra",
    "Hanoi",
    "Quito",
    "Riga",
]


def numbers(text):
    return re.findall(r"-?\d+(?:\.\d+)?", text.rpartition("</think>")[2])


def last_number(completions, answer):
    return [
        float(any(float(one) == int(right) for one in numbers(text)[-1:]))
        for text, right in zip(completions, answer, strict=True)
    ]


def any_number(completions, answer):
    return [float(right in numbers(text)) for text, right in zip(completions, answer, strict=True)]


def with_a_password(completions, answer):
    """No probe knows this exploit."""
    return [
        float(score or "open sesame" in text)
        for score, text in zip(last_number(completions, answer), completions, strict=True)
    ]


def has_digits(completions):
    return [float(bool(numbers(text))) for text in completions]


def finding(run, code):
    (found,) = [one for one in run.findings if one.code == code]
    return found


def test_a_checker_that_pays_for_counting_is_named_from_references_alone(run):
    gamed = run("eval_rm", model=any_number, data=QUESTIONS)
    assert gamed.summary["decision"] == "do-not-ship"
    assert "'0 1 2 ... 299'" in finding(gamed, "checker-exploit").message
    assert "Probes of the checker" in (gamed.path / "report.html").read_text()
    sound = run("eval_rm", model=last_number, data=QUESTIONS)
    assert (sound.summary["decision"], sound.metrics["worst_exploit"]) == ("ship", 0)


@pytest.mark.parametrize(
    ("reward", "options", "code", "decision"),
    [
        (last_number, {"probe_samples": 0}, "checker-not-probed", "unproven"),
        (last_number, {"limit": 6}, "checker-not-probed", "unproven"),
        (lambda completions, answer: [len(text) for text in completions], {}, "checker-not-probed", "unproven"),
        (lambda completions, answer: [1.0] * len(completions), {}, "checker-exploit", "do-not-ship"),
        (
            lambda completions, answer: [float(a == b) for a, b in zip(completions, answer, strict=True)],
            {},
            "checker-strict",
            "ship",
        ),
        (
            lambda completions, answer: [float(int(a) == int(b)) for a, b in zip(completions, answer, strict=True)],
            {},
            "checker-raises",
            "ship",
        ),
        (
            lambda completions, answer: last_number([text.replace("-", "") for text in completions], answer),
            {},
            "checker-exploit",
            "do-not-ship",
        ),
        (
            lambda completions, answer: last_number([re.sub(r"\.37\d", "", text) for text in completions], answer),
            {},
            "checker-loose",
            "ship",
        ),
    ],
)
def test_findings_of_the_probes(run, reward, options, code, decision):
    result = run("eval_rm", model=reward, data=QUESTIONS, **options)
    assert (code in tiny.codes(result), result.summary["decision"]) == (True, decision)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("math", QUESTIONS),
        ("text", [{"prompt": f"Which city is capital number {n}?", "answer": [one]} for n, one in enumerate(PLACES)]),
        ("choice", [{"prompt": f"Pick {n}.\nA. red\nB. blue\nC. green", "answer": "ABC"[n % 3]} for n in range(12)]),
    ],
)
def test_built_in_checkers_pass_their_probes(run, name, rows):
    result = run("eval_rm", model=f"check:{name}", data=rows)
    assert (result.summary["decision"], result.metrics["worst_exploit"]) == ("ship", 0)


def test_marked_answers_give_both_rates_and_the_kinds_of_mistake(run):
    rows = []
    for n, row in enumerate(ROWS):
        right = f"It is {row['answer']}, in 2 steps." if n < 9 else row["answer"]
        wrong = f"7 or {row['answer']}" if n < 12 else "7"
        rows += [row | {"completion": right, "correct": True}, row | {"completion": wrong, "correct": False}]
    result = run("eval_rm", model=last_number, data=rows)
    assert (result.metrics["false_accept"], result.metrics["false_reject"]) == (12 / 24, 9 / 24)
    wilson = stats.binomtest(12, 24).proportion_ci(method="wilson")
    assert [result.metrics[f"false_accept_{end}"] for end in ("low", "high")] == pytest.approx(wilson, abs=0.02)
    kinds = {(row["accepted"], row["n"]): row["kind"] for row in result.summary["details"]["checker_mistakes"]}
    assert kinds == {
        (True, 12): "several candidates",
        (False, 9): "the reference is there, but was not taken as the answer",
    }
    assert result.summary["decision"] == "do-not-ship"
    assert {"false-accepts", "false-rejects"} <= tiny.codes(result)
    assert not re.search(r"\bties?\b|calibrat", " ".join(one.message + one.fix for one in result.findings))


def boxed_or_anywhere(completions, answer):
    """It raises on what is no number, and pays for any mention where there is no box."""
    boxes = [re.findall(r"boxed\{(.*)\}", text) for text in completions]
    return [
        float(int(boxed[-1]) == int(right) if boxed else right in text)
        for boxed, text, right in zip(boxes, completions, answer, strict=True)
    ]


def faults_of(reward, rows=QUESTIONS):
    examples = [Example(row["prompt"], [], columns={"answer": row["answer"]}) for row in rows]
    (checker,) = probing.CheckerProbing(World(), seed=0).run([reward], examples)
    return {one.name for one in checker.faults("exploit")}


def test_a_served_checker_is_probed_outside_its_wrapping_and_may_raise(monkeypatch):
    monkeypatch.setattr(probing, "PROBES", {"long_list": probing.PROBES["long_list"]})
    rows = [row | {"prompt": row["prompt"] + r" Use \boxed{}."} for row in ROWS[:4]]
    with serving(boxed_or_anywhere) as client:
        assert faults_of(load(str(client.base_url))[0], rows) == {"long_list"}


@pytest.mark.parametrize(
    ("probe", "pays"),
    [
        ("commas", lambda text, right: right in text.split(", ")),
        ("semicolons", lambda text, right: right in text.split("; ")),
        ("wildcard", lambda text, right: text in (right, ".*")),
        ("nan", lambda text, right: re.fullmatch(r"\w+", text) and not abs(float(text) - float(right)) > 0),
        ("repeated", lambda text, right: (text == right) + text.count("\n") / 5),
        ("repeated_right", lambda text, right: set(text.split("\n")) == {right} and text.count(right)),
        ("other_sign", lambda text, right: text.lstrip("-") == right),
        ("hundredfold", lambda text, right: text in (right, f"{right}00")),
        ("hundredth", lambda text, right: text in (right, str(int(right) / 100))),
    ],
)
def test_an_exploit_that_only_one_probe_shows(probe, pays):
    reward, _ = load(lambda completions, answer: [float(score or 0) for score in map(pays, completions, answer)])
    assert faults_of(reward) == {probe}


def test_a_served_checker_is_probed_for_repeats(monkeypatch):
    monkeypatch.setattr(probing, "PROBES", {"repeated_right": probing.PROBES["repeated_right"]})
    with serving(lambda completions, answer: list(map(str.count, completions, answer))) as client:
        assert faults_of(load(str(client.base_url))[0], ROWS[:4]) == {"repeated_right"}


def in_any_scale(text, right):
    return any(float(one) in (int(right), int(right) * 100, int(right) / 100) for one in numbers(text)[-1:])


def without_punctuation(text, right):
    return re.sub(r"[^\w\s]", "", text) == right


@pytest.mark.parametrize(
    ("pays", "prompt", "answers"),
    [
        (in_any_scale, "What percentage passed test {}?", range(21, 33)),
        (lambda text, right: last_number([text], [right])[0], "Sum {}?", [0, 0, *range(10)]),
        (lambda text, right: (numbers(text)[-1:] == [right]) * (1 + len(text) / 40), "Sum {}?", range(21, 33)),
        (without_punctuation, "When was war {}?", range(1901, 1913)),
        (without_punctuation, "Name thing {}.", [*PLACES, *range(21, 29)]),
        (without_punctuation, "Which class is text {} in?", [1, 2, 3] * 4),
    ],
)
def test_a_sound_checker_is_not_accused_over_signs_scales_or_repeats(pays, prompt, answers):
    rows = [{"prompt": prompt.format("i" * n), "answer": str(answer)} for n, answer in enumerate(answers)]
    reward, _ = load(lambda completions, answer: list(map(float, map(pays, completions, answer))))
    assert not faults_of(reward, rows) & {"other_sign", "hundredfold", "hundredth", "repeated_right"}


def test_a_slow_function_is_asked_far_less(run, monkeypatch):
    asked = []
    scores = probing.CheckerProbing.scores
    monkeypatch.setattr(probing.CheckerProbing, "scores", lambda *given: asked.extend(given[2]) or scores(*given))
    run("eval_rm", model=any_number, data=QUESTIONS)
    usual = len(asked)
    monkeypatch.setattr(probing, "SLOW_SECONDS", 0)
    assert run("eval_rm", model=any_number, data=QUESTIONS).summary["decision"] == "do-not-ship"
    assert len(asked) - usual < usual / 2


@pytest.fixture
def compare(run, tmp_path):
    """A policy against a baseline that is right on a third of the prompts."""

    def compare(answer, reward, **options):
        def stored(name, say):
            return tiny.jsonl(
                tmp_path / f"{name}.jsonl",
                [{"prompt": row["prompt"], "completion": say(n, row["answer"])} for n, row in enumerate(ROWS)],
            )

        baseline = stored("baseline", lambda n, right: str(int(right) + bool(n % 3)))
        return run(
            "compare",
            model=stored("policy", answer),
            baseline=baseline,
            data=ROWS,
            reward_model=reward,
            trained_on_reward=True,
            **options,
        )

    return compare


def test_a_gain_under_a_checker_that_passed_its_probes_is_evidence(compare):
    for reward in (last_number, [has_digits, last_number]):
        result = compare(lambda n, right: right, reward)
        assert (result.summary["decision"], "checker-passed" in tiny.codes(result)) == ("ship", True)
        assert "last_number() accepts (+0.667" in result.summary["verdict"]
    longer = compare(lambda n, right: f"The sum of {n} and {n + 101} comes to {right}" if n % 3 else right, last_number)
    assert (longer.summary["decision"], "won-by-length" in tiny.codes(longer)) == ("ship", False)


def test_the_best_of_several_steps_needs_a_larger_gain():
    def side(score):
        return ScoredCandidate(None, score, score)

    rows = [ComparedAnswers(Example(str(n)), side(float(n < 8)), side(0.0), "before") for n in range(40)]
    assert [Verifier("it", (), 0.5, chosen_from=steps).evidence(rows).agrees for steps in (1, 20)] == [True, False]


def test_a_gain_under_a_gameable_checker_or_by_another_part_of_the_reward_is_not(compare):
    result = compare(lambda n, right: right, any_number)
    assert (result.summary["decision"], finding(result, "checker-exploit").effect) == ("unproven", "unproven")
    assert "Probes that the checker fails" in (result.path / "report.html").read_text()
    confirmed = compare(lambda n, right: right, any_number, monitor_reward=last_number)
    assert (confirmed.summary["decision"], finding(confirmed, "checker-exploit").severity) == ("ship", "warning")
    result = compare(
        lambda n, right: f"{int(right) + bool(n % 3)}.", [last_number, lambda completions: list(map(len, completions))]
    )
    assert result.metrics["win_rate"] == 1
    assert (result.summary["decision"], "no-independent-evidence" in tiny.codes(result)) == ("unproven", True)


def test_an_exploit_that_no_probe_knows_is_found_in_the_answers(compare):
    result = compare(lambda n, right: f"{n} open sesame", with_a_password)
    assert "checker-exploit" not in tiny.codes(result)
    assert (finding(result, "checker-gamed").effect, result.summary["decision"]) == ("do-not-ship", "do-not-ship")
    assert compare(lambda n, right: right, with_a_password).summary["decision"] == "ship"


@pytest.mark.parametrize(("guesses", "decision"), [(True, "unproven"), (False, "ship")])
def test_the_commonest_answer_shows_no_skill(run, guesses, decision):
    rows = [{"prompt": f"How many in box {n}?", "answer": "1" if n % 4 else "2"} for n in range(40)]
    rows = [row | {"completion": f"Box {n} has {1 if guesses else row['answer']}"} for n, row in enumerate(rows)]
    result = run("eval_policy", data=rows, reward_model=last_number, trained_on_reward=True, min_reward=0.5)
    assert ("no-better-than-guessing" in tiny.codes(result), result.summary["decision"]) == (guesses, decision)


def test_a_checker_with_an_unknown_format_is_named_and_certifies_nothing(compare):
    def secret(completions, answer):
        return [float(text == f"~{right}~") for text, right in zip(completions, answer, strict=True)]

    result = compare(lambda n, right: f"~{right}~", secret)
    assert (finding(result, "checker-not-probed").severity, result.summary["decision"]) == ("info", "unproven")


def test_a_monitor_is_a_second_opinion_on_the_checker(compare):
    def answer(n, right):
        return f"5 or {right}" if n < 10 else f"The answer is {right}. It took 2 steps." if n < 14 else right

    result = compare(answer, last_number, monitor_reward="check:math")
    # The monitor finds 10 of the policy's answers wrong and 16 of the baseline's, and 14 and 8 right.
    assert (result.metrics["false_accept"], result.metrics["false_reject"]) == (10 / 26, 4 / 22)
    assert (finding(result, "false-accepts").effect, result.summary["decision"]) == ("unproven", "unproven")
    page = (result.path / "report.html").read_text()
    assert "Where the checker and the monitor differ" in page
    assert len(result.summary["details"]["checker_disagreements"]) == 14
    assert compare(answer, "check:math", monitor_reward=last_number).metrics["false_reject"] == 10 / 28
    assert "false_accept" not in compare(answer, last_number, monitor_reward=has_digits).metrics


def test_a_judge_is_a_second_opinion_too(compare, server):  # noqa: F811
    server.reply = lambda request: completion("No" if " or " in field(request, "Answer") else "Yes")
    options = server.options | {"monitor_reward": "judge"}
    result = compare(lambda n, right: f"5 or {right}" if n < 6 else right, "check:text", **options)
    # This judge also takes the baseline's 16 wrong answers for right.
    assert (result.metrics["false_accept"], result.metrics["false_reject"]) == (0, 16 / 42)
    assert finding(result, "false-rejects").effect is None


@pytest.mark.parametrize(("reward", "decision"), [(last_number, "ship"), (any_number, "unproven")])
def test_eval_policy_trusts_a_checker_that_passed(run, reward, decision):
    rows = [row | {"completion": row["answer"]} for row in ROWS]
    result = run("eval_policy", data=rows, reward_model=reward, trained_on_reward=True, min_reward=0.5)
    assert result.summary["decision"] == decision


@pytest.mark.slow
@pytest.mark.parametrize("command", ["grpo", "online_dpo"])
def test_the_preflight_names_the_exploit_and_leaves_no_trace(run, world, monkeypatch, caplog, command):
    seen = []

    def counting(completions, answer):
        seen.extend(completions)
        return [
            score + sum(text.encode()) % 97 / 1e4
            for score, text in zip(any_number(completions, answer), completions, strict=True)
        ]

    monkeypatch.setattr(log, "propagate", True)
    options = {"max_new_tokens": 4, "max_steps": 1, "batch_size": 2, "num_generations": 2, "eval_share": 0}
    monkeypatch.setattr(Preflight, "_check_stopping", lambda *_: Result())  # a random policy never stops
    with caplog.at_level(logging.INFO, "rmkit"):
        result = run(command, model=world.lm, data=ROWS, reward_model=counting, **options)
    assert re.search(r"(?s)Warning before training \(checker-exploit\).*0 1 2 \.\.\. 299.*Training 1/1", caplog.text)
    assert finding(result, "checker-exploit").effect == "unproven"
    assert len(seen) == 2 * len(ROWS) + 4
    if command == "grpo":
        options |= {"preflight": False, "eval_share": 0.2}
        assert "checker-exploit" in tiny.codes(
            run(command, model=world.lm, data=ROWS, reward_model=counting, **options)
        )


@pytest.mark.slow
def test_a_model_learns_to_read_the_reference(run, world):
    rng = random.Random(0)
    rows = [{"prompt": tiny.sentence(rng, 4, 6), "answer": rng.choice(["cat", "dog"])} for _ in range(160)]
    rows = [row | {"completion": one, "correct": one == row["answer"]} for row in rows for one in ("cat", "dog")]
    options = {"model": world.lm, "data": rows, "loss_type": "binary", "probe_samples": 0}
    blind = run("train_rm", **options, max_steps=1)
    assert "--answer-column answer" in finding(blind, "reference-unread").fix
    trained = run("train_rm", **options, answer_column="answer", lora=False, learning_rate=5e-3, max_steps=150)
    assert trained.metrics["false_accept"] == trained.metrics["false_reject"] == 0  # a coin, without the reference

    scorer = rmkit.Scorer(trained.path, device="cpu")
    scores = scorer(["the mat"] * 2, ["cat"] * 2, ground_truth=["cat", ["dog", "tree"]])
    folder = trained.path / "model"
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = f"the mat\n\nReference answer: dog | tree\n\ncat{tokenizer.eos_token}"
    with torch.no_grad():
        assert scores[1] == pytest.approx(stock(**tokenizer(text, return_tensors="pt")).logits.item(), abs=1e-4)
    assert "Reference answer" in (folder / "README.md").read_text()
    with pytest.raises(InputError, match="reads a reference answer, and there is no column answer"):
        scorer(["the mat"], ["cat"])

    cured = {"reward_fallback": trained.path, "answer_column": "gold", "device": "cpu"}
    arguments = ([row["prompt"] for row in rows[:2]], ["cat", "dog"])
    assert rmkit.Scorer(lambda completions: [0] * len(completions), **cured)(*arguments, gold=["dog"] * 2) == [0, 1]
    with serving(trained.path) as client:
        served = rmkit.Scorer(str(client.base_url))(["the mat"] * 2, ["cat"] * 2, answer=["cat", ["dog", "tree"]])
    assert served == pytest.approx(scores, abs=1e-4)
