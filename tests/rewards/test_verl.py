"""A function that is written for verl gets what verl's reward managers pass."""

import asyncio

import pandas as pd
import pytest

from rmkit.data.example import Example
from rmkit.errors import InputError
from rmkit.rewards.function import FunctionReward
from tests.templates import assistant, user

COLUMNS = {"data_source": "sums", "reward_model": {"style": "rule", "ground_truth": "4"}, "extra_info": {"index": 7}}
EXAMPLES = [Example([user("2+2")], [[assistant("4", reasoning_content="hm")], [assistant("5")]], columns=COLUMNS)]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, extra_info.pop("index")) == ("sums", 7)
    return float(solution_str == f"<think>\nhm\n</think>\n\n{ground_truth}")


def as_dict(solution_str, **others):
    return {"score": compute_score(solution_str=solution_str, **others), "pred": solution_str}


async def awaited(data_source, solution_str, ground_truth, extra_info):
    return await asyncio.sleep(0, compute_score(data_source, solution_str, ground_truth, extra_info))


def batched(data_sources, solution_strs, ground_truths, extra_infos):
    rows = zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)
    return [{"score": compute_score(*row)} for row in rows]


@pytest.mark.parametrize("function", [compute_score, as_dict, awaited, batched])
def test_each_form_gives_the_same_scores(function):
    assert FunctionReward(function)(EXAMPLES)[0].tolist() == [1, 0]


def test_a_missing_ground_truth_is_named():
    with pytest.raises(InputError, match=r"reward_model\.ground_truth"):
        FunctionReward(compute_score)([Example("2+2", ["4"], columns={"answer": "4"})])


@pytest.mark.slow
def test_verls_parquet_rows_reach_it(run, world, tmp_path):
    def recording(data_source, solution_str, ground_truth, extra_info=None):
        seen.add((data_source, ground_truth, extra_info["index"]))
        return len(solution_str)

    seen = set()
    rows = [COLUMNS | {"prompt": [user(f"a {word}")], "ability": "math"} for word in ("cat", "dog")]
    pd.DataFrame(rows).to_parquet(tmp_path / "train.parquet")
    run("sample", model=world.chat, data=tmp_path / "train.parquet", reward_model=recording, max_new_tokens=3)
    assert seen == {("sums", "4", 7)}
