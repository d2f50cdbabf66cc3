"""`Pack`, and the functions that steer a model with several packs."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

from safetensors.torch import load, save
from torch import Tensor

from corrsteer.errors import CorrSteerError, InputError
from corrsteer.models.context_length import check_rope_limit, get_rope_limit, read_text_config
from corrsteer.models.generation_options import build_greedy_options, get_reply_limit, merge_options
from corrsteer.models.hooks import unwrap_model
from corrsteer.models.sites import Site
from corrsteer.models.weight_signature import describe_weight_difference
from corrsteer.pack.manifest import (
    FEATURES_FILE,
    VECTORS_FILE,
    Manifest,
    read_pack_files,
    write_manifest,
)
from corrsteer.prompts.formatting import Prompt, get_end_tokens
from corrsteer.steering.interventions import (
    AdditiveIntervention,
    Arm,
    Intervention,
    get_intervention_class,
    to_intervention,
)
from corrsteer.steering.patching import apply_steering
from corrsteer.steering.triggers import TENSOR_PREFIX, load_trigger

if TYPE_CHECKING:
    import pandas as pd

# After a model passes the full check, this many tensors are compared to detect further training.
RECHECKED_TENSOR_COUNT = 16
_verified_fingerprints: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


@dataclass(frozen=True, repr=False, eq=False)
class Pack:
    """A steering pack, as `corrsteer.load_pack` returns it.

    Attributes:
        manifest: The contents of pack.json.
        intervention: The edit to the residual stream, before any scale is applied.
    """

    manifest: Manifest
    intervention: Intervention
    # Parquet bytes, parsed on demand, so that steering does not require pandas.
    _features: bytes

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the pack in `directory`, and verify its hashes."""
        manifest, files = read_pack_files(directory)
        intervention_class = get_intervention_class(manifest.intervention_type)
        stored = load(files[VECTORS_FILE])
        tensors = {name: t for name, t in stored.items() if not name.startswith(TENSOR_PREFIX)}
        trigger = load_trigger(manifest.trigger, stored) if manifest.trigger else None
        intervention = intervention_class(tensors, manifest.positions, trigger=trigger)
        return cls(manifest, intervention, files[FEATURES_FILE])

    @property
    def vectors(self) -> dict[Site, Tensor]:
        """The unscaled vector [hidden_size] at each site of an additive pack."""
        return _get_vectors(self.intervention)

    @cached_property
    def features(self) -> pd.DataFrame:
        """The pack's SAE features, one per row, with their coefficients and statistics."""
        import pandas as pd

        return pd.read_parquet(BytesIO(self._features))

    def steer(
        self,
        model: Any,
        scale: float | Sequence[float] = 1.0,
        *,
        trigger: bool = True,
        other_weights: bool = False,
    ) -> AbstractContextManager[None]:
        """Return a context manager that steers `model` in this thread or task and those it starts.

        Args:
            model: The transformers model that the pack was built for.
            scale: A multiple of the evaluated strength, or one for each row of the batch.
            trigger: False steers every prompt, also those on which the trigger does not fire.
            other_weights: Accept a model of the same architecture with different weights.

        Example:
            with pack.steer(model):
                output = model.generate(**pack.inputs(tokenizer, text), **pack.decoding)
        """
        self.check_model(model, other_weights=other_weights)
        scales: Any = scale.tolist() if hasattr(scale, "tolist") else scale
        per_row = isinstance(scales, Sequence)
        rows = [[self.get_intervention(s, trigger)] for s in (scales if per_row else [scales])]
        return apply_steering(model, rows, per_row)

    def generate(
        self,
        model: Any,
        tokenizer: Any,
        prompts: Prompt | Sequence[Prompt],
        scale: float | Sequence[float] = 1.0,
        *,
        raw: bool = False,
        trigger: bool = True,
        other_weights: bool = False,
        **options: Any,
    ) -> list[str]:
        """Return a steered answer to each prompt, formatted and decoded as in the evaluation.

        Args:
            model: The transformers model that the pack was built for.
            tokenizer: Its tokenizer.
            prompts: One prompt or a list of prompts; see `inputs`.
            scale: A multiple of the evaluated strength, or one for each prompt.
            raw: Omit the pack's prompt template.
            trigger: False ignores a `probe` trigger. A `template` trigger never applies here.
            other_weights: Accept a model of the same architecture with different weights.
            **options: Arguments for `model.generate`, which override `decoding`.

        Example:
            answers = pack.generate(model, tokenizer, ["Where is my order?"])
        """
        inputs, base_model = self.inputs(tokenizer, prompts, raw=raw), unwrap_model(model)
        prompt_length = inputs["input_ids"].shape[1]
        if (end_tokens := self.manifest.end_tokens) is None:
            end_tokens = get_end_tokens(base_model, tokenizer)
        defaults = build_greedy_options(self.manifest.grading.max_new_tokens, end_tokens)
        if end_tokens:
            defaults["pad_token_id"] = end_tokens[0]
        options = merge_options(base_model, defaults, options)
        rope_limit = get_rope_limit(read_text_config(base_model))
        check_rope_limit(rope_limit, prompt_length, get_reply_limit(options, prompt_length))
        trigger = trigger and self.triggers_when_named
        with self.steer(model, scale, trigger=trigger, other_weights=other_weights):
            output = model.generate(**inputs.to(model.device), **options)
        replies = getattr(output, "sequences", output)[:, prompt_length:].tolist()
        replies = [[token for token in reply if token not in end_tokens] for reply in replies]
        return [self.manifest.prompt.decode_answer(tokenizer, reply).strip() for reply in replies]

    def inputs(self, tokenizer: Any, texts: Prompt | Sequence[Prompt], *, raw: bool = False) -> Any:
        """Return left-padded inputs for `model.generate`, in the pack's prompt format.

        Args:
            tokenizer: The tokenizer of the pack's model.
            texts: One prompt or a list of prompts. A prompt is a string, a dict of the template's
                fields, or a list of chat messages.
            raw: Omit the pack's prompt template.

        Example:
            inputs = pack.inputs(tokenizer, ["Where is my order?"]).to(model.device)
        """
        self.check_tokenizer(tokenizer)
        prompt = self.manifest.prompt
        return prompt.encode_batch(tokenizer, prompt.build_messages(texts, raw))

    @property
    def decoding(self) -> dict[str, Any]:
        """The arguments for `model.generate` with which the pack was evaluated.

        They override the checkpoint's generation_config. To change one: `pack.decoding | {...}`.
        """
        return build_greedy_options(self.manifest.grading.max_new_tokens, self.manifest.end_tokens)

    @property
    def triggers_when_named(self) -> bool:
        """Whether the trigger applies to a caller who names the pack. A template does not."""
        return self.manifest.trigger_name != "template"

    def get_intervention(self, scale: float = 1.0, trigger: bool = True) -> Intervention:
        """Return the pack's intervention at `scale` times the strength that was evaluated."""
        if not isinstance(scale, Real) or not math.isfinite(scale):
            raise InputError(f"The scale must be a finite number, not {scale!r}.")
        scaled = replace(self.intervention, scale=scale * self.manifest.scale)
        return scaled if trigger else replace(scaled, trigger=None)

    def scaled_vectors(self, scale: float = 1.0) -> dict[Site, Tensor]:
        """Return the vector that an additive pack adds at each site at `scale`."""
        return _get_vectors(self.get_intervention(scale))

    def check_tokenizer(self, tokenizer: Any) -> None:
        """Raise an InputError unless `tokenizer` behaves like the one used in the evaluation.

        Packs of formats 1 and 2 record no tokenizer, and accept any.
        """
        self.manifest.check_tokenizer(tokenizer)

    def check_model(self, model: Any, *, other_weights: bool = False) -> None:
        """Raise an InputError unless `model` is the one that the pack was built for.

        With `other_weights`, only its architecture, layer count and hidden size must match.
        """
        base_model, expected = unwrap_model(model), self.manifest.model
        config = base_model.config.get_text_config()
        actual = (config.model_type, config.num_hidden_layers, config.hidden_size)
        if actual != (expected.architecture, expected.layers, expected.width):
            raise InputError(
                f"This pack is for {expected.id} ({expected.architecture}, {expected.layers} "
                f"layers, hidden_size={expected.width}), not for a {actual[0]} with {actual[1]} "
                f"layers, hidden_size={actual[2]}. Load that model, or build a pack for this one."
            )
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise InputError("A pack cannot steer prompt tuning, which shifts the token positions.")
        if other_weights or not (sample := self.manifest.weights):
            return
        if _verified_fingerprints.get(base_model) == expected.fingerprint:
            # The last layers contain every type of weight, and training rarely freezes them.
            sample = dict(list(sample.items())[-RECHECKED_TENSOR_COUNT:])
        if difference := describe_weight_difference(model, sample):
            raise InputError(
                f"This pack was evaluated on {expected.id}, and `model` differs: {difference}. "
                "Build a pack for it, or pass other_weights=True to steer it without evidence."
            )
        _verified_fingerprints[base_model] = expected.fingerprint

    def __repr__(self) -> str:
        manifest = self.manifest
        return f"<Pack {manifest.name} {manifest.hash[:12]} for {manifest.model.id}>"


ScaledPack = Pack | tuple[Pack, float]  # the default scale is 1
RowSteering = ScaledPack | list[ScaledPack] | None


def steer(
    model: Any, *packs: ScaledPack, trigger: bool = True, other_weights: bool = False
) -> AbstractContextManager[None]:
    """Return a context manager that steers `model` with the sum of `packs`.

    Args:
        model: The transformers model that the packs were built for.
        *packs: Each is a pack, or a tuple `(pack, scale)`.
        trigger: False steers every prompt, also those on which a pack's trigger does not fire.
        other_weights: Accept a model of the same architecture with different weights.

    Example:
        with corrsteer.steer(model, first_pack, (second_pack, 0.5)):
            output = model.generate(**inputs)
    """
    return _steer_with_packs(model, [list(packs)], False, trigger, other_weights)


def steer_rows(
    model: Any, rows: Sequence[RowSteering], *, trigger: bool = True, other_weights: bool = False
) -> AbstractContextManager[None]:
    """Return a context manager that steers each row of a batch with different packs.

    Args:
        model: The transformers model that the packs were built for.
        rows: For each row: None (unsteered), a pack, `(pack, scale)`, or a list of packs to sum.
        trigger: False steers every prompt, also those on which a pack's trigger does not fire.
        other_weights: Accept a model of the same architecture with different weights.

    Example:
        with corrsteer.steer_rows(model, [first_pack, None, (second_pack, 0.5)]):
            output = model.generate(**inputs)
    """
    if not isinstance(rows, list | tuple):
        raise InputError(f"steer_rows takes a list with an entry for each row, not {rows!r}.")
    return _steer_with_packs(model, rows, True, trigger, other_weights)


def _get_vectors(intervention: Intervention) -> dict[Site, Tensor]:
    if type(intervention) is not AdditiveIntervention:
        raise InputError(
            f"This operation needs constant vectors, and the pack has type="
            f"{intervention.type_name!r}: its additions depend on the hidden state. For constant "
            "vectors, refit with T instead of D in `variants`."
        )
    return dict(intervention.vectors)


def save_pack(directory: Path, manifest: Manifest, arm: Arm, features: pd.DataFrame) -> None:
    from corrsteer.pack.schemas import PACK_FEATURES
    from corrsteer.utils.parquet import write_table

    intervention = to_intervention(arm, manifest.positions)
    trigger = intervention.trigger
    stored = {**intervention.tensors, **(trigger.to_tensors() if trigger else {})}
    tensors = {name: t.float().cpu().contiguous().clone() for name, t in stored.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise CorrSteerError("The pack's vectors are not finite. Try model.dtype: float32.")
    if not any(tensor.any() for tensor in tensors.values()):
        raise CorrSteerError("The pack's vectors are all zero, so it would steer nothing.")
    write_table(directory / FEATURES_FILE, features, PACK_FEATURES)
    (directory / VECTORS_FILE).write_bytes(save(tensors))
    scale = manifest.scale * intervention.scale
    manifest = replace(manifest, intervention_type=intervention.type_name, scale=scale)
    write_manifest(directory, replace(manifest, trigger=trigger.to_dict() if trigger else None))


def _steer_with_packs(
    model: Any, rows: Sequence[RowSteering], per_row: bool, trigger: bool, other_weights: bool
) -> AbstractContextManager[None]:
    pack_lists = [[] if row is None else row if isinstance(row, list) else [row] for row in rows]
    pairs = [list(map(_to_pack_and_scale, row)) for row in pack_lists]
    for pack in {pack for row in pairs for pack, _ in row}:
        pack.check_model(model, other_weights=other_weights)
    interventions = [[pack.get_intervention(s, trigger) for pack, s in row] for row in pairs]
    return apply_steering(model, interventions, per_row)


def _to_pack_and_scale(entry: ScaledPack) -> tuple[Pack, float]:
    pair = entry if isinstance(entry, tuple) else (entry, 1.0)
    if len(pair) != 2 or not isinstance(pair[0], Pack):
        raise InputError(f"{entry!r} is neither a pack nor (pack, scale).")
    return pair
