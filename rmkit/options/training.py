"""Options that the training commands share, and those of train-sft and dpo."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rmkit.options.base import Commas, Names, Numbers, PathValue, as_list
from rmkit.options.compute import TrainingCompute
from rmkit.options.deciding import Deciding
from rmkit.options.policy_checks import StopChecks
from rmkit.options.rates import DPO, SFT, Learning
from rmkit.options.reading import DataPaths
from rmkit.options.rendering import Overlong


class Training(Deciding, Learning, Overlong, TrainingCompute):
    """What every training command takes."""

    most_held_out: ClassVar[int] = 2000

    model: PathValue = Field(
        description="The model to start from: a Hub id, a model folder, a peft adapter or a run folder."
    )
    data: DataPaths = Field(description="The training data: a file, folder, glob or Hub dataset. Repeatable.")
    eval_data: DataPaths | None = Field(
        default=None, description="Held-out data. By default, --eval-share of --data is held out."
    )
    eval_split: str | None = Field(
        default=None, description="The split to evaluate on: of --eval-data if that is given, and else of --data."
    )
    eval_share: float = Field(
        default=0.1, ge=0, lt=1, description="The fraction of --data to hold out, split by prompt. 0 holds out nothing."
    )
    split_seed: int = Field(
        default=42, ge=0, lt=2**32, description="Chooses the rows that --eval-share holds out. --seed does not."
    )
    eval_limit: int | None = Field(default=None, gt=0, description="Maximum number of held-out rows.")
    eval_steps: int | None = Field(
        default=None, gt=0, description="Steps between evaluations. By default, evaluate only after training."
    )
    early_stopping_patience: int | None = Field(
        default=None, gt=0, description="Stop after this many evaluations in a row without an improvement."
    )
    keep_best: bool = Field(default=False, description="Save the weights of the best evaluation, not the last ones.")
    batch_size: int = Field(default=16, gt=0, description="Examples per optimizer step, summed over all processes.")
    num_train_epochs: float = Field(default=1.0, gt=0, description="Number of passes over the data.")
    max_steps: int | None = Field(
        default=None, gt=0, description="Number of optimizer steps. Overrides --num-train-epochs."
    )
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = Field(
        default="linear", description="The learning-rate schedule after warm-up."
    )
    warmup_steps: float = Field(
        default=0, ge=0, description="Number of warm-up steps. A value below 1 is a fraction of all steps."
    )
    weight_decay: float = Field(
        default=0.0, ge=0, description="AdamW's weight decay. Biases and norm weights are not decayed."
    )
    adam_beta1: float = Field(default=0.9, ge=0, lt=1, description="AdamW's beta1.")
    adam_beta2: float = Field(default=0.999, ge=0, lt=1, description="AdamW's beta2.")
    adam_epsilon: float = Field(default=1e-8, gt=0, description="AdamW's epsilon.")
    max_grad_norm: float = Field(default=1.0, ge=0, description="Clip the gradient to this norm. 0 turns clipping off.")
    router_aux_loss_coef: float | None = Field(
        default=None,
        ge=0,
        description="Weight of the load-balancing loss, in a mixture of experts whose routers train. By default, "
        "that of the model's config.",
    )
    optim: Literal["adamw", "adamw_8bit"] = Field(
        default="adamw", description="The optimizer. adamw_8bit needs bitsandbytes."
    )
    gradient_checkpointing: bool = Field(
        default=False, description="Recompute activations in the backward pass: less memory, slower steps."
    )
    save_steps: int = Field(
        default=200, gt=0, description="Steps between checkpoints. One is also saved when a run ends or breaks."
    )
    save_total_limit: int = Field(default=2, ge=0, description="Keep this many of the newest checkpoints. 0 keeps all.")
    resume: bool = Field(default=False, description="Continue from the newest checkpoint in --out.")
    report_to: Annotated[Sequence[Literal["tensorboard", "wandb", "mlflow"]], Commas] = Field(
        default=(), description="Experiment trackers to log to: tensorboard, wandb, mlflow."
    )

    @classmethod
    def default_texts(cls) -> dict[str, str]:
        return super().default_texts() | {"eval_limit": f"{cls.most_held_out} of --data, all of --eval-data"}

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        if self.load_in_4bit and not self.lora:
            raise ValueError("4-bit weights cannot be trained. Drop --no-lora or --load-in-4bit.")
        if self.resume and (self.overwrite or not self.out):
            raise ValueError("--resume needs the --out of the run to continue, and no --overwrite.")
        return self


class Offline(Training):
    """Training on given answers."""

    shard: bool = Field(
        default=False, description="Shard the layers between processes (FSDP), for a model that does not fit one GPU."
    )

    @model_validator(mode="after")
    def _check_offline(self) -> Self:
        if self.shard and (self.engine == "fused" or self.load_in_4bit or self.optim != "adamw"):
            raise ValueError("--shard runs on the packed and stock engines, without 4-bit weights or 8-bit AdamW.")
        return self


class TrainSftOptions(StopChecks, Offline):
    """Options of `train-sft`."""

    rates = SFT
    most_held_out = 200

    neftune_noise_alpha: float = Field(
        default=0.0, ge=0, description="Strength of NEFTune's noise on the embeddings. 0 turns it off."
    )


class Referenced(Training):
    """Training that measures a policy against a reference."""

    rates = DPO

    ref_model: PathValue | None = Field(
        default=None, description="The reference model. By default, the policy as it is at the start."
    )


class Preference(Referenced):
    """The losses of DPO and online DPO."""

    beta: Numbers = Field(
        default=(0.1,),
        description="DPO's beta: higher keeps the policy closer to the reference. A list gives one value per epoch.",
    )
    loss_type: Names = Field(default=("sigmoid",), description="The loss, or several to add up, such as sigmoid,sft.")
    loss_weights: Numbers = Field(default=(), description="One weight for each loss. By default all are 1.")
    label_smoothing: float = Field(
        default=0.0,
        ge=0,
        lt=0.5,
        description="The probability that a label is wrong, for robust, exo_pair, udpo, aot and aot_unpaired.",
    )
    discopop_tau: float = Field(default=0.05, gt=0, description="The temperature of the discopop loss.")
    dpop_lambda: float = Field(default=50.0, ge=0, description="The weight of the dpop loss's penalty.")

    @model_validator(mode="after")
    def _check_losses(self) -> Self:
        betas = as_list(self.beta)
        if not betas or not all(0 < beta <= 100 for beta in betas):
            raise ValueError("--beta should be above 0 and at most 100; 0.1 is usual.")
        if not self.loss_type or len(as_list(self.loss_weights)) not in (0, len(self.loss_type)):
            raise ValueError(f"--loss-weights needs one weight for each of the {len(self.loss_type)} in --loss-type.")
        return self


class DpoOptions(Preference, Offline):
    """Options of `dpo`."""

    precompute_ref_log_probs: bool = Field(
        default=False, description="Compute the reference's log-probs before training, and cache them on disk."
    )
