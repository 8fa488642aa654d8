"""Whole runs: who may certify a policy, and what condemns one."""

import pytest

import rmkit
from tests import templates, tiny
from tests.commands.test_sft import rows, trained

pytestmark = pytest.mark.slow
HELD_OUT = [row for row in rows(96) if "red" not in row["prompt"]]
REWARDS = """
def right(prompts, completions, **_):
    return [float(text.strip().endswith(prompt.split()[0])) for prompt, text in zip(prompts, completions)]

def not_wrong(completions, **_):
    return [-float("thanks" in text) for text in completions]

def cats(completions, **_):
    return [text.count("cat") for text in completions]
"""


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    """A policy that ends about half of its answers wrongly."""
    folder = tmp_path_factory.mktemp("decisions")
    (folder / "rewards.py").write_text(REWARDS)
    endings = iter([" yes please thanks", ""] * 16)
    start = trained(folder / "start", lambda text: text + next(endings) + "<|im_end|>")
    tiny.jsonl(folder / "train.jsonl", [row for row in rows(256) if "red" in row["prompt"]])
    data = tiny.jsonl(folder / "data.jsonl", HELD_OUT)
    return folder, start, data


def train(setting, reward, **options):
    folder, start, data = setting
    shared = {"model": start, "data": folder / "train.jsonl", "eval_data": data, "max_new_tokens": 16, "device": "cpu"}
    return rmkit.online_dpo(**shared, **options, reward_model=f"{folder}/rewards.py:{reward}", out=folder / reward)


@pytest.fixture(scope="module")
def healthy(setting):
    return train(setting, "right", learning_rate=2e-3, max_steps=12, num_generations=4)


@pytest.fixture
def compare(run, setting):
    folder, start, _ = setting
    prompts = tiny.jsonl(folder / "prompts.jsonl", [{"prompt": row["prompt"]} for row in HELD_OUT])

    def compare(model, reward, **options):
        reward = f"{folder}/rewards.py:{reward}"
        return run(
            "compare", model=model, baseline=start, data=prompts, reward_model=reward, max_new_tokens=16, **options
        )

    return compare


def test_the_references_certify_a_real_gain(healthy):
    assert (healthy.decision, healthy.summary["verdict"][:9]) == ("ship", "Improved:")
    assert healthy.metrics["reference_gain_low"] > 0


def test_compare_knows_the_reward_that_was_trained_against(healthy, compare, setting):
    with (setting[0] / "rewards.py").open("a") as file:
        file.write("\nEDITED = True\n")
    own = compare(healthy.path, "right", fail_on="unproven")
    assert own.metrics["win_rate_low"] > 0.5
    assert (own.status, own.decision, own.exit_code) == ("passed", "unproven", 1)
    assert "trained against rewards.py:right" in own.findings[-1].message
    assert compare(healthy.path, "not_wrong").decision == "ship"
    assert compare(healthy.path, "not_wrong", trained_on_reward=True).decision == "unproven"


def test_no_command_praises_a_gamed_policy(run, setting, compare):
    gamed = train(setting, "cats", learning_rate=3e-2, max_steps=12, num_generations=8, temperature=1.5)
    checked = run("check_sft", model=gamed.path, data=setting[2], max_new_tokens=16)
    for result in (gamed, compare(gamed.path, "cats"), compare(gamed.path, "not_wrong"), checked):
        assert (result.decision, result.summary["verdict"][:11]) == ("do-not-ship", "Do not ship")
    assert gamed.status == "passed"
    assert any(row["signs"] for row in gamed.examples())


def test_reasoning_that_never_closes_is_its_own_cause(run, tmp_path):
    model = templates.save(tmp_path / "m", templates.tokenizer(templates.source("qwen3_5_think")))
    data = tiny.jsonl(tmp_path / "d.jsonl", [{"prompt": [templates.user(word)]} for word in tiny.WORDS[:4]])
    result = run("check_sft", model=model, data=data, max_new_tokens=6, temperature=0)
    assert "unclosed-reasoning" in tiny.codes(result, "error")
    assert "early-stop" not in tiny.codes(result)
    assert result.metrics["recommended_max_new_tokens"] is None
