"""Measures a pack's trigger: where it fires, and the drift that it prevents."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from corrsteer.engine.executor import Executor
from corrsteer.engine.inference import record_last_prompt_states
from corrsteer.engine.packed_tokens import TokenIds
from corrsteer.evaluation.drift import DriftProbe
from corrsteer.evaluation.summary import GENERAL_PROMPTS, TokenAgreement, TriggerMetrics
from corrsteer.steering.interventions import Intervention
from corrsteer.steering.triggers import TemplateTrigger, Trigger

# No rule reads the drift with the trigger forced on, so a small sample suffices.
FORCED_FIRST_TOKEN_PROMPTS, FORCED_REPLY_PROMPTS = 100, 20
MAX_PROBE_PROMPTS = 1000


def compute_firing_rate(executor: Executor, trigger: Trigger, prompts: Sequence[TokenIds]) -> float:
    if isinstance(trigger, TemplateTrigger):
        return sum(map(trigger.matches, prompts)) / len(prompts)
    states = record_last_prompt_states(executor, prompts[:MAX_PROBE_PROMPTS], [trigger.site])
    fired = trigger.compute_scores(states[trigger.site]) > trigger.threshold
    return int(fired.sum()) / len(fired)


def measure_trigger(
    executor: Executor, intervention: Intervention, prompts: Mapping[str, Sequence[TokenIds]]
) -> TriggerMetrics:
    """`prompts` has each benchmark's prompts, and those of `GENERAL_PROMPTS`."""
    trigger, forced = intervention.trigger, replace(intervention, trigger=None)
    assert trigger is not None
    sample = prompts[GENERAL_PROMPTS][:FORCED_FIRST_TOKEN_PROMPTS]
    probe = DriftProbe(executor, sample, reply_prompt_count=FORCED_REPLY_PROMPTS)
    first, reply = probe.measure_first_tokens([forced])[0], probe.measure_replies(forced)
    return TriggerMetrics(
        type=trigger.to_dict()["type"],
        fires_on={name: compute_firing_rate(executor, trigger, p) for name, p in prompts.items()},
        forced_drift=TokenAgreement(first=first.value, reply=reply.value),
    )
