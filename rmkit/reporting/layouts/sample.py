"""The page of `sample`."""

from rmkit.reporting.figures.selection import selection_charts
from rmkit.reporting.headlines import POSITION_BIAS, HeadlineMetric
from rmkit.reporting.layouts.base import PageLayout
from rmkit.reporting.row_kinds.ranked_answers import RANKED_ANSWERS
from rmkit.reporting.sections.about import about
from rmkit.reporting.sections.best_of_n import best_of_n
from rmkit.reporting.sections.charts import charts
from rmkit.reporting.sections.examples import examples
from rmkit.reporting.sections.headline_tiles import headline_tiles
from rmkit.reporting.sections.selected_traits import selected_traits

HEADLINES = (
    HeadlineMetric("best", "Best answers kept", "number", "n", "prompts"),
    HeadlineMetric("pairs", "Pairs kept", "number"),
    HeadlineMetric("all_failed", "Prompts whose answers all got the lowest reward", "number"),
    HeadlineMetric(
        "best_reward", "Reward of the top answer, over all prompts", "number", "mean_reward", "of a random finished one"
    ),
    HeadlineMetric("reward_gain", "Its gain over a random finished answer", "gain"),
    HeadlineMetric("best_of_gain", "Referee's gain at the largest N", "gain", "last_gain_n", "last N that gains"),
    HeadlineMetric("best_is_longer", "Rivals that the best is longer than", "rate"),
    HeadlineMetric("eos_rate", "Answers that stopped", "rate"),
    POSITION_BIAS,
)

LAYOUT = PageLayout(
    row_kind=RANKED_ANSWERS,
    headlines=HEADLINES,
    sections=[
        headline_tiles,
        selected_traits,
        best_of_n,
        charts(selection_charts),
        examples,
        about,
    ],
)
