"""Real networks as ONNX files, built with plain PyTorch, and crops of real photographs."""

import importlib.util
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from _timing import CORPUS
from PIL import Image
from torch import nn

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SCIKIT_IMAGE = (
    "astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png camera.png coins.png "
    "brick.png grass.png hubble_deep_field.jpg"
)


class _Block(nn.Module):
    """A residual block, with the parameter names of timm's checkpoints."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.depth = len(shapes)
        for number, (before, after, kernel, step) in enumerate(shapes, 1):
            conv = nn.Conv2d(before, after, kernel, step, kernel // 2, bias=False)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(after))
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != self.outputs:
            self.downsample.append(nn.Conv2d(inputs, self.outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(self.outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            y = y.relu() if number < self.depth else y
        return (y + self.downsample(x)).relu()


class ResNet(nn.Module):
    def __init__(self, depths: Sequence[int], bottleneck: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        channels = 64
        for stage, depth in enumerate(depths):
            blocks = nn.Sequential()
            for number in range(depth):
                stride = 2 if stage and not number else 1
                blocks.append(_Block(channels, 64 << stage, stride, bottleneck))
                channels = blocks[-1].outputs
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(channels, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def resnet(name: str) -> nn.Module:
    """timm's `resnet18` or `resnet50` with its a1_in1k weights (Ross Wightman, Apache 2.0)."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    network = ResNet((2, 2, 2, 2), False) if name == "resnet18" else ResNet((3, 4, 6, 3), True)
    network.load_state_dict(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))
    return network.eval()


class _InvertedBlock(nn.Module):
    """MobileNetV2's block, with the parameter names of timm's checkpoints."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, growth: int) -> None:
        super().__init__()
        wide = inputs * growth
        convs = {"conv_pw": nn.Conv2d(inputs, wide, 1, bias=False)} if growth > 1 else {}
        convs["conv_dw"] = nn.Conv2d(wide, wide, kernel, stride, kernel // 2, 1, wide, False)
        convs["conv_pwl" if growth > 1 else "conv_pw"] = nn.Conv2d(wide, outputs, 1, bias=False)
        for number, (name, conv) in enumerate(convs.items(), 1):
            self.add_module(name, conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(conv.out_channels))
            if number < len(convs):
                self.add_module(f"act{number}", nn.ReLU6())
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for part in self.children():
            y = part(y)
        return x + y if self.residual else y


def efficientnet_lite0() -> nn.Module:
    """timm's, with its ra_in1k weights (Ross Wightman, Apache 2.0)."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    stages = [(16, 3, 1, 1), (24, 3, 2, 2), (40, 5, 2, 2), (80, 3, 2, 3), (112, 5, 1, 3)]
    stages += [(192, 5, 2, 4), (320, 3, 1, 1)]
    blocks, channels = nn.Sequential(), 32
    for width, kernel, stride, depth in stages:
        growth = 6 if len(blocks) else 1
        later = (_InvertedBlock(width, width, kernel, 1, growth) for _ in range(depth - 1))
        blocks.append(
            nn.Sequential(_InvertedBlock(channels, width, kernel, stride, growth), *later)
        )
        channels = width
    parts = OrderedDict(
        conv_stem=nn.Conv2d(3, 32, 3, 2, 1, bias=False),
        bn1=nn.BatchNorm2d(32),
        act1=nn.ReLU6(),
        blocks=blocks,
        conv_head=nn.Conv2d(channels, 1280, 1, bias=False),
        bn2=nn.BatchNorm2d(1280),
        act2=nn.ReLU6(),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        classifier=nn.Linear(1280, 1000),
    )
    network = nn.Sequential(parts)
    path = hf_hub_download("timm/efficientnet_lite0.ra_in1k", "model.safetensors")
    network.load_state_dict(load_file(path))
    return network.eval()


def _darknet(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=None), nn.LeakyReLU(0.1))


class TinyYolo(nn.Module):
    """The layers of Tiny YOLOv3."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_darknet(3, 16, 3))
        for width in (32, 64, 128, 256):
            self.fine.extend([nn.MaxPool2d(2), _darknet(width // 2, width, 3)])
        self.coarse = nn.Sequential(
            nn.MaxPool2d(2),
            _darknet(256, 512, 3),
            nn.ConstantPad2d((0, 1, 0, 1), -torch.inf),
            nn.MaxPool2d(2, 1),
            _darknet(512, 1024, 3),
            _darknet(1024, 256, 1),
        )
        self.large = nn.Sequential(_darknet(256, 512, 3), nn.Conv2d(512, 255, 1))
        self.up = nn.Sequential(_darknet(256, 128, 1), nn.Upsample(scale_factor=2))
        self.small = nn.Sequential(_darknet(384, 256, 3), nn.Conv2d(256, 255, 1))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        fine = self.fine(x)
        coarse = self.coarse(fine)
        return self.large(coarse), self.small(torch.cat([self.up(coarse), fine], 1))


def tiny_yolo(pictures: np.ndarray) -> nn.Module:
    """Random weights, with batch norms that have adapted to the pictures as in training."""
    torch.manual_seed(0)
    network = TinyYolo()
    with torch.no_grad():
        network(torch.from_numpy(pictures))
    return network.eval()


def export(network: nn.Module, size: int, path: Path) -> Path:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = (torch.zeros(1, 3, size, size),)
        torch.onnx.export(network, example, path, input_names=["image"], dynamo=False)
    return path


def photographs(folders: Sequence[Path] = ()) -> list[Path]:
    """Those in `folders`, in the corpus, and among scikit-image's and scikit-learn's samples."""
    paths = [path for suffix in ("jpg", "bmp") for path in sorted(CORPUS.glob(f"*/*.{suffix}"))]
    if found := importlib.util.find_spec("skimage"):
        paths += [Path(found.origin).parent / "data" / name for name in _SCIKIT_IMAGE.split()]
    if found := importlib.util.find_spec("sklearn"):
        paths += sorted(Path(found.origin).parent.glob("datasets/images/*.jpg"))
    paths += [path for folder in folders for path in sorted(folder.rglob("*.jpg"))]
    return [path for path in paths if path.exists()]


def crops(paths: Sequence[Path], count: int, size: int, seed: int) -> np.ndarray:
    """(count, size, size, 3) bytes: squares of 35 to 100% of a photograph's side, some mirrored."""
    random = np.random.default_rng(seed)
    pictures = [Image.open(path) for path in paths]
    for picture in pictures:
        picture.thumbnail((1280, 1280))
    results = []
    for number in range(count):
        picture = pictures[number % len(pictures)].convert("RGB")
        side = random.uniform(0.35, 1) * min(picture.size)
        left, top = (random.uniform(0, length - side) for length in picture.size)
        crop = picture.resize((size, size), Image.BILINEAR, (left, top, left + side, top + side))
        results.append(np.asarray(crop)[:, :: random.choice((1, -1))])
    return np.stack(results)
