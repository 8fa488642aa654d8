"""A token's rows in the embedding and output matrices: add them, tell if they are untrained, and train them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from operator import attrgetter

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from rmkit.console import log
from rmkit.models.internals import Network, own_weight, unwrap
from rmkit.models.names import leaf, matches, module_name
from rmkit.models.tuning import OnFinding, Tuning
from rmkit.results import findings

# Distances, as shares of a typical row's distance from the mean row.
NEAR = 0.05
ZERO = 1e-3
TYPICAL_SAMPLE = 2048
MOST_TOKENS_NAMED = 8


def embedding_tables(model: Network) -> dict[str, nn.Module]:
    """The layers with a row for each token, by name: the embeddings and, unless it is a scorer, the output layer."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return {module_name(model, table): table for table in tables if table is not None}


def count_rows(model: Network) -> int:
    """How many tokens the model can embed."""
    return len(own_weight(model.get_input_embeddings()))


def is_tied_only_by_config(model: Network) -> bool:
    """As after an adapter with its own head was merged. transformers loads both matrices, but resizing ties them."""
    output = model.get_output_embeddings()
    says_tied = getattr(model.config, "tie_word_embeddings", False)
    return says_tied and output is not None and own_weight(output) is not own_weight(model.get_input_embeddings())


def resize_rows(model: Network, rows: int) -> None:
    """Cut or extend the matrices. A new row is the mean of the others, and so the same at every load."""
    old_rows = count_rows(model)
    if rows == old_rows:
        return
    model.resize_token_embeddings(rows, mean_resizing=False)  # its mean resizing adds noise, and takes seconds
    for table in embedding_tables(model).values():
        for parameter in table.parameters():
            parameter.data[old_rows:] = parameter.data[:old_rows].mean(0, dtype=torch.float32)


def _faults_in(table: Tensor, kind: str, tokens: Collection[int], vocabulary: int, spare: list[int]) -> dict[int, str]:
    unused = table[[row for row in (*spare, *range(vocabulary, len(table))) if row < len(table)]].float()
    ordinary = table[:vocabulary]
    mean = ordinary.mean(0, dtype=torch.float32)
    sample = ordinary[:: max(len(ordinary) // TYPICAL_SAMPLE, 1)].float()
    typical = (sample - mean).norm(dim=1).median()
    faults = {}
    for token in tokens:
        if token >= len(table):
            faults[token] = f"it lies outside the {len(table)} rows of the {kind} matrix"
            continue
        row = table[token].float()
        if row.norm() < ZERO * typical:
            faults[token] = f"its {kind} row is zero"
        elif len(unused) and (unused - row).norm(dim=1).min() < NEAR * typical:
            faults[token] = f"its {kind} row is a near copy of an unused token's"
        elif (row - mean).norm() < NEAR * typical:  # how transformers fills the rows that it adds
            faults[token] = f"its {kind} row is still the mean of the others"
    return faults


def untrained_rows(
    model: Network,
    tokenizer: PreTrainedTokenizerBase,
    read: Collection[int],
    written: Collection[int],
    matrix_of: Callable[[nn.Module], Tensor] = attrgetter("weight"),
) -> dict[int, str]:
    """What is wrong with each token that the model must read (embedding) or write (output row), if anything."""
    used = {*read, *written}
    spare = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special and index not in used]
    faults: dict[int, str] = {}
    if read:
        embeddings = model.get_input_embeddings()
        faults |= _faults_in(matrix_of(embeddings).detach(), "embedding", read, len(tokenizer), spare)
    output = model.get_output_embeddings()
    if written and output is not None:
        faults |= _faults_in(matrix_of(output).detach(), "output", written, len(tokenizer), spare)
    return faults


def _spelled(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> str:
    named = ", ".join(tokenizer.convert_ids_to_tokens(tokens[:MOST_TOKENS_NAMED]))
    if len(tokens) > MOST_TOKENS_NAMED:
        return f"{named} and {len(tokens) - MOST_TOKENS_NAMED} more"
    return named


def rows_to_train(
    model: Network, tokenizer: PreTrainedTokenizerBase, tuning: Tuning, targets: Collection[str]
) -> dict[str, list[int]] | None:
    """A new adapter's `trainable_token_indices`: None unless a token in the data is new or untrained."""
    if model.config.is_encoder_decoder:  # its embeddings are shared by several layers
        return None
    written = () if tuning.by_embedding_only else tuning.token_rows
    tokens = sorted({*tuning.new_tokens, *untrained_rows(model, tokenizer, tuning.token_rows, written)})
    if not tokens:
        return None
    log.info(f"Training the rows of {_spelled(tokenizer, tokens)}, which are new or untrained.")
    embeddings = model.get_input_embeddings()
    indices = {}
    for name, table in embedding_tables(model).items():
        is_tied = table is not embeddings and table.weight is embeddings.weight  # peft ties the new rows as well
        has_adapter = any(matches(name, target) for target in targets)
        if not is_tied and not has_adapter:
            indices[leaf(name)] = tokens
    return indices or None


def check_rows_train(model: Network, tokenizer: PreTrainedTokenizerBase, tuning: Tuning, report: OnFinding) -> None:
    """Report tokens in the data whose embeddings are untrained, and which this peft model will not train either."""
    inner = unwrap(model)
    trainable = [name for name, weight in inner.get_input_embeddings().named_parameters() if weight.requires_grad]
    if any("trainable_tokens" not in name for name in trainable):  # the whole table trains, or has an adapter
        return
    indices = getattr(model.active_peft_config, "trainable_token_indices", None) or []
    training = set().union(*indices.values()) if isinstance(indices, dict) else set(indices)
    faults = untrained_rows(inner, tokenizer, tuning.token_rows, ())
    frozen = sorted(faults.keys() - training)
    if frozen:
        message = f"The data uses {_spelled(tokenizer, frozen)}, whose rows are untrained and stay frozen."
        report(findings.models.TOKEN_ROWS_FROZEN(message))
