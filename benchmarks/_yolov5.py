"""A network with the layers of YOLOv5s, SiLU included, and random weights."""

import numpy as np
import torch
from torch import nn


def _conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=None), nn.SiLU())


class _CrossStage(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.main, self.side = _conv(inputs, half), _conv(inputs, half)
        pairs = (nn.Sequential(_conv(half, half), _conv(half, half, 3)) for _ in range(depth))
        self.blocks, self.mix = nn.ModuleList(pairs), _conv(outputs, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.main(x)
        for block in self.blocks:
            y = y + block(y) if self.residual else block(y)
        return self.mix(torch.cat([y, self.side(x)], 1))


class _Pyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow, self.mix = _conv(width, width // 2), _conv(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [self.narrow(x)]
        for _ in range(3):
            levels.append(nn.functional.max_pool2d(levels[-1], 5, 1, 2))
        return self.mix(torch.cat(levels, 1))


def _stage(width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(_conv(width // 2, width, 3, 2), _CrossStage(width, width, depth, True))


class YoloV5s(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_8 = nn.Sequential(_conv(3, 32, 6, 2), _stage(64, 1), _stage(128, 2))
        self.to_16 = _stage(256, 3)
        self.to_32 = nn.Sequential(_stage(512, 1), _Pyramid(512), _conv(512, 256))
        self.up_16 = nn.Sequential(_CrossStage(512, 256), _conv(256, 128))
        self.up_8, self.enlarge = _CrossStage(256, 128), nn.Upsample(scale_factor=2)
        self.halve_8, self.down_16 = _conv(128, 128, 3, 2), _CrossStage(256, 256)
        self.halve_16, self.down_32 = _conv(256, 256, 3, 2), _CrossStage(512, 512)
        self.heads = nn.ModuleList(nn.Conv2d(width, 255, 1) for width in (128, 256, 512))

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        fine = self.to_8(x)
        middle = self.to_16(fine)
        coarse = self.to_32(middle)
        middle = self.up_16(torch.cat([self.enlarge(coarse), middle], 1))
        fine = self.up_8(torch.cat([self.enlarge(middle), fine], 1))
        middle = self.down_16(torch.cat([self.halve_8(fine), middle], 1))
        coarse = self.down_32(torch.cat([self.halve_16(middle), coarse], 1))
        return [head(y) for head, y in zip(self.heads, (fine, middle, coarse), strict=True)]


def yolov5s(pictures: np.ndarray) -> nn.Module:
    """With batch norms that have adapted to the pictures, as in training."""
    torch.manual_seed(0)
    network = YoloV5s()
    with torch.no_grad():
        network(torch.from_numpy(pictures))
    return network.eval()
