"""How much memory a run will take, from its models' configs and the lengths of its rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rmkit.data.tokenize.corpus import Lengths
from rmkit.data.tree import cut
from rmkit.engine.base import Engine
from rmkit.engine.budget import TokenBudget, activations_per_token
from rmkit.engine.fused.registry import known_families
from rmkit.engine.settings import EngineSettings
from rmkit.engine.thresholds import sliding_window
from rmkit.engine.tree_engine import ATTENTION_LAYERS
from rmkit.hardware import Hardware
from rmkit.models.pretrained import Pretrained
from rmkit.models.sizes import ModelSize
from rmkit.models.tuning import Tuning
from rmkit.options.base import Options
from rmkit.options.compute import Compute
from rmkit.options.effects import is_model, items_of
from rmkit.options.keys import is_url
from rmkit.options.rewards import Scoring
from rmkit.options.training import Lora, Online, Preference
from rmkit.options.values import is_answers_file
from rmkit.policy.decoder import generator
from rmkit.policy.decoder.step import EAGER_ROWS, GRAPHED_ROWS
from rmkit_kernels.logprobs import CPU_CHUNK, GPU_CHUNK

FP32 = 4
MOMENT_BYTES = {"adamw": 8, "adamw_8bit": 2}  # for each weight that trains
OWN_LAYERS = 1.5  # transformers' layers also keep the activation's output, fp32 norms, and each LoRA's own input
GATHERED_LAYERS = 3  # under FSDP: the one that runs, the buffer that it came in, and its neighbour's
STOCK_LOGIT_BYTES = 14  # the model's 16-bit logits, and in fp32 the log-softmax and two gradients
USUAL_PROMPT = 512  # tokens, where the data has not been read
STEPS_TRIED = 200

Parts = dict[str, float]  # bytes, by what they hold


@dataclass(frozen=True)
class Room(Hardware):
    """A device with so much memory free. It need not exist."""

    free: float

    def free_bytes(self) -> int:
        return int(self.free)


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes in each process. Micro-batches and the decoder's cache grow into what is free, so there are three."""

    parts: Parts  # of the peak that is expected in this room
    needed: float  # with one example at a time
    certain: float  # a lower bound that holds for any data and engine: weights, gradients and the optimiser

    @property
    def peak(self) -> float:
        """What the run is expected to take."""
        return sum(self.parts.values())


class _Model(NamedTuple):
    role: str
    size: ModelSize
    in_4bit: bool
    tuning: Tuning | None = None
    generates: bool = False
    shares: int = 1  # the processes between which it is sharded

    @property
    def trains_all(self) -> bool:
        return bool(self.tuning and not self.tuning.lora)

    @property
    def is_quantised(self) -> bool:
        return self.in_4bit or bool(self.size.quantisation)

    @property
    def trainable(self) -> float:
        """In this process. An adapter is never sharded."""
        if self.trains_all:
            return self.size.text_weights / self.shares
        return self.size.adapter_weights(self.tuning) if self.tuning else 0


class Estimator:
    """Estimates one command's memory, under its options or others. Each model is counted once."""

    def __init__(self, lengths: Lengths | None = None) -> None:
        """`lengths` are those of the rows that are trained on, or of the prompts that are answered."""
        self.lengths = lengths
        self._sizes: dict[tuple[str, bool | None], ModelSize] = {}

    def size(self, spec: object, scorer: bool | None, trusted: bool) -> ModelSize:
        """With `scorer` None, the model is whatever its config says."""
        key = (str(spec), scorer)
        if key not in self._sizes:
            pretrained = Pretrained.find(str(spec), trusted)
            self._sizes[key] = ModelSize(pretrained, pretrained.has_score_head if scorer is None else scorer)
        return self._sizes[key]

    def estimate(self, options: Options, room: Room, processes: int = 1) -> MemoryEstimate | None:
        """None if the command loads no model."""
        run = _Run(self, options, room, processes)
        estimates = [run.estimate(models) for models in run.turns() if models]
        if not estimates:
            return None
        return MemoryEstimate(
            max(estimates, key=lambda estimate: estimate.peak).parts,
            max(estimate.needed for estimate in estimates),
            max(estimate.certain for estimate in estimates),
        )


class _Run:
    """A command's models in a room, and what each phase of its work takes."""

    def __init__(self, estimator: Estimator, options: Options, room: Room, processes: int) -> None:
        self.estimator = estimator
        self.options = options
        self.values = options.flat()
        self.room = room
        self.processes = processes
        self.itemsize = room.dtype.itemsize
        self.shares = processes if self.values.get("shard") else 1

    # Which models are in memory together

    def _model(self, role: str, spec: object, scorer: bool | None, option: str, **more: Any) -> _Model:
        size = self.estimator.size(spec, scorer, self.values["trust_remote_code"])
        in_4bit = bool(self.values.get(option)) or (size.pretrained.trained_in_4bit and "tuning" not in more)
        return _Model(role, size, in_4bit, **more)

    def _named(self, *names: str) -> list[object]:
        specs = items_of(*(list(value) if isinstance(value, tuple) else value for value in map(self.values.get, names)))
        return [spec for spec in specs if spec and is_model(spec) and not is_answers_file(spec)]

    def _rewards(self, *names: str) -> Iterator[_Model]:
        is_subject = self.options.has(Scoring)
        option = "load_in_4bit" if is_subject else "reward_load_in_4bit"
        shares = 1 if self.options.has(Lora) else self.shares
        for name in names:
            role = {"monitor_reward": "monitor", "judge": "judge"}.get(name, "weights" if is_subject else "reward")
            for spec in self._named(name):
                model = self._model(role, spec, None, option, generates=name == "judge", shares=shares)
                yield model
                if name != "judge" and not model.size.scorer:  # a DPO policy, which scores beside its reference
                    reference = (is_subject and self.values["ref_model"]) or model.size.pretrained.record.reference
                    yield from [model._replace(role="reference")] * bool(reference)

    def turns(self) -> list[list[_Model]]:
        """Each set of models that are loaded at once. The one that trains or generates comes first."""
        if self.options.has(Scoring):
            return [list(self._rewards("model", "reward_fallback", "judge")), list(self._rewards("baseline"))]
        rewards = list(self._rewards("reward_model", "reward_fallback", "monitor_reward", "judge"))
        if not self.options.has(Lora):
            names = ["model", "local_model"] + ["baseline"] * ("served_baseline" in self.values)
            policies = [
                self._model("weights", spec, False, "load_in_4bit", generates=True, shares=self.shares)
                for spec in self._named(*names)
            ]
            return [[policy, *rewards] for policy in policies] or [rewards]
        scorer = self.options.command.trains not in ("answers", "policy")
        generates = self.options.has(Online) and not is_url(self.values["generator"])
        how = {"tuning": Tuning.of(self.options), "generates": generates, "shares": self.shares}
        trained = self._model("weights", self.values["model"], scorer, "load_in_4bit", **how)
        references = self._named("ref_model")
        if not references and self.options.has(Online) and trained.trains_all and self.shares > 1:
            references = [self.values["model"]]
        frozen = [
            self._model("reference", spec, False, "load_in_4bit", tuning=None, shares=self.shares)
            for spec in references
        ]
        return [[trained, *frozen, *rewards]]

    # What stays

    def _weights(self, model: _Model) -> tuple[float, float]:
        """Expected, and at the least."""
        size = model.size
        expected, least = size.weight_bytes(FP32 if model.trains_all else self.itemsize, model.in_4bit)
        # On a CPU, weights that are used as they are stored stay in their file, which the system can page out.
        is_as_stored = size.quantisation or (
            not model.in_4bit and size.pretrained.config.dtype in (None, self.room.dtype)
        )
        if not self.room.is_gpu and not model.trains_all and is_as_stored:
            least = 0
        if self.values.get("fp8") and not model.is_quantised and (model.tuning or size.scorer):
            expected += size.matrices * (2 if model.tuning and size.scorer else 1)
        adapter = size.adapter_weights(model.tuning)
        return expected / model.shares + FP32 * adapter, least / model.shares + FP32 * adapter * bool(model.tuning)

    def _reference_copy(self, model: _Model) -> float:
        """The trainable weights as they were at the start. A new adapter needs no copy on the fused engine."""
        is_own_reference = self.options.command.trains == "policy" and not self.values["ref_model"]
        if not is_own_reference or not model.trains_all or model.shares > 1:
            return 0
        return FP32 * model.size.weights

    # What passes

    def _engine(self, model: _Model) -> str:
        """The one that the model is likely to get."""
        config = model.size.config
        wanted = self.options[Compute].engine
        has_dropout = model.tuning and model.tuning.dropout
        if wanted in ("auto", "fused") and config.model_type in known_families() and not has_dropout:
            return "fused"
        is_hybrid = set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYERS
        return "stock" if wanted == "stock" or is_hybrid or config.is_encoder_decoder else "packed"

    def _factor(self, model: _Model) -> float:
        if self._engine(model) == "fused":
            return known_families()[model.size.config.model_type].activation_factor
        return Engine.activation_factor

    def _budget(self, model: _Model, free: float) -> TokenBudget:
        """The very one that the engine will make."""
        config = model.size.config
        recomputes = bool(model.tuning and self.values["gradient_checkpointing"])
        settings = EngineSettings(max_batch_tokens=self.values["max_batch_tokens"], checkpointing=recomputes)
        activations = activations_per_token(config, self._factor(model), recomputes)
        return TokenBudget(
            settings, replace(self.room, free=free), config.hidden_size, activations, int(model.trainable)
        )

    def _logits(self, model: _Model, tokens: float, scored: float) -> float:
        vocabulary, _ = model.size.table
        if model.size.scorer:
            return 0
        if self._engine(model) == "stock":
            return vocabulary * (tokens * self.itemsize + scored * (STOCK_LOGIT_BYTES - 2))
        chunk = GPU_CHUNK if self.room.is_gpu else CPU_CHUNK
        return min(scored * vocabulary, 2 * chunk) * self.itemsize  # the next chunk is made before the last is freed

    def _unpacked(self, model: _Model) -> float:
        """Weights that are made whole while they are used: dequantised ones, or the shards of a table and a layer."""
        size = model.size
        if model.shares == 1:
            return 2 * size.largest_matrix * self.itemsize * model.is_quantised  # gate and up are joined
        layer = (size.matrices + size.experts) / size.config.num_hidden_layers
        gradient = layer * (self.itemsize + FP32) * model.trains_all  # it is whole too, and is summed in fp32
        table = math.prod(size.table) * (1 + model.trains_all)  # FSDP copies one that trains out of its buffer
        return max(GATHERED_LAYERS * layer * self.itemsize + gradient, (table + layer) * self.itemsize)

    def _forward(self, model: _Model, tokens: float) -> float:
        """Without gradients, only the widest block is alive, and the residual stream."""
        size = model.size
        widest = max(size.kept_by_block) if self._engine(model) == "fused" else OWN_LAYERS * max(size.kept_by_block)
        return tokens * (widest + 2 * size.config.hidden_size) * self.itemsize + self._unpacked(model)

    def _backward(self, model: _Model, tokens: float, scored: float, recomputes: bool, accumulates: bool) -> Parts:
        """One micro-batch. It `accumulates` if an earlier one of its step has left gradients."""
        size = model.size
        is_fused = self._engine(model) == "fused"
        layers = size.config.num_hidden_layers
        scale = self.itemsize * (1 if is_fused else OWN_LAYERS)
        per_token = sum(size.kept_by_block) * scale
        if recomputes:  # each layer's input and its attention's output; one layer again, and its gradients
            inputs = layers * (size.config.hidden_size + is_fused * size.heads[0]) * self.itemsize
            per_token = inputs + per_token / layers + max(size.kept_by_block) * scale
        gradients = FP32 * model.trainable
        copies = self._unpacked(model)
        table = math.prod(size.table)
        if not model.trains_all:
            copies += 2 * self.itemsize * model.trainable  # the factors, joined
        elif model.shares == 1 and (self.itemsize < FP32 or is_fused) and (is_fused or not recomputes):
            copies += self.itemsize * (size.matrices + size.experts)
        # The head's gradient, a chunk's part of that, and the head in 16 bits. `_unpacked` has the last two of shards.
        head = model.trains_all * (not size.scorer) * table * (FP32 + 2 * self.itemsize * (model.shares == 1))
        passing = {"activations": tokens * per_token, "logits": self._logits(model, tokens, scored) + head}
        passing["working copies"] = copies
        last = FP32 * (accumulates + size.is_tied) if model.shares == 1 else 2 * self.itemsize + FP32
        at_the_end = {"gradients": gradients, "working copies": model.trains_all * table * last}  # the embeddings'
        return max(passing | {"gradients": gradients * accumulates}, at_the_end, key=lambda parts: sum(parts.values()))

    def _items(self, model: _Model) -> tuple[np.ndarray, np.ndarray, int]:
        """The tokens of each row's prompt and of its answers, and how many answers can go through the model apart."""
        assert self.estimator.lengths is not None
        prompts, answers, responses = self.estimator.lengths
        pieces = 1
        if self.options.has(Online):
            is_paired = self.options.has(Preference)
            responses = np.full_like(prompts, 2 if is_paired else self.values["num_generations"])
            answers = responses * self.values["max_new_tokens"]
            pieces = 1 if is_paired else self.values["num_generations"]
        elif self.options.command.trains == "policy":  # of a ranked list, a pair
            answers = answers * 2 // np.maximum(responses, 2)
            responses = np.minimum(responses, 2)
        limit = self.values.get("max_prompt_length" if self.options.has(Online) else "max_length")
        if limit:  # the data was encoded without a lower limit that is being tried
            prompts = np.minimum(prompts, limit)
        if limit and not self.options.has(Online):
            answers = np.minimum(answers, responses * limit)
            prompts = np.minimum(prompts, limit - answers // np.maximum(responses, 1))
        if self._engine(model) == "stock" and pieces == 1:  # each answer has its own copy of the prompt
            prompts = prompts * np.maximum(responses, 1)
        return prompts, answers, pieces

    def _training(self, model: _Model, budget: TokenBudget | None) -> Parts:
        """The micro-batch that takes most. Without a budget, the longest example alone."""
        prompts, answers, pieces = self._items(model)
        rows = -(-self.values["batch_size"] // self.processes)
        smallest = prompts + answers // pieces
        longest = int(smallest.argmax())
        scored_share = answers.sum() / (prompts + answers).sum()
        batches = {(int(smallest[longest]), min(rows, len(prompts)) * pieces > 1)}
        order = np.random.default_rng(0).permutation(len(prompts))[: rows * STEPS_TRIED]
        limit = budget.training if budget else 0
        for step in np.split(order, range(rows, len(order), rows)) if budget else ():
            sizes = []
            for prompt, answer in zip(prompts[step].tolist(), answers[step].tolist(), strict=True):
                spans = cut([answer // pieces] * pieces, max(limit - prompt, 1))
                sizes += [prompt + len(span) * answer // pieces for span in spans]
            spans = cut(sizes, limit)
            batches |= {(sum(sizes[span.start : span.stop]), len(spans) > 1) for span in spans}
        is_fused = self._engine(model) == "fused"

        def parts(tokens: int, accumulates: bool) -> Parts:
            by_itself = is_fused and (budget is None or budget.needs_checkpointing(tokens))
            recomputes = self.values["gradient_checkpointing"] or by_itself
            return self._backward(model, tokens, tokens * scored_share, recomputes, accumulates)

        return max((parts(*batch) for batch in batches), key=lambda parts: sum(parts.values()))

    def _generating(self, model: _Model, budget: TokenBudget | None, spare: float) -> Parts:
        """As `BuiltinGenerator` divides what is `spare`, if every answer reaches its limit. Without a budget, one."""
        size = model.size
        config = size.config
        lengths = self.estimator.lengths
        prompt = float(lengths.prompts.mean() if budget else lengths.prompts.max()) if lengths else USUAL_PROMPT
        written = self.values.get("max_new_tokens") or USUAL_PROMPT
        samples = self.values.get("num_generations") or 1
        rows = GRAPHED_ROWS if self.room.is_gpu else EAGER_ROWS
        if lengths:
            at_once = min(self.values.get("batch_size", math.inf), len(lengths.prompts))
            rows = min(rows, samples * math.ceil(at_once / self.processes))
        rows = rows if budget else 1
        prompts = max(rows / samples, 1)

        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        windows = [
            sliding_window(config, layer) or np.inf
            for layer, kind in enumerate(kinds)
            if "attention" in kind and "linear" not in kind
        ]
        cached = sum(prompts * min(prompt, window) + rows * min(written, window) for window in windows)
        cache = cached * 2 * size.heads[1] * self.itemsize
        is_copied = model.trains_all or (size.adapter_weights(model.tuning) and not model.is_quantised)
        copy = size.matrices * self.itemsize * bool(is_copied and self._engine(model) == "fused" and model.shares == 1)
        head = math.prod(size.table) * self.itemsize * (model.trains_all and self.itemsize < FP32)
        prefill = self._forward(model, min(prompts * prompt, budget.inference) if budget else prompt)
        logits = rows * size.table[0] * self.itemsize
        if not budget:
            return {"cache": cache, "merged copy": copy * model.trains_all + head, "activations": prefill + logits}
        spare = generator.rounded_down(max(int(spare), 0))
        room = (generator.GPU_SHARE if self.room.is_gpu else generator.CPU_SHARE) * spare
        room -= generator.prefill_bytes(config, self._factor(model), budget.inference, self.room.dtype)
        room -= rows * size.table[0] * generator.LOGIT_BYTES
        if not (model.trains_all or copy < generator.SMALL_SHARE * spare or copy + cache <= room):
            copy = 0
        cache = min(cache * 9 / 8, max(room - copy, 0))  # a pool grows an eighth beyond its use
        return {"cache": cache, "merged copy": copy + head, "activations": prefill + logits}

    def estimate(self, models: list[_Model]) -> MemoryEstimate:
        """What stays, and the phase that takes most beside it."""
        first = models[0]
        stays: Parts = {}
        certain = 0.0
        for model in models:
            expected, least = self._weights(model)
            stays[model.role] = stays.get(model.role, 0) + expected
            certain += least
        copy = self._reference_copy(first) if first.tuning else 0
        stays["reference"] = stays.get("reference", 0) + copy
        free = self.room.free - sum(stays.values())  # engines make their budgets before the optimiser has a state
        stays["optimiser"] = MOMENT_BYTES[self.values.get("optim", "adamw")] * first.trainable
        certain += copy + stays["optimiser"] + FP32 * first.trainable
        spare = free - stays["optimiser"]

        def phases(grows: bool) -> Iterator[Parts]:
            held: Parts = {}
            for model in models:
                budget = self._budget(model, free) if grows else None
                if model.generates:
                    generating = self._generating(model, budget, spare)
                    yield held | generating
                    kept = {name: generating[name] for name in ("cache", "merged copy")}
                    if grows and not held and sum(kept.values()) <= generator.SMALL_SHARE * spare:
                        held = kept
                if model.tuning:
                    yield held | self._training(model, budget)
                elif not model.generates and not first.tuning:
                    tokens = budget.inference if budget else USUAL_PROMPT
                    yield held | {
                        "activations": self._forward(model, tokens),
                        "logits": self._logits(model, tokens, tokens),
                    }

        usual, least_work = (max(phases(grows), key=lambda parts: sum(parts.values())) for grows in (True, False))
        needed = sum(stays.values()) + sum(least_work.values())
        fits = sum(usual.values()) <= spare  # or else it runs out of memory, and halves its micro-batches
        return MemoryEstimate(stays | (usual if fits else least_work), needed, certain)
