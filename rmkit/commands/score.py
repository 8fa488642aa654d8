"""rmkit score"""

from __future__ import annotations

from rmkit.app.independence import warn_of_flaws
from rmkit.app.lifecycle import framed
from rmkit.app.lineage import read_with_lineage, reward_lineage, stamped
from rmkit.app.rendering import check_reward_input
from rmkit.app.runtime import start_runtime
from rmkit.evaluation.reward.scoring import score_responses
from rmkit.options.base import as_list
from rmkit.options.reward_checks import ScoreOptions
from rmkit.results.folder import RunFolder
from rmkit.results.lineage import Lineage
from rmkit.rewards.loading import RewardLoader


@framed("score")
def main(options: ScoreOptions, run: RunFolder) -> None:
    """Write a reward for each response."""
    examples, inherited = read_with_lineage(options, options.data, "responses", run)
    runtime = start_runtime(options, run)
    reward = RewardLoader(runtime, subject=True).load(options.model, "model", as_list(options.reward_weights))
    scoring = reward_lineage(options, options.model, reward)
    warn_of_flaws(scoring, run)
    examples = check_reward_input(run, reward, examples, options)
    lineage = Lineage.of(inherited, scoring.passed_on("picked"))
    run.record(stamped(score_responses(reward, examples, runtime.world), lineage))
