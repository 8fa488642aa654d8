"""Sums with a checkable answer. Run it to print the prompts; `train/arithmetic.py:correct` is their reward."""

import json
import re
from typing import Any


def correct(completions: list[Any], total: list[int], **_: Any) -> list[float]:
    """1 if the last number in the final answer is the data's `total`, and else 0."""
    rewards = []
    for completion, wanted in zip(completions, total, strict=True):
        message = completion[-1]
        numbers = re.findall(r"\d+", message.get("final_answer", message["content"]))  # without any reasoning
        rewards.append(float(numbers[-1:] == [str(wanted)]))
    return rewards


if __name__ == "__main__":
    for first in range(2, 30):
        for second in range(2, 30):
            prompt = [{"role": "user", "content": f"What is {first} plus {second}?"}]
            print(json.dumps({"prompt": prompt, "total": first + second}))
