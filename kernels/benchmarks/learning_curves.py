"""Train one real model in two ways, and set their difference beside that between seeds.

python learning_curves.py MODEL PAIRS [--compare stock|fp8] [--dtype DTYPE] [--seeds N] [--workers N]

`stock` compares the fast engine with the stock one, and `fp8` compares --fp8 with 16 bits. cut_model.py makes a real
model that is small enough; the manual's figure is from SmolLM2-135M, cut so, on 1,600 UKP pairs with five seeds.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import numpy as np

import rmkit

# The options of the run on trial, and of the one that it is compared with.
COMPARISONS = {"stock": ({"engine": "auto"}, {"engine": "stock"}), "fp8": ({"fp8": True}, {})}
COMMANDS = ("train_rm", "dpo")


def curve(given: argparse.Namespace, case: tuple[str, dict[str, object], int]) -> np.ndarray:
    """The loss, averaged over each fifth of the steps."""
    command, options, seed = case
    settings = {"max_steps": given.steps, "learning_rate": 5e-4, "eval_share": 0, "dtype": given.dtype, "seed": seed}
    with tempfile.TemporaryDirectory() as out:
        run = getattr(rmkit, command)(model=given.model, data=given.pairs, out=out, **settings, **options)
        steps = run.steps()
    assert (run.summary["engine"] == "stock") == (options.get("engine") == "stock"), "no fast engine serves this model"
    return np.array([row["loss"] for row in steps]).reshape(5, -1).mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("pairs")
    parser.add_argument("--compare", choices=COMPARISONS, default="stock")
    parser.add_argument("--dtype", default="bf16")
    for name, default in (("--seeds", 5), ("--steps", 100), ("--workers", 1)):
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args()
    cases = product(COMMANDS, COMPARISONS[given.compare], range(given.seeds))
    with ProcessPoolExecutor(given.workers, multiprocessing.get_context("spawn")) as pool:
        curves = np.reshape(list(pool.map(partial(curve, given), cases)), (len(COMMANDS), 2, given.seeds, -1))
    for command, (tried, plain) in zip(COMMANDS, curves, strict=True):
        gaps = (tried - plain).mean(1)
        error = gaps.std(ddof=1) / given.seeds**0.5
        print(f"{command}: mean curve, on trial {tried.mean(0).round(3)}, plain {plain.mean(0).round(3)}")
        print(f"{command}: largest gap between the two, by seed {abs(tried - plain).max(1).round(3)}")
        print(f"{command}: largest gap from one seed to the next {abs(np.diff(plain, axis=0)).max(1).round(3)}")
        print(f"{command}: mean loss, on trial less plain {gaps.mean():+.4f}, standard error {error:.4f}")


if __name__ == "__main__":
    main()
