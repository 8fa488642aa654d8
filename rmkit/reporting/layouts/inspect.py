"""The page of `inspect`."""

from rmkit.reporting.figures.data import length_charts
from rmkit.reporting.headlines import ROWS, SHORTER_WINS, HeadlineMetric
from rmkit.reporting.layouts.base import PageLayout
from rmkit.reporting.row_kinds.responses import RESPONSES
from rmkit.reporting.sections.about import about
from rmkit.reporting.sections.charts import charts
from rmkit.reporting.sections.examples import examples
from rmkit.reporting.sections.headline_tiles import headline_tiles
from rmkit.reporting.sections.rendered_rows import rendered_rows

HEADLINES = (
    HeadlineMetric("longer_wins", "The longer answer wins", "rate", *SHORTER_WINS),
    HeadlineMetric("sharing_saves", "Tokens saved by sharing prompts", "rate"),
    HeadlineMetric("duplicates", "Duplicate rows", "number", "contradictions", "contradictory"),
    ROWS,
)

LAYOUT = PageLayout(
    row_kind=RESPONSES,
    headlines=HEADLINES,
    sections=[
        headline_tiles,
        charts(length_charts),
        rendered_rows,
        examples,
        about,
    ],
)
