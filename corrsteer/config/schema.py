"""A pack's settings, composed of the sections that each package declares."""

from typing import TYPE_CHECKING, Annotated, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, create_model, field_validator, model_validator

from corrsteer.config.cron import validate_cron_line
from corrsteer.data.benchmark_catalog import OVER_REFUSAL
from corrsteer.data.settings import GeneralPromptSettings, GuardSettings, TaskSettings
from corrsteer.executors.settings import RaySettings
from corrsteer.features.settings import Activations, ExcludeSettings, Pooling
from corrsteer.gate.settings import GateSettings
from corrsteer.methods.base import get_method, list_trained_methods, load_methods
from corrsteer.methods.settings import CalibrateSettings, TriggerName, TuneSettings
from corrsteer.models.settings import ModelSettings
from corrsteer.models.sites import Positions
from corrsteer.project import NAME_PATTERN
from corrsteer.prompts.template import has_own_wording
from corrsteer.saes.settings import SaeSettings
from corrsteer.utils.settings import Settings

Variant = Annotated[str, AfterValidator(lambda name: get_method(name).name)]
DEFAULT_VARIANTS = [name for name, method in load_methods().items() if method.is_default]
GuardName = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]


class ScheduleSettings(Settings):
    cron: str
    """When `corrsteer up` refits the pack, as a cron expression of five fields."""
    timezone: str = "UTC"
    """The time zone of `cron`, such as `Europe/London`."""

    @field_validator("cron")
    @classmethod
    def _validate_cron(cls, line: str) -> str:
        validate_cron_line(line)
        return line

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, OSError) as error:
            raise ValueError("not a time zone; use a name such as Europe/London") from error
        return name


class CommonPackSettings(Settings):
    model: ModelSettings
    task: TaskSettings
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the splits and all other randomness."""
    variants: list[Variant] = Field(DEFAULT_VARIANTS, min_length=1)
    """The variants to compare on the validation split. `init` writes `[S, A, P, D]`."""
    trigger: TriggerName = "none"
    """Which prompts the pack steers: those in its `template`, those a `probe` accepts, or all."""
    selector: str = "correlation"
    """The feature selector of S, A and P: `correlation`, `spare`, `dsg` or `caa`."""
    activations: Activations = "generation"
    """Where features are read: at `generation` positions, in the prompt (`context`), or `all`."""
    pooling: Pooling = "max"
    """How a feature's activations are pooled over those positions."""
    task_only: bool = False
    """For a pack that serves only its task: no anchor, and no drift rule."""
    positions: Positions = "generation"
    """`all` steers the prompt too, as llama.cpp does. It is several times slower to fit."""
    saes: SaeSettings = SaeSettings()
    exclude: ExcludeSettings = ExcludeSettings()
    general_prompts: GeneralPromptSettings = GeneralPromptSettings()
    tune: TuneSettings = TuneSettings()
    calibrate: CalibrateSettings = CalibrateSettings()
    guards: dict[GuardName, GuardSettings] = Field({})
    """Other tasks, by name, that the pack must not harm. Each has the settings of `task`."""
    ray: RaySettings = RaySettings()
    gate: GateSettings = GateSettings()
    schedule: ScheduleSettings | None = None

    @field_validator("selector")
    @classmethod
    def _validate_selector(cls, name: str) -> str:
        from corrsteer.features.selectors import SELECTORS

        if name not in SELECTORS:
            raise ValueError(f"use one of {', '.join(SELECTORS)}")
        return name

    @field_validator("guards")
    @classmethod
    def _validate_guard_names(cls, guards: dict[str, GuardSettings]) -> dict[str, GuardSettings]:
        if "test" in guards:
            raise ValueError('"test" names the test split; call the guard something else')
        return guards

    @model_validator(mode="after")
    def _require_over_refusal_guard(self) -> Self:
        guard = self.guards.get(OVER_REFUSAL)
        is_guarded = guard and guard.grader == self.task.grader and guard.answer
        if self.task.grader_class.needs_over_refusal_guard and not is_guarded:
            raise ValueError(
                f"guards.{OVER_REFUSAL} needs grader: refusal, and an answer column that marks "
                "prompts as safe; otherwise refusing everything would pass"
            )
        return self

    @model_validator(mode="after")
    def _validate_trigger(self) -> Self:
        if self.trigger != "none" and self.positions == "all":
            raise ValueError(
                f"trigger: {self.trigger} decides at the end of the prompt, and positions: all "
                "steers the prompt itself. Set trigger to none, and gate.min_kept to 0.80"
            )
        if self.trigger != "template":
            return self
        if not has_own_wording(self.task.build_prompt_format().template):
            raise ValueError(
                "trigger: template needs wording in the newest turn of task.prompt, outside its "
                "{fields}; an opener does not count. Set trigger to probe or none"
            )
        if (guard := self.guards.get(OVER_REFUSAL)) and guard.messages:
            raise ValueError(
                f"with trigger: template, guards.{OVER_REFUSAL} is measured inside task.prompt, so "
                "it needs a prompt instead of messages"
            )
        return self

    @property
    def tasks(self) -> dict[str, TaskSettings]:
        """The task and each guard, by setting path."""
        return {"task": self.task} | {f"guards.{name}": task for name, task in self.guards.items()}


def _collect_method_sections() -> dict[str, tuple[type[Settings], Settings]]:
    """Return the class and the default of each fitting method's own section, by its key."""
    sections = {}
    for method in list_trained_methods(load_methods()):
        if key := method.settings_key:
            if key in sections or key in CommonPackSettings.model_fields:
                raise ValueError(f"settings_key={key!r} of variant {method.name} is already used.")
            sections[key] = (method.settings_class, method.settings_class())
    return sections


if TYPE_CHECKING:
    PackSettings = CommonPackSettings
else:
    PackSettings = create_model(
        "PackSettings", __base__=CommonPackSettings, **_collect_method_sections()
    )
