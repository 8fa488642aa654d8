"""A run is resumed only on the examples that it had, however the same files are read."""

from dataclasses import replace

import pytest

from rmkit.data.reader import Source
from rmkit.data.tokenize.corpus import Corpus
from rmkit.data.tokenize.encoder import Encoder
from rmkit.data.tokenize.rendering import choose_rendering
from rmkit.errors import InputError
from rmkit.training.checkpoints import stored_checkpoints
from rmkit.training.resume_point import Provenance, ResumePoint
from tests import tiny
from tests.test_formats import STORED

CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because"}]


@pytest.mark.parametrize(
    ("row", "said"), [({"prompt": "Which?", "options": ["cat", "dog"]}, "options"), ({"prompt": CHAT}, "begun")]
)
def test_prompts_that_are_read_differently_are_refused(tmp_path, row, said):
    tokenizer = tiny.tokenizer(tiny.CHATML)
    encoder = Encoder(tokenizer, choose_rendering(tokenizer, "auto"), 1000)

    def corpus(row):
        return Corpus.build(Source(tiny.jsonl(tmp_path / "data.jsonl", [row]), "prompts"), encoder, "truncate")

    plain, other = corpus({"prompt": "Which?"}), corpus(row)
    (checkpoint,) = stored_checkpoints(STORED / "2" / "online-dpo" / "checkpoints")
    format_2 = ResumePoint(tmp_path, checkpoint)
    format_3 = replace(format_2, provenance=Provenance(examples=format_2.checked_examples(plain, plain)))
    assert format_3.checked_examples(plain, plain)
    for point, cause in [(format_2, said), (format_3, "other examples")]:
        with pytest.raises(InputError, match=cause):
            point.checked_examples(other, other)
