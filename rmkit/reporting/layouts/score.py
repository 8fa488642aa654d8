"""The page of `score`."""

from rmkit.reporting.figures.reward import reward_charts
from rmkit.reporting.headlines import ROWS
from rmkit.reporting.layouts.base import PageLayout
from rmkit.reporting.row_kinds.responses import RESPONSES
from rmkit.reporting.sections.about import about
from rmkit.reporting.sections.charts import charts
from rmkit.reporting.sections.examples import examples
from rmkit.reporting.sections.headline_tiles import headline_tiles
from rmkit.reporting.sections.mistakes import mistakes

HEADLINES = (ROWS,)

LAYOUT = PageLayout(
    row_kind=RESPONSES,
    headlines=HEADLINES,
    sections=[
        headline_tiles,
        charts(reward_charts),
        mistakes,
        examples,
        about,
    ],
)
