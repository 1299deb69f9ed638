"""The settings of the three denoisers and of the sampler."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from oodbench.core.settings import Settings
from oodbench.results.protocol import Precision

MAX_EXACT_BYTES = 8 * 2**30


class Sampler(Settings):
    solver: Literal["dpm", "ddim"] = "dpm"
    steps: int = Field(4, ge=1, le=1000)
    """For `dpm`, the denoiser calls of one transfer. For `ddim`, the grid over the whole schedule."""

    def calls(self, start_time: float, schedule_steps: int = 1000) -> int:
        """`dpm` makes fewer where the start time leaves fewer noise levels than steps."""
        if self.solver == "ddim":
            return max(1, int(self.steps * start_time + 1e-9))
        return min(self.steps, noise_levels(start_time, schedule_steps))


def noise_levels(start_time: float, schedule_steps: int) -> int:
    return max(1, round(start_time * schedule_steps))


class ExactSettings(Settings):
    kind: Literal["exact"]
    image_size: int | None = Field(None, ge=4)


class FitSettings(Settings):
    """The defaults are the DSI paper's Table 5."""

    steps: int = Field(20_000, ge=1)
    lr: float = Field(1e-4, gt=0)
    batch_size: int = Field(32, ge=1)
    accumulation: int = Field(1, ge=1)
    """Each batch is processed in this many parts, to save memory."""
    warmup_steps: int = Field(100, ge=0)
    gradient_checkpointing: bool = False
    ema_decay: float = Field(0.0, ge=0, lt=1)
    max_time: float = Field(1.0, gt=0, le=1)
    """Fit only the noise levels up to this fraction of the schedule. DSI needs none above its start times."""
    snr_gamma: float | None = Field(None, gt=0)
    pretrained: str | None = None
    image_size: int | None = Field(None, ge=4)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.batch_size % self.accumulation:
            raise ValueError("accumulation should divide batch_size")
        return self


PRESETS: dict[str, dict[str, Any]] = {
    "small": {},
    # Ho et al.'s network, with the DSI paper's 4,000-step schedule.
    "paper": {
        "widths": [128, 256, 256, 256],
        "layers_per_block": 2,
        "attention": [16],
        "schedule_steps": 4000,
        "prediction": "epsilon",
        "ema_decay": 0.9999,
    },
}
_ARCHITECTURE = {"widths", "layers_per_block", "attention", "schedule_steps", "prediction"}


class DDPMSettings(FitSettings):
    kind: Literal["ddpm"]
    preset: Literal["small", "paper"] = "small"
    widths: list[Annotated[int, Field(gt=0, multiple_of=8)]] = Field([32, 64, 64], min_length=1)
    layers_per_block: int = Field(1, ge=1)
    attention: list[int] = Field(default_factory=list)
    """The feature-map sizes that get attention. With any, the middle block has it too."""
    schedule_steps: int = Field(1000, ge=50)
    prediction: Literal["epsilon", "v_prediction", "sample"] = "v_prediction"
    ema_decay: float = Field(0.999, ge=0, lt=1)
    crop: int | None = Field(None, ge=4)
    """Fit on random patches of this side. Transfers are of whole images all the same."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {**PRESETS.get(str(values.get("preset")), {}), **values}
        if values.get("pretrained") and (clashing := _ARCHITECTURE & set(values)):
            raise ValueError(f"a pretrained model has its own {min(clashing)}")
        return values

    def side(self, classifier_side: int | None) -> int | None:
        """Of the images that a loaded model transfers. None leaves it to the model."""
        return self.image_size or (classifier_side if self.crop else None)


class StableDiffusionSettings(FitSettings):
    kind: Literal["stable_diffusion"]
    pretrained: str = "CompVis/stable-diffusion-v1-4"
    image_size: int = Field(256, ge=8, multiple_of=8)
    steps: int = Field(12_000, ge=1)
    lora_rank: int | None = Field(None, ge=1)


DenoiserSettings = Annotated[ExactSettings | DDPMSettings | StableDiffusionSettings, Field(discriminator="kind")]


class FitSpec(Settings):
    denoiser: DenoiserSettings
    weights: str | None = None
    """A checksum of the pretrained model that it starts from."""
    envs: list[int]
    seed: int
    precision: Precision
