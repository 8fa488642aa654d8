"""The life of an online training run, which `online-dpo` and `grpo` share. They differ only in their task."""

from __future__ import annotations

from collections.abc import Callable

from rmkit.engine.base import Engine
from rmkit.options.online import Online
from rmkit.results.findings.training import BEST_STEP_KEPT, NO_STEP_KEPT
from rmkit.results.folder import RunFolder
from rmkit.results.result import Result
from rmkit.rewards.notes import judge_metrics, note_findings
from rmkit.training.history import History
from rmkit.training.listeners import Evaluation, Goal, KlLimit, Listener
from rmkit.training.online.evaluation import HeldOutComparison
from rmkit.training.online.setup import online_collector
from rmkit.training.plan import Plan
from rmkit.training.preflight import Preflight, cured_findings
from rmkit.training.run import TrainingRun, training_run
from rmkit.training.tasks.base import Task
from rmkit.training.tasks.rollout_source import RolloutSource
from rmkit.training.watch import Watch
from rmkit.training.writers import evaluation_listeners

MakeTask = Callable[[RolloutSource, Engine], Task]  # from the rollouts and the reference
GOAL = Goal("independent_gain", fallback="reward")


def train_online(options: Online, run: RunFolder, make_task: MakeTask) -> None:
    """Check, train, evaluate and save."""
    with training_run(options, run) as job:
        with online_collector(job, options) as (collector, monitor):
            plan = Plan.of(len(job.train), options, options.total_episodes, options.num_iterations)
            rollouts = RolloutSource(collector, job.train, plan, job.world, ahead=options.generator_ahead)
            reference = job.start_reference()
            task = make_task(rollouts, reference)

            preflight = Result()
            if options.preflight:
                preflight = Preflight(collector, job.world, plan.progress(0)).run(job.train)
                run.record(preflight)
                if preflight.verdict:
                    return
            comparison = HeldOutComparison(job, options, collector, monitor, reference, plan)
            watch = Watch(plan.iterations)
            history = job.fit(task, plan, [watch, *_listeners(job, options, comparison, plan)])
            outcome = _outcome(options, comparison, watch, history)
            run.record(outcome)
            run.replace_findings(cured_findings(preflight, outcome))

        notes = rollouts.log.reward_notes()
        findings = [*rollouts.log.findings(), *note_findings(notes, sampled=True)]
        run.record(Result(metrics=judge_metrics(notes), findings=findings))
        if options.keep_best:
            job.add_to_lineage(monitor.passed_on("selected_by"))
        job.save()
        job.finish()


def _listeners(job: TrainingRun, options: Online, comparison: HeldOutComparison, plan: Plan) -> list[Listener]:
    limits: list[Listener] = [KlLimit(options.max_kl)] if options.max_kl else []
    if not options.eval_steps:
        return limits
    evaluation = Evaluation(comparison.columns, options.eval_steps, plan.steps, limits)
    return [*limits, *evaluation_listeners(evaluation, GOAL, job.model.engine, options, can_condemn=True)]


def _outcome(options: Online, comparison: HeldOutComparison, watch: Watch, history: History) -> Result:
    """The evaluation of the weights that are going to be saved."""
    step = GOAL.best_step(history) if options.keep_best else len(history)
    # The alarms of the steps concern the last weights only.
    alarms = watch.findings(history) if step == len(history) else []
    is_chosen = options.keep_best and sum("eval_independent_gain" in row for row in history) > 1
    outcome = [comparison.measure(step, alarms, is_chosen=is_chosen)]
    if step and "objective/kl_k3" in history[step - 1]:
        outcome.append(Result(metrics={"kl": history[step - 1]["objective/kl_k3"]}))
    if options.keep_best:
        outcome.append(_choice(step, history))
    return Result.merge(*outcome)


def _choice(step: int, history: History) -> Result:
    evaluations = [row for row in history if "eval_condemned" in row]
    condemned = sum(int(row["eval_condemned"]) for row in evaluations)
    if not step:
        message = (
            f"None of the {len(evaluations)} evaluated steps could be kept, of which {condemned} were condemned. "
            "The saved model is the starting policy, unchanged."
        )
        return Result(verdict=f"Do not ship. {message}", findings=[NO_STEP_KEPT(message)])
    metrics = {}
    if GOAL.column(history) == "eval_independent_gain":
        metrics["independent_gain"] = history[step - 1]["eval_independent_gain"]
        reason = "the highest gain by evidence that was not trained against"
    else:
        reason = "the highest held-out reward, and there was no independent evidence"
    message = f"Step {step} of {len(history)} was kept: of {len(evaluations)} evaluated steps, it had {reason}."
    if condemned:
        message += f" {condemned} were condemned and left out."
    return Result(metrics=metrics, findings=[BEST_STEP_KEPT(message)])
