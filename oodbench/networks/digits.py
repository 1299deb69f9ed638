"""The customary network of the Digits benchmark."""

from torch import nn

from oodbench.core.errors import UserError

_WIDTHS = (64, 128)
_HIDDEN = 1024


class DigitsCNN(nn.Sequential):
    """Volpi et al., Generalizing to Unseen Domains via Adversarial Data Augmentation, NeurIPS 2018."""

    def __init__(self, channels: int, image_size: int = 32) -> None:
        side = ((image_size - 4) // 2 - 4) // 2
        if side < 1:
            raise UserError(f"digits_cnn needs images of 16 pixels or more, not {image_size}")
        super().__init__(
            _convolution(channels, _WIDTHS[0]),
            _convolution(*_WIDTHS),
            nn.Sequential(nn.Flatten(), nn.Linear(_WIDTHS[1] * side**2, _HIDDEN), nn.ReLU(inplace=True)),
            nn.Sequential(nn.Linear(_HIDDEN, _HIDDEN), nn.ReLU(inplace=True)),
        )
        self.num_features = _HIDDEN
        self.feature_info = [{"module": str(stage), "num_chs": width} for stage, width in enumerate(_WIDTHS)]


def _convolution(inputs: int, outputs: int) -> nn.Module:
    # Pooling before the ReLU gives the same values, for a quarter of its work.
    return nn.Sequential(nn.Conv2d(inputs, outputs, 5), nn.MaxPool2d(2), nn.ReLU())
