"""Reading the data"""

from rmkit.results.findings.registry import declare

ROWS_DROPPED = declare(
    "rows-dropped",
    "warning",
    threshold="Any row is dropped. It is `info` below 2% of the rows, and for ties, lone ratings and rows that are "
    "marked as not to be imitated.",
    meaning="Some rows were read and not used. The message gives the reason and the first such row.",
    fix="Fix those rows.",
)
NO_PROMPT = declare(
    "no-prompt",
    "warning",
    threshold="A kept row has an empty prompt, and `--columns prompt=` was not given.",
    meaning="The model sees the responses without the question that they answer.",
    fix="Check that the file holds the prompts. If the responses need none, say so with `--columns prompt=`.",
)
UNUSED_FIELD = declare(
    "unused-field",
    "warning",
    threshold="A column or message key that could change the meaning of a row (a score, a weight, reasoning, an image, "
    "a second answer) is not used. It is `info` where the row's meaning is clear without it.",
    meaning="The model is trained or scored as if the field were not there.",
    fix="Give the column a role with --columns, or remove the field if it does not matter.",
)
ASSUMED_ORDER = declare(
    "assumed-order",
    "warning",
    threshold="A list of responses has no scores, ranks or order, and its order is used as the ranking. It is "
    "`info` for Alpaca's `output` list, which is best first by convention.",
    meaning="The first response is taken as the best. If the list is not sorted, the labels are noise.",
    fix="Name the ranking with --columns scores=COLUMN, ranks=COLUMN or order=COLUMN. If the list is sorted best "
    "first, say so with `--columns order=`.",
)
GUESSED_PROMPT = declare(
    "guessed-prompt",
    "warning",
    threshold="A row has plain texts and no prompt, and their shared opening has no marker such as `Answer:`. It is "
    "`info` where the opening holds a whole sentence or line.",
    meaning="The prompt is taken from the shared opening. Words with which both answers begin may end up in it.",
    fix="Put the prompt in a column of its own, or pass `--columns prompt=` to keep both texts whole.",
)
SPEAKER_MARKERS = declare(
    "speaker-markers",
    "info",
    threshold="A plain prompt is a dialogue with markers such as `Human:` and `Assistant:`, or `<extra_id_1>`.",
    meaning="The prompt is read as turns, and the chat template writes its own markers.",
    fix="Nothing. To keep the prompts as they are written, pass `--chat-template none`.",
)
OPTIONS_ADDED = declare(
    "options-added",
    "info",
    threshold="A row has the options of a multiple-choice question, and its prompt does not list them.",
    meaning="They are added to the prompt, one to a line, with their own labels or else with letters.",
    fix="Nothing. To leave them out, pass `--columns options=`.",
)
ECHOED_PROMPT = declare(
    "echoed-prompt",
    "info",
    threshold="Every response of a row begins with its prompt. It is a warning if that holds for at least ten rows and "
    "half of the data.",
    meaning="The responses are kept as written, so the model sees the prompt twice.",
    fix="Nothing, if the answers really repeat the question. If the columns hold prompt and answer together, remove "
    "the prompt from them.",
)
RANKED_BY = declare(
    "ranked-by",
    "info",
    threshold="Responses are ranked by one rating while the row has other numbers, or a chosen response has a lower "
    "score than the rejected one.",
    meaning="Another attribute could give another order. The message names the one that decided.",
    fix="To rank by another attribute, name it with --columns.",
)
SOFT_LABELS = declare(
    "soft-labels",
    "info",
    threshold="A pair has votes, counts of votes, or a share; or each row names the annotator who labelled it.",
    meaning="A reward model is trained toward the share of the votes, with a tie as half a vote for each side. "
    "Accuracy is measured against the label, or where there is none against the majority.",
    fix="Nothing. To use the label alone, pass `--columns votes=`.",
)
UNKNOWN_ROLE = declare(
    "unknown-role",
    "warning",
    threshold="A message's role is none of system, developer, user, assistant and tool, or of their usual aliases.",
    meaning="The role goes to the chat template as it is. The turn counts as neither a question nor an answer.",
    fix="Correct the role, unless the chat template knows it.",
)
BLANK_RESPONSE = declare(
    "blank-response",
    "warning",
    threshold="A kept row has a response that is empty or only white space. It is `info` below 2% of the rows.",
    meaning="The empty text is used as an answer. Often a cell was left unfilled, or generation failed.",
    fix="Fill in or remove those rows, unless an empty answer is intended.",
)
MERGED_CELLS = declare(
    "merged-cells",
    "info",
    threshold="A spreadsheet has cells that are merged over several rows of data.",
    meaning="Each of those rows gets the merged cell's value, as the sheet displays it.",
    fix="Nothing, if that is intended. Otherwise unmerge the cells.",
)
FILE_ENCODING = declare(
    "file-encoding",
    "info",
    threshold="A text file is read in an encoding other than UTF-8. It is a warning if a code page was guessed.",
    meaning="Unless --encoding names it, the encoding is guessed from the bytes. The guess can be wrong for a short "
    "file, and for UTF-8 with a damaged byte.",
    fix="If those words are garbled, name the right encoding with --encoding, such as cp1252 or utf-8.",
)
DUPLICATES = declare(
    "duplicates",
    "warning",
    threshold="A row has the same prompt and responses as an earlier row. It is `info` up to 5% of the rows.",
    meaning="Repeated rows weigh more in training and in every metric.",
    fix="Unless they are votes, remove them: `rmkit audit --model MODEL --data DATA` writes the data without them.",
)
CONTRADICTIONS = declare(
    "contradictions",
    "warning",
    threshold="A pair also appears with chosen and rejected swapped.",
    meaning="The two rows cancel out in training, and no model can get both right.",
    fix="`rmkit audit --model MODEL --data DATA` lists them for review, and writes the data without them.",
)
TRAIN_OVERLAP = declare(
    "train-overlap",
    "warning",
    threshold="An evaluation row has a prompt that is also in the training data.",
    meaning="The metrics partly measure memory, so they are better than they will be on new prompts.",
    fix="Split by prompt, as training does without --eval-data.",
)
LENGTH_PREDICTS_LABEL = declare(
    "length-predicts-label",
    "warning",
    threshold="The longer answer, or the shorter one, wins more than 65% of the pairs, and a coin would do so with a "
    "chance below 0.1%.",
    meaning="A model can reach a good accuracy by preferring long answers, without learning anything else.",
    fix="Judge a model by its gain over the longer-wins baseline, and train with `rmkit train-rm --harden`.",
)
