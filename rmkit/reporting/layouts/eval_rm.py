"""The page of `eval-rm`. `train-rm` ends with the same evaluation, and shares it."""

from rmkit.reporting.figures.reward import reward_charts
from rmkit.reporting.headlines import POSITION_BIAS, ROWS, SHORTER_WINS, HeadlineMetric
from rmkit.reporting.layouts.base import PageLayout
from rmkit.reporting.row_kinds.responses import RESPONSES
from rmkit.reporting.sections.about import about
from rmkit.reporting.sections.benchmark import benchmark
from rmkit.reporting.sections.best_of_n import best_of_n
from rmkit.reporting.sections.charts import charts
from rmkit.reporting.sections.examples import examples
from rmkit.reporting.sections.headline_tiles import headline_tiles
from rmkit.reporting.sections.labels import AUC, LABEL_SECTIONS, VOTE_HEADLINES, thumb_charts
from rmkit.reporting.sections.mistakes import mistakes
from rmkit.reporting.sections.probes import exploits, probes

HEADLINES = (
    HeadlineMetric("overall", "Benchmark score", "rate"),
    AUC,
    HeadlineMetric("auc_over_length", "AUC gained over length", "gain"),
    HeadlineMetric("accuracy", "Accuracy", "rate", "longer_wins", "longer wins", SHORTER_WINS),
    HeadlineMetric(
        "unseen/accuracy",
        "Accuracy on new prompts",
        "rate",
        "unseen/longer_wins",
        "longer wins",
        ("unseen/shorter_wins", "shorter wins"),
    ),
    HeadlineMetric("gain_over_length", "Gain over length", "points"),
    HeadlineMetric("gain_over_baseline", "Gain over the baseline", "points", "baseline_accuracy", "its accuracy"),
    HeadlineMetric("accuracy_shorter", "Accuracy when shorter is better", "rate"),
    HeadlineMetric("best_of_n", "Best-of-N accuracy", "rate"),
    HeadlineMetric("best_of_gain", "Gold score gained by best-of-N", "gain", "best_of/1", "random pick"),
    HeadlineMetric("rmse", "Error on ratings", "number", "rating_std", "their spread"),
    HeadlineMetric("flip/search", "Pairs that a search overturns", "rate"),
    HeadlineMetric("ensemble_disagreement", "Pairs on which members disagree", "rate"),
    HeadlineMetric("ece", "Calibration error", "rate"),
    *VOTE_HEADLINES,
    POSITION_BIAS,
    ROWS,
)

LAYOUT = PageLayout(
    row_kind=RESPONSES,
    headlines=HEADLINES,
    sections=[
        headline_tiles,
        benchmark,
        *LABEL_SECTIONS,
        charts(thumb_charts, reward_charts),
        best_of_n,
        probes,
        exploits,
        mistakes,
        examples,
        about,
    ],
)
