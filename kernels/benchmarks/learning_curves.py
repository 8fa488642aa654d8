"""Train one real model on the fast engine and on `stock`, and set their difference beside that between seeds.

python learning_curves.py MODEL PAIRS DTYPE [--seeds N] [--workers N]
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import numpy as np

import rmkit


def curve(given: argparse.Namespace, command: str, case: tuple[str, int]) -> np.ndarray:
    """The loss, averaged over each fifth of the steps."""
    engine, seed = case
    with tempfile.TemporaryDirectory() as out:
        settings = {"max_steps": given.steps, "learning_rate": 5e-4, "eval_share": 0, "engine": engine, "seed": seed}
        run = getattr(rmkit, command)(model=given.model, data=given.pairs, out=out, dtype=given.dtype, **settings)
        steps = run.steps()
    assert (run.summary["engine"] == "stock") == (engine == "stock"), "no fast engine serves this model"
    return np.array([row["loss"] for row in steps]).reshape(5, -1).mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "pairs", "dtype"):
        parser.add_argument(name)
    for name, default in (("--seeds", 5), ("--steps", 100), ("--workers", 1)):
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args()
    with ProcessPoolExecutor(given.workers, multiprocessing.get_context("spawn")) as pool:
        for command in ("train_rm", "dpo"):
            curves = pool.map(partial(curve, given, command), product(("auto", "stock"), range(given.seeds)))
            fast, stock = np.reshape(list(curves), (2, given.seeds, -1))
            gaps = (fast - stock).mean(1)
            print(f"{command}: mean curve, fast {fast.mean(0).round(3)}, stock {stock.mean(0).round(3)}")
            print(f"{command}: largest gap between engines, by seed {abs(fast - stock).max(1).round(3)}")
            print(f"{command}: largest gap from one seed to the next {abs(np.diff(stock, axis=0)).max(1).round(3)}")
            error = gaps.std(ddof=1) / given.seeds**0.5
            print(f"{command}: mean loss, fast less stock {gaps.mean():+.3f}, standard error {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
