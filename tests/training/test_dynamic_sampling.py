"""grpo --dynamic-sampling."""

import pytest

from rmkit.errors import RunError
from rmkit.results.record import Run
from rmkit.training.loop import Loop
from tests import tiny

pytestmark = pytest.mark.slow


def varies_on_hard_rows(completion_ids, hard, **_):
    return [sum(ids) / 1000 if is_hard else 9.0 for ids, is_hard in zip(completion_ids, hard, strict=True)]


@pytest.fixture
def options(world):
    rows = [{"prompt": f"the cat {number}", "hard": number % 3 == 0} for number in range(36)]
    sampling = {"max_new_tokens": 4, "num_generations": 3, "missing_eos_penalty": 0, "preflight": False}
    training = {"batch_size": 6, "max_steps": 4, "eval_share": 0, "learning_rate": 1e-3}
    return {"model": world.lm, "data": rows, "reward_model": varies_on_hard_rows} | sampling | training


def test_tied_groups_are_replaced_and_the_metrics_still_describe_the_planned_prompts(run, options, monkeypatch):
    plain = run("grpo", **options)
    trained_on = []
    backpropagate = Loop._backpropagate

    def watched(loop, gradient):
        trained_on.append([item.example for item in gradient.items])
        return backpropagate(loop, gradient)

    monkeypatch.setattr(Loop, "_backpropagate", watched)
    dynamic = run("grpo", **options, dynamic_sampling=True)
    for examples in trained_on:
        numbers = {int(example.prompt.split()[-1]) for example in examples}
        assert len(numbers) == 6
        assert all(number % 3 == 0 for number in numbers)

    assert dynamic.steps()[0]["reward"] == plain.steps()[0]["reward"]
    for ours, theirs in zip(dynamic.steps(), plain.steps(), strict=True):
        assert ours["frac_reward_zero_std"] == theirs["frac_reward_zero_std"]
        assert theirs["frac_tokens_with_gradient"] == pytest.approx(1 - theirs["frac_reward_zero_std"], abs=0.05)
        assert ours["frac_tokens_with_gradient"] == pytest.approx(6 / (6 + ours["spare_prompts"]), abs=0.05)
    assert plain.metrics["frac_tokens_with_gradient"] == pytest.approx(1 / 3, abs=0.15)


def test_a_step_gives_up_when_every_group_is_tied(run, options, tmp_path):
    options["data"] = [row | {"hard": False} for row in options["data"]]
    with pytest.raises(RunError, match="changed no weight"):
        run("grpo", **options | {"max_steps": 1, "out": tmp_path}, dynamic_sampling=True, dynamic_sampling_batches=2)
    (step,) = Run.open(tmp_path).steps()
    assert (step["spare_prompts"], step["frac_tokens_with_gradient"]) == (12, 0)


def test_it_resumes_exactly_between_two_passes(run, options, monkeypatch, tmp_path):
    options |= {"dynamic_sampling": True, "num_iterations": 2, "save_steps": 1}
    unbroken = run("grpo", **options)
    take_step = Loop._step
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_step", lambda loop, step: 1 / 0 if step == 2 else take_step(loop, step))
        with pytest.raises(RunError):
            run("grpo", **options, out=tmp_path / "out")
    resumed = run("grpo", **options, out=tmp_path / "out", resume=True)
    tiny.assert_same_weights(unbroken, resumed, 0)
    tiny.assert_same_steps(unbroken, resumed, 0)
