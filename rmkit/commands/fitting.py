"""Fit the options to the models that they name, before a run begins. No model is loaded."""

from __future__ import annotations

from collections.abc import Iterator

from rmkit.console import log
from rmkit.models.loading import count_weights
from rmkit.models.lora import differences_from_adapter
from rmkit.models.pretrained import Pretrained
from rmkit.options.audit import AuditOptions
from rmkit.options.base import Options, as_list
from rmkit.options.effects import is_model
from rmkit.options.keys import is_url
from rmkit.options.reward_checks import Scoring
from rmkit.options.reward_training import TrainRmOptions
from rmkit.options.rewards import Rewarding
from rmkit.options.training import Training


def _idle_for_rewards(options: Rewarding) -> Iterator[tuple[str, str]]:
    """The options that none of the reward models has a use for, each with the reason."""
    for_policies = [name for name in ("ref_model", "beta") if isinstance(options, Scoring) and getattr(options, name)]
    if not for_policies and not options.reward_label:
        return
    roles = ("model", "baseline") if isinstance(options, Scoring) else ("reward_model", "monitor_reward")
    specs = [spec for role in roles for spec in as_list(getattr(options, role, ()))]
    trusted = getattr(options, "trust_remote_code", False)
    models = [Pretrained.find(str(spec), trusted) for spec in specs if is_model(spec)]
    if all(model.has_score_head for model in models):
        yield from ((name, "on a model with a score head: it is for a DPO policy") for name in for_policies)
    if options.reward_label and not any(map(is_url, specs)) and all(len(model.labels) == 1 for model in models):
        yield "reward_label", "on a model with one output"


def _report_idle(options: Options, name: str, reason: str, deciding: tuple[str, ...]) -> None:
    notice = options.refuse_if_asked(name, reason, deciding)
    if getattr(options, name) and getattr(options, name) != type(options).model_fields[name].default:
        log.warning(notice)


def fitted(options: Options) -> Options:
    """The options with the defaults for their model's size. One that has no effect on these models is refused."""
    if isinstance(options, Rewarding):
        for name, reason in _idle_for_rewards(options):
            _report_idle(options, name, reason, ("model", "reward_model"))
    if not isinstance(options, Training | AuditOptions):
        return options
    pretrained = Pretrained.find(str(options.model), options.trust_remote_code)
    if pretrained.adapter and options.lora:
        for name, own in differences_from_adapter(options, pretrained.adapter):
            reason = (
                f"here: {options.model} is an adapter with {own}, which training continues "
                "(for a new adapter, start from its `rmkit export`)"
            )
            _report_idle(options, name, reason, ("model",))
    scorer = isinstance(options, TrainRmOptions | AuditOptions)
    sized = options.for_model_of(count_weights(pretrained, scorer))
    log.info(sized.describe_rate())
    return sized
