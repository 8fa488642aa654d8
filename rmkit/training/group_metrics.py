"""The columns that `grpo` logs, under the names of TRL's GRPO trainer."""

from __future__ import annotations

from torch import Tensor

from rmkit.evaluation.statistics import average
from rmkit.options.online import GrpoOptions
from rmkit.training.advantages import Table, sample_std, tied_groups
from rmkit.training.group_losses import Answers, ratios, sampler_weights, token_kl

SAMPLED_TOKENS = "sampled_tokens"
TOKENS_WITH_GRADIENT = "frac_tokens_with_gradient"


def _masked_mean(values: Tensor, mask: Tensor) -> float:
    """Over tokens; or over the answers that have any, where `values` has one number per answer."""
    if values.shape[1] == 1:
        mask = mask[:, :1]
    return float((values.double() * mask).sum() / mask.sum().clamp_min(1))


def reward_metrics(rewards: Table, min_gap: float) -> dict[str, float]:
    """From the whole batch's rewards [groups, answers]."""
    tie_rate = float(tied_groups(rewards, min_gap).mean())
    return {
        "reward": average(rewards.flatten().tolist()),
        "reward_std": sample_std(rewards),
        "frac_reward_zero_std": tie_rate,
        "val/tie_rate": tie_rate,
    }


def policy_metrics(answers: Answers, options: GrpoOptions) -> dict[str, float]:
    """How much was clipped, and the KL per token if there is a reference."""
    low, high = options.clip_range
    unclipped = ratios(answers, options)
    clipped_low = _masked_mean((unclipped < low) & (answers.advantages < 0), answers.mask)
    clipped_high = _masked_mean((unclipped > high) & (answers.advantages > 0), answers.mask)
    metrics = {
        "clip_ratio/low_mean": clipped_low,
        "clip_ratio/high_mean": clipped_high,
        "clip_ratio/region_mean": clipped_low + clipped_high,
    }
    if answers.reference_logps is None:
        return metrics
    if options.loss_type == "rloo":
        kl = answers.old_logps - answers.reference_logps
    else:
        kl = token_kl(answers, answers.reference_logps, options)
    return metrics | {"kl": _masked_mean(kl, answers.mask)}


def sampler_metrics(log_ratios: Tensor, mask: Tensor, options: GrpoOptions, corrected: bool) -> dict[str, float]:
    """From log(trainer / sampler) [answers, tokens], at the sampling temperature."""
    gap = _masked_mean(log_ratios.abs(), mask)
    metrics = {"val/sampler_gap": gap * options.temperature}
    if not corrected:
        return metrics
    weights, is_modified = sampler_weights(log_ratios * mask, options)
    return metrics | {
        "sampling/sampling_logp_difference/mean": gap,
        "sampling/importance_sampling_ratio/mean": _masked_mean(weights, mask),
        "sampling/frac_modified_importance_sampling_ratio": _masked_mean(is_modified, mask),
    }
