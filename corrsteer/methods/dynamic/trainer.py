"""Variant D: selects features, and fits their readers and biases by gradient descent."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.batching import UNSTEERED, Arm
from corrsteer.engine.engine import GradientTrace
from corrsteer.errors import CorrSteerError, InputError
from corrsteer.features.selection import take_allowed_features
from corrsteer.limits import MAX_PACK_FILE_BYTES
from corrsteer.methods.candidates import Candidate
from corrsteer.methods.context import FitContext
from corrsteer.methods.dynamic.margins import Margins, compute_label_margins, subtract_margins
from corrsteer.methods.dynamic.optimizer import DynamicOptimizer
from corrsteer.methods.dynamic.selection import GreedySelector, Whitening
from corrsteer.methods.gradient.batches import Batch, BatchSampler, MicroBatch
from corrsteer.methods.settings import DynamicSettings, FitInputs
from corrsteer.methods.triggers import get_latest_probe_site
from corrsteer.models.sites import Site
from corrsteer.steering.dynamic import DynamicIntervention, SiteParameters
from corrsteer.utils.console import create_progress_bar

# The first site, as a fraction of the model's depth. Copying from the prompt needs earlier layers.
LABEL_DEPTH, TEXT_DEPTH = 0.47, 0.2
MAX_SITES = 24
WARMUP_FRACTION = 0.1
# Features are selected on this many target tokens, if they fit in this part of `tune.memory_gib`.
SELECTION_TOKENS, MIN_SELECTION_TOKENS = 600, 64
SELECTION_MEMORY_FRACTION = 0.5
ANCHOR_TOKENS = 32
# The noise of full-size steps alone would exceed the drift limit.
ANCHORED_RATE_FACTOR = 0.2
# Each further anchor weight continues training for this fraction of the steps, at half the rate.
CONTINUATION_FRACTION = 0.25


class SiteFit(NamedTuple):
    features: list[int]
    parameters: SiteParameters
    whitening: Whitening
    sample_states: Tensor  # [tokens, hidden_size]: a few unsteered states, to measure sizes on


def fit_dynamic_candidates(context: FitContext, settings: DynamicSettings) -> list[Candidate]:
    """Return one candidate, or with an anchor one for each of `settings.anchor_weights`."""
    if not (examples := context.training_examples):
        return []
    inputs, anchors = context.inputs, context.build_anchors()
    memory_bytes = int(inputs.tune.memory_gib * 2**30)
    sites = choose_sites(context, settings)
    # A state and a gradient for each token and site, in float32.
    token_bytes = 8 * len(sites) * inputs.identity.width
    max_tokens = int(SELECTION_MEMORY_FRACTION * memory_bytes / token_bytes)
    token_count = max(MIN_SELECTION_TOKENS, min(SELECTION_TOKENS, max_tokens))
    cache_bytes = max(0, memory_bytes - token_count * token_bytes)
    sampler = BatchSampler(
        context.engine,
        examples,
        anchors,
        settings.batch_size,
        ANCHOR_TOKENS,
        cache_bytes,
        inputs.seed,
    )
    trainer = DynamicTrainer(context, settings, sampler)
    batch_count = math.ceil(len(examples) / settings.batch_size)
    if not trainer.select_features(sites, token_count, batch_count):
        return []
    step_count = max(settings.min_steps, math.ceil(settings.epochs * batch_count))
    first, *others = sorted(set(settings.anchor_weights)) if anchors else [0.0]
    phases = [(first, step_count, 1.0)]
    phases += [(weight, math.ceil(CONTINUATION_FRACTION * step_count), 0.5) for weight in others]
    peak_rate = settings.learning_rate * (ANCHORED_RATE_FACTOR if anchors else 1)
    candidates = []
    with create_progress_bar("Fitting D", sum(count for _, count, _ in phases)) as bar:
        for weight, count, rate_factor in phases:
            for multiplier in iterate_rate_multipliers(count):
                rate = rate_factor * multiplier * peak_rate
                context.losses.append(trainer.step(weight, rate))
                bar.update()
            candidates.append(trainer.build_candidate(weight))
    return [candidate for candidate in candidates if len(candidate.terms)]


def choose_sites(context: FitContext, settings: DynamicSettings) -> list[Site]:
    """Return at most `MAX_SITES` evenly spaced sites with an SAE, from the first block on."""
    first_block = get_first_block(context.inputs, context.data.task_format)
    sites = [site for site in context.saes if site.previous_block_index >= first_block]
    sites = sites or list(context.saes)[-1:]
    indices = np.linspace(0, len(sites) - 1, min(MAX_SITES, len(sites))).round().astype(int)
    # A reader and a direction for each feature, and a mean, in float32.
    nbytes = 4 * len(indices) * context.inputs.identity.width * (2 * settings.features_per_site + 2)
    if nbytes > MAX_PACK_FILE_BYTES:
        raise InputError(
            f"dynamic.features_per_site={settings.features_per_site} gives a pack of "
            f"{nbytes / 2**20:.0f} MiB on this model, and the limit is "
            f"{MAX_PACK_FILE_BYTES / 2**20:g} MiB. Lower it."
        )
    return [sites[index] for index in indices]


def get_first_block(inputs: FitInputs, task_format: TaskFormat) -> int:
    """Return the index of the first block whose output D edits."""
    layer_count = inputs.identity.layers
    first_block = int((LABEL_DEPTH if task_format.grading.labels else TEXT_DEPTH) * layer_count)
    if inputs.trigger == "probe":
        return max(first_block, get_latest_probe_site(layer_count).layer)
    return first_block


def iterate_rate_multipliers(step_count: int) -> Iterator[float]:
    """Yield a linear warm-up to 1, and then a linear decay towards 0."""
    warmup_steps = WARMUP_FRACTION * step_count
    for index in range(step_count):
        yield min(1, (index + 1) / warmup_steps, (step_count - index) / (step_count - warmup_steps))


class DynamicTrainer:
    def __init__(
        self, context: FitContext, settings: DynamicSettings, sampler: BatchSampler
    ) -> None:
        self._context, self._settings, self._sampler = context, settings, sampler
        self._fits: dict[Site, SiteFit] = {}
        is_single_label = context.data.task_format.starts_with_label
        targets = [example.target for example in context.training_examples if is_single_label]
        self._margins = compute_label_margins(targets, settings.label_margin)

    @property
    def _parameters(self) -> dict[Site, SiteParameters]:
        return {site: fit.parameters for site, fit in self._fits.items()}

    def select_features(self, sites: Sequence[Site], token_count: int, max_batches: int) -> bool:
        """Select from one unsteered backward pass. Return whether any site has a usable feature."""
        traces: list[GradientTrace] = []
        for _ in range(max_batches):
            traces += self._trace_batch(next(self._sampler.task_batches), UNSTEERED, sites, {})
            if sum(len(trace.gradients[sites[0]]) for trace in traces) >= token_count:
                break
        generator = torch.Generator().manual_seed(self._context.inputs.seed)
        for site in sites:
            hidden_states = torch.cat([trace.hidden_states.pop(site) for trace in traces])
            gradients = torch.cat([trace.gradients.pop(site) for trace in traces])
            check_gradients(gradients)
            if (fit := self._initialize_site(site, hidden_states, gradients, generator)).features:
                self._fits[site] = fit
        if self._fits:
            whitenings = {site: fit.whitening for site, fit in self._fits.items()}
            self._optimizer = DynamicOptimizer(self._parameters, whitenings)
        return bool(self._fits)

    def step(self, anchor_weight: float, learning_rate: float) -> tuple[float, float]:
        """Take one optimizer step, and return the task loss and the anchor loss."""
        parameters, sampler = self._parameters, self._sampler
        tensors = DynamicIntervention.flatten_parameters(parameters)
        arm = DynamicIntervention(tensors, self._context.inputs.positions)
        task = self._trace_batch(next(sampler.task_batches), arm, list(parameters), self._margins)
        anchor = [
            trace
            for batches in sampler.anchor_batches
            for trace in self._trace_batch(next(batches), arm, list(parameters), {})
        ]
        weighted = [*((1.0, trace) for trace in task), *((anchor_weight, t) for t in anchor)]
        states, gradients = {}, []
        for site, tensors_at_site in parameters.items():
            hidden_states = torch.cat([trace.hidden_states[site] for _, trace in weighted])
            states[site] = tensors_at_site.compute_state(hidden_states)
            output_gradients = torch.cat([w * trace.gradients[site] for w, trace in weighted])
            gradients.append(tensors_at_site.norm * output_gradients @ tensors_at_site.directions.T)
        check_gradients(joined := torch.cat(gradients, dim=1))
        self._optimizer.step(states, joined, learning_rate)
        task_loss, anchor_loss = (sum(t.losses.item() for t in part) for part in (task, anchor))
        return task_loss, anchor_loss

    def build_candidate(self, anchor_weight: float) -> Candidate:
        """Return the current parameters, without the features that are still zero."""
        tables = []
        for site, fit in self._fits.items():
            mean, norm, reader, bias, directions = (t.cpu().numpy().copy() for t in fit.parameters)
            sizes = fit.parameters.compute_coefficients(fit.sample_states).square().mean(0).sqrt()
            columns = {"site": str(site), "layer": site.layer, "feature": fit.features}
            table = pd.DataFrame(columns).assign(
                coefficient=sizes.double().cpu().numpy(),
                chosen_by=self._settings.selector,
                direction=list(directions),
                reader=list(reader.T),
                bias=bias.astype(np.float64),
                mean=list(np.tile(mean, (len(bias), 1))),
                norm=float(norm),
            )
            tables.append(table[table["coefficient"] > 0].sort_values("feature"))
        terms = pd.concat(tables, ignore_index=True)
        return Candidate("D", terms, anchor_weight, positions=self._context.inputs.positions)

    def _trace_batch(
        self, batch: Batch, arm: Arm, sites: Sequence[Site], margins: Margins
    ) -> list[GradientTrace]:
        def differentiate(item: MicroBatch) -> GradientTrace:
            def compute_loss(logits: Tensor) -> Tensor:
                return item.compute_loss(subtract_margins(logits, item.completions, margins))

            engine = self._context.engine
            return engine.differentiate(item.prefill, item.completions, arm, sites, compute_loss)

        return self._sampler.map_micro_batches(batch, differentiate)

    def _initialize_site(
        self, site: Site, hidden_states: Tensor, gradients: Tensor, generator: torch.Generator
    ) -> SiteFit:
        unit_states, settings = normalize(hidden_states, dim=1), self._settings
        mean = unit_states.mean(dim=0)
        whitening = Whitening.from_states(unit_states - mean)
        if settings.selector == "random":
            features = list(range(settings.features_per_site))
            directions = torch.randn(len(features), len(mean), generator=generator)
        else:
            sae, features = self._context.saes[site], []
            decoder = normalize(sae.sae.W_dec, dim=1).to(gradients)
            selector = GreedySelector(decoder, whitening.apply(unit_states - mean), gradients)
            for _ in range(settings.features_per_site):
                ranked = [index for index in selector.rank_features() if index not in features]
                for feature in take_allowed_features(site, ranked, 1, self._context.feature_filter):
                    features.append(feature)
                    selector.accept(feature)
            directions = sae.compute_directions(features)
        parameters = SiteParameters(
            mean=mean,
            norm=hidden_states.norm(dim=1).median(),
            reader=mean.new_zeros(len(mean), len(features)),
            bias=mean.new_zeros(len(features)),
            directions=normalize(directions, dim=1).to(mean),
        )
        sample = hidden_states[-MIN_SELECTION_TOKENS:].clone()
        return SiteFit(features, parameters, whitening, sample)


def check_gradients(gradients: Tensor) -> None:
    if not gradients.isfinite().all():
        raise CorrSteerError(
            "D's gradients are not finite. Set model.dtype to float32, or lower "
            "dynamic.learning_rate."
        )
