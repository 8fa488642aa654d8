"""Stopping and answering"""

from rmkit.results.findings.registry import declare

LEAST_CALL_RATE = 0.8
LEAST_ARGUMENT_LIKENESS = 0.5
RUN_WITH_FIX = "Run `rmkit check-sft` with --fix DIR, which writes a corrected copy of the model."

MISSING_TEMPLATE = declare(
    "missing-template",
    "error",
    threshold="The data holds chat messages, and the tokenizer has no chat template.",
    meaning="A plain built-in template was used, which is probably not the one that the model was trained with.",
    fix="Pass the template that it was trained with as --chat-template, with --fix DIR to save it; "
    "or run `rmkit train-sft`.",
)
STOP_TOKEN_MISMATCH = declare(
    "stop-token-mismatch",
    "error",
    threshold="Generation does not stop at the template's end-of-turn token, at the tokenizer's EOS, or at a control "
    "token after which at least 30% of the answers run on. It is a warning if only config.json names another EOS.",
    meaning="The model's files disagree about which token ends an answer, so generation can run past the end.",
    fix=RUN_WITH_FIX,
)
UNTRAINED_TOKEN = declare(
    "untrained-token",
    "error",
    threshold="The embedding of a stop or template token is zero, a near copy of unused ones, or outside the matrix. "
    "It is a warning if this data does not use the token.",
    meaning="The model cannot read or write a token that its template needs.",
    fix="Train its embeddings. `rmkit train-sft` does so under LoRA too, where most trainers leave them frozen.",
)
DOUBLE_BOS = declare(
    "double-bos",
    "error",
    threshold="Prompts start with two BOS tokens. It is a warning if that happens only when the rendered text is "
    "tokenised again with special tokens.",
    meaning="The model gets a prompt that starts differently from those that it was trained on.",
    fix=RUN_WITH_FIX,
)
EOS_TRUNCATED = declare(
    "eos-truncated",
    "error",
    threshold="At least half of the rows are longer than --max-length. It is a warning if fewer are.",
    meaning="A trainer that truncates rows at this length removes their EOS, so the model does not learn to stop.",
    fix="Train with a higher length limit, or with `rmkit train-sft`, which shortens the prompt instead.",
)
UNCLOSED_REASONING = declare(
    "unclosed-reasoning",
    "error",
    threshold="More than 10% of the samples (1 minus --min-eos-rate) end inside their reasoning. It is a warning if "
    "they ran out of tokens and the model closes its reasoning when given more.",
    meaning="The model opens its reasoning and does not close it, so these samples have no final answer.",
    fix="Raise --max-new-tokens, or turn thinking off with --chat-template-kwargs. If the reasoning still does not "
    "end, fine-tune on answers whose reasoning is closed, with loss on the closing token.",
)
EOS_NOT_LEARNED = declare(
    "eos-not-learned",
    "error",
    threshold="Fewer answers stop than --min-eos-rate, and nothing else explains it. It is a warning if enough stop, "
    "but the end token has a probability below 0.02 where the references end.",
    meaning="The model has not learned to end its answers. Often a collator masked EOS out as padding.",
    fix="Fine-tune with loss on the end token. `rmkit train-sft` keeps that loss even when pad = EOS.",
)
BUDGET_TOO_SHORT = declare(
    "budget-too-short",
    "warning",
    threshold="Fewer answers stop than --min-eos-rate and they do not loop, but at least 80% stop when given more "
    "tokens, or the references need more tokens too. It is a note if it concerns the start of an online run that "
    "then learned to stop.",
    meaning="The model does stop. The limit on new tokens is too low for its answers.",
    fix="Raise --max-new-tokens.",
    effect="unproven",
)
EARLY_STOP = declare(
    "early-stop",
    "error",
    threshold="More than 20% of the answers are empty; or they are under 30% of the references' length, and the model "
    "would probably stop partway through a reference.",
    meaning="The model ends its turn before it has answered.",
    fix="Look for empty or truncated answers in the training data, and for loss on padding that is EOS.",
)
REPETITION = declare(
    "repetition",
    "error",
    threshold="More than 20% of the sampled answers end in a loop; or too few answers stop, and half of the others "
    "loop, or 10% of all. It is a warning if only greedy ones do (over 30%).",
    meaning="The model repeats the same few tokens instead of finishing its answer.",
    fix="Check the template, and the training data for repeated text; train longer if the loss was still falling.",
)
OFF_REFERENCE = declare(
    "off-reference",
    "error",
    threshold="ROUGE-L is below 0.1, and no higher against an answer's own reference than against another prompt's. "
    "It is a warning if ROUGE-L is below 0.5 and the difference is not significant.",
    meaning="The answers do not follow their prompts in the way that the references do.",
    fix="Check that this is the data and the template that the model was tuned on, and that the adapter was loaded.",
)
BAD_CALLS = declare(
    "bad-calls",
    "warning",
    threshold=f"Where the data calls a tool, under {LEAST_CALL_RATE:.0%} of the samples finish with a call that can be "
    "read, names a tool of the row and has its required arguments; or the model is not shown to pick the data's tool "
    f"more than half of the time; or its arguments have a ROUGE-L below {LEAST_ARGUMENT_LIKENESS} against the data's. "
    "It is an error if significantly more than half of the samples finish without a valid call.",
    meaning="The model may answer well in words, and still cannot use its tools as the data does.",
    fix="Read the samples that have `reference_tool_calls`. Check with `rmkit inspect` that the template shows the "
    "tools and the calls, and train longer.",
    effect="unproven",
)
CALLS_NOT_CHECKED = declare(
    "calls-not-checked",
    "warning",
    threshold="The model was trained on tool calls and the data has none; or the data has too few to check.",
    meaning="Nothing shows that the model can call its tools.",
    fix="Run `rmkit check-sft` on held-out chats that have tool calls.",
    effect="unproven",
)
FEW_SAMPLES = declare(
    "few-samples",
    "warning",
    threshold="Enough answers stop, but the 95% interval of that share reaches 20 points below --min-eos-rate; or it "
    "reaches below --min-eos-rate at all, and --max-prompts left rows out and fewer than 200 in.",
    meaning="A model that too often fails to stop could have passed on so few prompts, by luck.",
    fix="Run `rmkit check-sft` on more prompts, and raise --max-prompts if it leaves some out.",
    effect="unproven",
)
SAMPLER_GAP = declare(
    "sampler-gap",
    "warning",
    threshold="Generation and the training forward pass differ by more than 0.25 nats per token.",
    meaning="Online training would learn from log-probabilities other than those that it sampled with.",
    fix="Try --dtype fp16 or fp32: this model is sensitive to rounding.",
)
SAMPLED = declare(
    "sampled",
    "info",
    threshold="The data has more prompts than --max-prompts. Each tool call in a chat counts as one.",
    meaning="A seeded random sample of the rows was checked.",
    fix="Raise --max-prompts to check more.",
)
FIXED_COPY = declare(
    "fixed-copy",
    "info",
    threshold="--fix was given.",
    meaning="Says where the corrected copy is, or that no fault lies in the config files and nothing was written.",
    fix="Follow the other findings.",
)
