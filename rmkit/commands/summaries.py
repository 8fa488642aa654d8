"""Each command in a line. Kept apart from the options, which `rmkit --help` has no time to import."""

SUMMARIES = {
    "demo": "Run the whole pipeline on a small built-in data set.",
    "inspect": "Show how a data file is read, tokenized and filtered.",
    "train-rm": "Train a reward model, then evaluate it.",
    "eval-rm": "Measure a reward's accuracy, calibration and biases.",
    "score": "Score each row with a reward.",
    "audit": "Find the labels to doubt, and write the data without them.",
    "serve": "Serve a reward over HTTP.",
    "train-sft": "Fine-tune on answers, then check that the model stops.",
    "check-sft": "Check that a model stops and answers like its data.",
    "dpo": "Train a policy on preference pairs.",
    "online-dpo": "Train a policy on its own samples, ranked by a reward.",
    "grpo": "Train a policy on groups of its own samples, with GRPO or RLOO.",
    "sample": "Draw N answers per prompt, and keep the best by a reward.",
    "compare": "Measure the win rate of --model over --baseline.",
    "nightly": "Run a suite of checks, and fail on regressions.",
    "report": "Redraw a run's report, or rank several runs.",
    "export": "Export a run's model as a standalone one, and verify it.",
}
