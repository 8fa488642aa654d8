"""From a judge to a reward model, small enough for a CPU: python studies/cheap_reward.py FOLDER

The judge marks the sentiment of 640 sampled film reviews, and the reward learns from those model-labelled ranks. Both
then score answers to new prompts.
"""

import json
import random
import sys
from pathlib import Path

import rmkit

THINGS = """beach park kitchen street garden river market station mountain farm bridge forest office boat train bicycle
table window lake field school church road city snow rain sunset tree horse dog cat bird car bus ball guitar book cake
pizza flower fence bench tent fire pool stage truck plane kite camera phone bed sofa door roof hill island desert
village harbour airport library museum hospital stadium shop restaurant hotel castle tower cave valley cloud moon wave
rock sand grass sheep cow fish apple coffee bread hat shoe umbrella piano drum clock lamp mirror painting computer
ladder tractor barn fountain statue flag balloon basket bottle candle chair desk gate path pond wall yard"""
TRAINING_PROMPTS = 80
RUBRIC = [{"criterion": "Is the sentiment of the review positive?", "points": 1}]
QUESTION = "Task: {prompt}\nReview: {completion}\n{criterion} Reply Yes or No."


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rubric.json").write_text(json.dumps(RUBRIC))
    rows = [{"prompt": f"Write a short review of the movie The {thing.title()}."} for thing in THINGS.split()]
    random.Random(0).shuffle(rows)
    sampling = {"model": "google/flan-t5-small", "num_generations": 8, "max_new_tokens": 48}
    judging = {"judge": "google/flan-t5-base", "rubric": folder / "rubric.json", "judge_prompt": QUESTION}

    labelled = rmkit.sample(**sampling, **judging, data=rows[:TRAINING_PROMPTS], out=folder / "labelled")
    cheap = rmkit.train_rm(
        model="sentence-transformers/all-MiniLM-L6-v2",
        data=labelled.path / "ranked.jsonl",
        lora=False,
        learning_rate=1e-4,
        batch_size=4,
        num_train_epochs=3,
        eval_share=0,
        out=folder / "cheap",
    )
    beside = {"reward_model": cheap.path, "monitor_reward": "judge"}
    print(rmkit.sample(**sampling, **judging, **beside, data=rows[TRAINING_PROMPTS:], out=folder / "beside").metrics)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
