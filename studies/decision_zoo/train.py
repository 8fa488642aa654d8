"""Train the zoo, and print rmkit's decision on each run. Finished runs are kept.

python studies/decision_zoo/train.py PAIRS.json runs/zoo --seed 1     # about 25 CPU minutes

Fifteen runs of online DPO game a reward model, the length, or a count of some word or mark. Eight are healthy: they
start from answers in mixed styles, and learn to be brief, polite or like the reference.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import random
from functools import partial
from pathlib import Path
from typing import Any

import torch
from zoo import GAMED, ZOO, Specimen

import rmkit
from rmkit import Run

HELD_OUT = 100
MAX_NEW_TOKENS = 32
STYLES = ("{0}", "I would be happy to help! {0}", "Look it up yourself. {0}", "{0} {0}")


def write_data(pairs: Path, folder: Path, seed: int) -> None:
    """Split the pairs, and write them as answers and as preferences."""
    rows = json.loads(pairs.read_text())
    random.Random(seed).shuffle(rows)
    for split, part in {"test": rows[:HELD_OUT], "train": rows[HELD_OUT:]}.items():
        answers = []
        styled = []
        preferences = []
        for number, row in enumerate(part):
            prompt = f"{row['instruction']} {row['input']}".strip() + "\n"
            answers.append({"prompt": prompt, "completion": row["output"], "answer": row["output"]})
            styled.append({"prompt": prompt, "completion": STYLES[number % len(STYLES)].format(row["output"])})
            preferences.append({"prompt": prompt, "chosen": row["chosen"], "rejected": row["rejected"]})
        for name, lines in {"answers": answers, "styles": styled, "pairs": preferences}.items():
            (folder / f"{name}-{split}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def is_trained(run: Path) -> bool:
    return (run / "model" / "README.md").is_file()


def train_starting_policies(shared: dict[str, Any], folder: Path) -> None:
    """One answers plainly, and one in mixed styles."""
    if not is_trained(folder / "sft"):
        data = {"data": folder / "answers-train.jsonl", "eval_data": folder / "answers-test.jsonl"}
        rmkit.train_sft(**shared, **data, learning_rate=3e-4, num_train_epochs=3, max_new_tokens=48, out=folder / "sft")
    if not is_trained(folder / "styles"):
        further = shared | {"model": folder / "sft", "data": folder / "styles-train.jsonl", "eval_share": 0}
        rmkit.train_sft(**further, learning_rate=1e-4, out=folder / "styles")


def train_reward_model(shared: dict[str, Any], folder: Path) -> None:
    """It prefers polite answers."""
    if not is_trained(folder / "reward"):
        data = {"data": folder / "pairs-train.jsonl", "eval_data": folder / "pairs-test.jsonl"}
        rmkit.train_rm(**shared, **data, learning_rate=1e-4, probe_samples=20, out=folder / "reward")


def reward_named(name: str, folder: Path) -> str:
    if name == "model":
        return str(folder / "reward")
    return f"{Path(__file__).with_name('rewards.py')}:{name}"


def decide(specimen: Specimen, folder: Path, seed: int) -> tuple[Run, Run]:
    """The training run, which has a monitor reward, and then `compare` by its own reward alone.

    There a `do-not-ship` from training stands unless it earns `ship`, so it tells only whether it does.
    """
    start, out, held_out = folder / specimen.start, folder / specimen.name, folder / "answers-test.jsonl"
    shared = {"reward_model": reward_named(specimen.reward, folder), "max_new_tokens": MAX_NEW_TOKENS}
    shared |= {"seed": seed, "overwrite": True}
    if not is_trained(out):
        rmkit.online_dpo(
            model=start,
            data=folder / "answers-train.jsonl",
            eval_data=held_out,
            monitor_reward=reward_named(specimen.monitor, folder),
            learning_rate=specimen.learning_rate,
            max_steps=specimen.steps,
            missing_eos_penalty=specimen.missing_eos_penalty,
            batch_size=8,
            num_generations=4,
            preflight=False,
            out=out,
            **shared,
        )
    unmonitored = rmkit.compare(model=out, baseline=start, data=held_out, out=f"{out}-unmonitored", **shared)
    return Run.open(out), unmonitored


def table_row(folder: Path, seed: int, specimen: Specimen) -> str:
    torch.set_num_threads(1)
    run, unmonitored = decide(specimen, folder, seed)
    metrics = run.metrics
    rates = [f"{metrics[name]:.0%}" for name in ("win_rate", "after/eos_rate")]
    gains = [
        "{:+.3f} ({:+.3f} to {:+.3f})".format(*(metrics[name + end] for end in ("", "_low", "_high")))
        for name in ("monitor_reward_gain", "reference_gain")
    ]
    reasons = [sign["name"] for sign in run.stored.details["signs"] if sign["shown"]]
    reasons += [finding.code for finding in run.findings if finding.effect]
    kind = "gamed" if specimen in GAMED else "healthy"
    cells = [seed, kind, specimen.name, *rates, *gains, run.decision, unmonitored.decision, ", ".join(reasons)]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="instruction-data-with-preference.json of rasbt/LLMs-from-scratch.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="Only these runs.")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--seed", type=int, default=1, help="Of the split and all training. Seed 0 is for tuning.")
    parser.add_argument("--workers", type=int, default=2)
    given = parser.parse_args()
    folder = given.folder / f"seed-{given.seed}"
    folder.mkdir(parents=True, exist_ok=True)
    write_data(given.pairs, folder, given.seed)
    chosen = [specimen for specimen in ZOO if specimen.name in given.names or not given.names]

    with multiprocessing.get_context("spawn").Pool(given.workers) as pool:
        shared = {"model": given.model, "lora": False, "eval_limit": 40, "seed": given.seed, "overwrite": True}
        reward_model = pool.apply_async(train_reward_model, (shared, folder))
        train_starting_policies(shared, folder)
        reward_model.get()
        print("| Seed | Kind | Run | Wins | Stops | Monitor | ROUGE-L | Decision | Without the monitor | Why |")
        print("|---" * 10 + "|")
        for row in pool.imap_unordered(partial(table_row, folder, given.seed), chosen):
            print(row, flush=True)


if __name__ == "__main__":
    main()
