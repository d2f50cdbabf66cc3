"""Builds a pack's trigger: from its prompt template, or by fitting a linear probe."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from corrsteer.data.task_data import TaskData
from corrsteer.engine.executor import Executor
from corrsteer.engine.inference import record_last_prompt_states
from corrsteer.errors import InputError
from corrsteer.methods.settings import TriggerName
from corrsteer.models.sites import Site
from corrsteer.prompts.formatting import PromptFormat, build_user_turn
from corrsteer.prompts.template import Turn, list_literals, list_template_fields
from corrsteer.steering.triggers import ProbeTrigger, TemplateTrigger, Trigger

# Placeholders that locate a field, a turn's content and the newest turn in a rendered prompt.
MARKER, TURN_MARKER = "CorrSteerEarlierText", "CorrSteerNewestTurn"
# Whitespace, and its spellings in byte-level, SentencePiece and word-piece vocabularies.
WHITESPACE = re.compile(r"\s|[ĠĊĉč▁]|<0x0[9AD]>|</w>")
MAX_PROBE_PROMPTS = 512
# The ridge penalty, as a fraction of the mean eigenvalue of the states' covariance.
PROBE_DAMPING = 0.1
# The threshold is above this quantile of the general prompts' scores.
GENERAL_QUANTILE = 0.998
# It is halfway from there to this quantile of the task's scores, if that is higher.
TASK_QUANTILE = 0.01


def get_latest_probe_site(layer_count: int) -> Site:
    """Return the middle of the model, where a probe separates kinds of prompt well."""
    return Site(max(0, layer_count // 2 - 1))


def create_trigger_factory(
    name: TriggerName, data: TaskData, executor: Executor, layer_count: int
) -> Callable[[Site], Trigger | None]:
    """Return a function from a candidate's first site to its trigger, which must not follow it."""
    if name == "none":
        return lambda _: None
    prompt_format, tokenizer = data.task_format.prompt, executor.tokenizer
    if name == "template":
        trigger = build_template_trigger(prompt_format, tokenizer)
        prompts = prompt_format.encode(tokenizer, list(data.splits["validation"]["message"]))
        if missed := sum(not trigger.matches(prompt) for prompt in prompts):
            raise InputError(
                f"trigger is 'template', but {missed:,} of {len(prompts):,} validation prompts do "
                "not end with one user turn in the template once tokenized. Set trigger to probe."
            )
        return lambda _: trigger

    latest = get_latest_probe_site(layer_count)
    probe_sites = [Site(0, "resid_pre"), *map(Site, range(latest.layer + 1))]

    def record(prompts: Sequence[Sequence[int]]) -> dict[Site, Tensor]:
        return record_last_prompt_states(executor, prompts[:MAX_PROBE_PROMPTS], probe_sites)

    states = [
        record(prompts)
        for split, part in (("fit", "anchor"), ("validation", "calibrate"))
        for prompts in (
            prompt_format.encode(tokenizer, list(data.splits[split]["message"])),
            data.encode_general_prompts(tokenizer, part),
        )
    ]
    fit_probe = cache(lambda site: fit_probe_trigger(site, *(part[site] for part in states)))
    return lambda site: fit_probe(probe_sites[min(site.previous_block_index, latest.layer) + 1])


def fit_probe_trigger(
    site: Site, task: Tensor, general: Tensor, task_validation: Tensor, general_validation: Tensor
) -> ProbeTrigger:
    """Fit a class-balanced ridge probe. Each tensor is [prompts, hidden_size], at `site`."""
    classes = [normalize(states.double(), dim=1) for states in (task, general)]
    covariance = torch.stack([states.T.cov(correction=0) for states in classes]).mean(dim=0)
    covariance.diagonal().add_(PROBE_DAMPING * covariance.diagonal().mean() + 1e-12)
    weight = torch.linalg.solve(covariance, classes[0].mean(dim=0) - classes[1].mean(dim=0))
    probe = ProbeTrigger(site, normalize(weight, dim=0).float(), 0.0)
    lowest = probe.compute_scores(general_validation).quantile(GENERAL_QUANTILE).item()
    highest = probe.compute_scores(task_validation).quantile(TASK_QUANTILE).item()
    return replace(probe, threshold=max(lowest, (lowest + highest) / 2))


def build_template_trigger(prompt_format: PromptFormat, tokenizer: Any) -> TemplateTrigger:
    fields = dict.fromkeys(list_template_fields(prompt_format.template), MARKER)
    literals = list_literals(prompt_format.template)
    headers, turn_end = _render_turn_delimiters(prompt_format, tokenizer, fields)
    literals[-1] += turn_end

    def convert(text: str) -> str:
        tokens = tokenizer.convert_ids_to_tokens(tokenizer.encode(text, add_special_tokens=False))
        return WHITESPACE.sub("", "".join(tokens))

    converted = {text: convert(text) for text in (*headers, *literals)}
    overlaps = partial(_can_overlap, {text: value for text, value in converted.items() if value})
    vocabulary = {
        token_id: WHITESPACE.sub("", token)
        for token, token_id in tokenizer.get_vocab().items()
        if overlaps(token)
    }
    if not prompt_format.chat:
        vocabulary |= dict.fromkeys(tokenizer.encode(""), "")  # The start token is no text.
    turn_headers = sorted({converted[text] for text in headers} - {""})
    return TemplateTrigger(turn_headers, [converted[text] for text in literals], vocabulary)


def _render_turn_delimiters(
    prompt_format: PromptFormat, tokenizer: Any, fields: Mapping[str, str]
) -> tuple[list[str], str]:
    """Return the texts that can precede the newest user turn, and the text that follows it."""
    bare, newest = replace(prompt_format, opener=""), build_user_turn(TURN_MARKER)
    own_turns = bare.build_turns(bare.build_message(fields))[:-1]
    before, turn_end = bare.render(tokenizer, [*own_turns, newest]).split(TURN_MARKER)
    own_header, headers = before.rpartition(MARKER)[2], []
    histories: list[list[Turn]] = [
        [build_user_turn(MARKER), {"role": "assistant", "content": MARKER}],
        [{"role": "system", "content": MARKER}],
    ]
    for history in histories if bare.chat or bare.conversation else ():
        with suppress(InputError):  # The chat template rejects such a history.
            before = bare.render(tokenizer, [*history, newest]).partition(TURN_MARKER)[0]
            _, *between, header = before.split(MARKER)
            headers.append(header)
            # Only the part that ends any user turn: the rest can depend on the caller's options.
            turn_end = commonprefix([turn_end, *between])  # noqa: RUF071
    if not any(header.strip() and own_header.endswith(header) for header in headers):
        headers.append(own_header)
    return headers, turn_end


def _can_overlap(literals: Mapping[str, str], token: str) -> bool:
    """Return whether `token` can hold part of a literal. `literals` maps text to token strings."""
    segments = list(filter(None, WHITESPACE.split(token)))
    text, spans_whitespace = "".join(segments), len(segments) > 1
    for original, literal in literals.items():
        if text in literal or literal in text:
            return True
        lengths = range(1, len(text))
        crosses_start = spans_whitespace or not original[0].isspace()
        if crosses_start and any(literal.startswith(text[-length:]) for length in lengths):
            return True
        crosses_end = spans_whitespace or not original[-1].isspace()
        if crosses_end and any(literal.endswith(text[:length]) for length in lengths):
            return True
    return False
