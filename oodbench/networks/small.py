"""The small CNNs for sprites and digits. Like timm's models, they list their stages in `feature_info`."""

from itertools import pairwise

from torch import Tensor, nn


class _StagedCNN(nn.Sequential):
    def __init__(self, stages: list[nn.Module], widths: tuple[int, ...]) -> None:
        super().__init__(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.num_features = widths[-1]
        self.feature_info = [{"module": str(stage), "num_chs": width} for stage, width in enumerate(widths)]


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.reduce = _conv_bn_relu(inputs, outputs)
        self.conv = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        return (self.bn(self.conv(x)) + x).relu()


def _conv_bn_relu(inputs: int, outputs: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def cnn7(channels: int) -> nn.Module:
    """The DSI paper's seven convolutions with BatchNorm, ReLU and shortcuts. It gives no widths."""
    widths = (16, 32, 64, 64)
    blocks = [_Residual(inputs, outputs) for inputs, outputs in pairwise(widths)]
    return _StagedCNN([_conv_bn_relu(channels, widths[0]), *blocks], widths)


def mnist_cnn(channels: int) -> nn.Module:
    """DomainBed's network for 28 x 28 images."""
    widths = (64, 128, 128, 128)
    stages: list[nn.Module] = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU(inplace=True), nn.GroupNorm(8, outputs))
        for inputs, outputs, stride in zip((channels, *widths), widths, (1, 2, 1, 1), strict=False)
    ]
    return _StagedCNN(stages, widths)
