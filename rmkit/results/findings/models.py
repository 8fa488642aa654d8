"""Loading a model"""

from rmkit.results.findings.registry import declare

UNUSED_WEIGHTS = declare(
    "unused-weights",
    "warning",
    threshold="A stored tensor has no place in the loaded model. Not counted: a language model's output layer under "
    "a new score head, and image or audio towers.",
    meaning="The model that runs is not the whole model that was saved, so its outputs may differ from its authors'.",
    fix="Check that config.json describes these weights, and that an adapter names the base it was trained on.",
)
HEAD_REPLACED = declare(
    "head-replaced",
    "info",
    threshold="train-rm starts from a classifier whose head has another number of outputs than is needed.",
    meaning="A reward model has one output, or one per attribute, so the stored head is dropped and a new one is "
    "trained.",
    fix="Nothing, if that is intended. To use the classifier as it is, score with it and pass --reward-label.",
)
EXPERTS_FROZEN = declare(
    "experts-frozen",
    "info",
    threshold="A mixture of experts is trained with LoRA, and some of its experts have no adapter.",
    meaning="The experts hold most of the model's weights, and they do not change in this run.",
    fix="Pass --lora-experts to adapt them too, or --no-lora to train every weight.",
)
LORA_TARGETS_IGNORED = declare(
    "lora-targets-ignored",
    "warning",
    threshold="--model is an adapter, and --lora-target-modules or --lora-experts names a layer that it lacks.",
    meaning="Training continues the existing adapter with its own layers, so the named ones do not train.",
    fix="Merge the adapter into its base with `rmkit export`, and train from the export.",
)
TOKEN_ROWS_FROZEN = declare(
    "token-rows-frozen",
    "warning",
    threshold="The data uses an added token whose embedding or output row is untrained, and the adapter cannot train "
    "that row: it is an existing adapter, or the model is an encoder-decoder.",
    meaning="The model cannot learn to tell such tokens apart, or to write them.",
    fix="Pass --no-lora. For an existing adapter, `rmkit export` it and train from the export.",
)
UNVERIFIED_DEPENDENCY = declare(
    "unverified-dependency",
    "warning",
    threshold="A model has no full record of the weights of its base or reference. Its reference was found in a new "
    "place or has newer files; or its base has newer files, and its recorded outputs cannot rule out a change.",
    meaning="If the base or reference is not the one that the model was trained with, its scores are wrong.",
    fix="Check that the named folder holds the original weights. `rmkit export` makes a model that needs no base.",
)
