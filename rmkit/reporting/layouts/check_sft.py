"""The page of `check-sft`. `train-sft` ends with the same check, and shares it."""

from rmkit.reporting.figures.stopping import stopping_charts
from rmkit.reporting.headlines import ROWS, HeadlineMetric
from rmkit.reporting.layouts.base import PageLayout
from rmkit.reporting.row_kinds.checked import CHECKED_ANSWERS
from rmkit.reporting.sections.about import about
from rmkit.reporting.sections.charts import charts
from rmkit.reporting.sections.examples import examples
from rmkit.reporting.sections.headline_tiles import headline_tiles
from rmkit.reporting.sections.signs import signs

HEADLINES = (
    HeadlineMetric("eos_rate", "Stop rate", "rate", "greedy_eos_rate", "greedy"),
    HeadlineMetric("unclosed_reasoning_rate", "Reasoning left unclosed", "rate"),
    HeadlineMetric("call_rate", "Valid tool call where the data has one", "rate", "right_tool_rate", "the right tool"),
    HeadlineMetric("eos_probability", "Stop probability where references end", "rate"),
    HeadlineMetric("rouge_l", "ROUGE-L", "number", "rouge_l_mismatched", "on other prompts' references"),
    HeadlineMetric("rouge_l_gain", "ROUGE-L gained over other prompts' references", "gain"),
    HeadlineMetric("perplexity", "Perplexity of references", "number", "perplexity_mismatched", "of other prompts'"),
    HeadlineMetric("recommended_max_new_tokens", "Recommended new tokens", "number"),
    ROWS,
)

LAYOUT = PageLayout(
    row_kind=CHECKED_ANSWERS,
    headlines=HEADLINES,
    sections=[
        headline_tiles,
        signs("References", "Model"),
        charts(stopping_charts),
        examples,
        about,
    ],
)
