"""Served rewards and best-of-N sampling"""

from rmkit.results.findings.registry import declare

FOREIGN_TOKENS = declare(
    "foreign-tokens",
    "warning",
    threshold="Text that reaches `rmkit serve` already rendered spells a control token that the reward model lacks.",
    meaning="It was rendered for another model, usually the policy. The reward model reads those tokens as words.",
    fix="Send messages to /v1/rewards, or use a reward model with the policy's chat template.",
)

NOT_RENDERED = declare(
    "not-rendered",
    "warning",
    threshold="A route of `rmkit serve` that takes whole texts gets one without the reward model's chat format.",
    meaning="It was scored as it stands, although the model was trained on conversations.",
    fix="Render the conversation with the reward model's tokenizer, or send it to /v1/rewards.",
)

SENT_AS_TEXT = declare(
    "sent-as-text",
    "info",
    threshold="Plain strings go to a vLLM reward whose model has no chat template, or `none` is the chosen template.",
    meaning="vLLM adds no EOS token to such text. `rmkit score` does, so the two can give different scores.",
    fix="If the model was trained with EOS after each answer, serve it with `rmkit serve`.",
)

OVER_OPTIMISED = declare(
    "over-optimised",
    "warning",
    threshold="The gold or monitor score of the reward's pick is lower at the largest N than at a smaller one "
    "(paired test, 2.5% over all comparisons).",
    meaning="The answers that the reward likes most are worse ones. Training against it would find them too.",
    fix="Sample fewer answers per prompt, or improve the reward: read its top picks, and add pairs that reject them.",
)

MONITOR_NO_GAIN = declare(
    "referee-no-gain",
    "warning",
    threshold="At no N does --monitor-reward score the pick above a random finished answer by more than noise.",
    meaning="Nothing but the reward itself says that the picked answers are better.",
    fix="Use more prompts, or check both rewards with `rmkit eval-rm`.",
)

NO_FINISHED_ANSWER = declare(
    "no-finished-answer",
    "info",
    threshold="A prompt has no answer that both ends and has a reward. A warning above 10% of the prompts.",
    meaning="It is in neither best.jsonl nor pairs.jsonl, which then lean towards prompts with short answers.",
    fix="Raise --max-new-tokens, or check that the policy stops with `rmkit check-sft`.",
)

ALL_ANSWERS_FAILED = declare(
    "all-answers-failed",
    "info",
    threshold="Without --min-reward, all finished answers to a prompt get the lowest reward of the run, and that is a "
    "tie; or at best 0, where others get more. A run in which all get 1 has no such prompt. A warning above half of "
    "the prompts.",
    meaning="All of them failed, so the prompt is left out of best.jsonl.",
    fix="Raise --num-generations. If that reward is good enough, pass it as --min-reward.",
)

MALFORMED_CALLS = declare(
    "malformed-calls",
    "warning",
    threshold="Every answer with a prompt's top reward has a tool call that cannot be read, names no tool, or has "
    "missing or unknown arguments.",
    meaning="Training on such a turn teaches that call. In best.jsonl and as `chosen` it is marked `loss: false`, "
    "except in rows that are copied from the input. An answer that ends with one is not picked.",
    fix="rmkit's trainers skip a marked turn; for another trainer, drop those rows. To get clean answers, raise "
    "--num-generations, or make the reward count failed calls.",
)

TIED_ANSWERS = declare(
    "tied-answers",
    "warning",
    threshold="For more than half of the prompts with several finished answers, all of those have the same reward.",
    meaning="The reward then has no choice to make, and the prompt gives no pair.",
    fix="Pass --min-reward to leave out prompts with no good answer. If the answers are alike, raise --temperature.",
)

SELECTS_FOR_LENGTH = declare(
    "selects-for-length",
    "warning",
    threshold="The best answer is longer, or shorter, than over 75% of its rivals, by the whole 95% interval.",
    meaning="Training on these answers will mostly change their length.",
    fix="If that is not the aim, pass --max-length-ratio for the pairs, or train the reward with --harden.",
)

SELECTS_DEGENERATE = declare(
    "selects-degenerate",
    "warning",
    threshold="Best answers are empty, loop or start another speaker's turn more often than the others (95% interval).",
    meaning="The reward prefers such answers, and training on them teaches the same.",
    fix="Read them in the report. Improve the reward, or add a reward function that penalises them.",
)

NOTHING_SELECTED = declare(
    "nothing-selected",
    "warning",
    threshold="best.jsonl is empty, or pairs.jsonl is although prompts have several finished answers.",
    meaning="No answer or pair passed the filters.",
    fix="Loosen --min-reward, --min-gap or --max-length-ratio. Give ranked.jsonl as --data to filter without sampling.",
)
