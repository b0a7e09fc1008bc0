"""A convolution as a product: its weights as rows, and its inputs as patches."""

from typing import Any

import torch
from torch import Tensor, nn

from ._bridge import call, floats
from ._native import Device

Shape = tuple[int, list[list[int]]]


def as_rows(weight: Tensor) -> Tensor:
    """Input channels run fastest, as sparse tensor cores need."""
    return weight.permute(0, 2, 3, 1).flatten(1)


def from_rows(rows: Tensor, weight: Tensor) -> Tensor:
    return rows.reshape(len(weight), *weight.shape[2:], -1).permute(0, 3, 1, 2)


def prepare(layer: nn.Conv2d, images: Tensor) -> tuple[Tensor, Shape]:
    """A row for each image, with any padding that is not zeros, and the shape of one group's input."""
    images, sides = images.reshape(-1, *images.shape[-3:]), layer._reversed_padding_repeated_twice
    if layer.padding_mode != "zeros":
        images, sides = nn.functional.pad(images, sides, layer.padding_mode), [0] * 4
    axes = zip(images.shape[2:], layer.kernel_size, layer.stride, layer.dilation, (sides[2:], sides[:2]), strict=True)
    return images.flatten(1), (layer.in_channels // layer.groups, [[*sizes, *padding] for *sizes, padding in axes])


def _places(shape: Shape) -> list[int]:
    return [
        (pixels + before + after - (taps - 1) * dilation - 1) // stride + 1
        for pixels, taps, stride, dilation, before, after in shape[1]
    ]


class Patches(torch.autograd.Function):
    """im2col, whose backward pass is col2im."""

    @staticmethod
    def forward(context: Any, images: Tensor, shape: Shape) -> Tensor:
        (channels, (down, across)), (height, width) = shape, _places(shape)
        context.shape, context.images = shape, images.shape
        patches = images.new_empty(len(images) * height * width, down[1] * across[1] * channels)
        call(Device.im2col, [floats(images), patches], shape)
        return patches

    @staticmethod
    def backward(context: Any, d_patches: Tensor) -> tuple[Tensor, None]:
        d_images = d_patches.new_empty(context.images)
        call(Device.col2im, [floats(d_patches), d_images], context.shape)
        return d_images, None


def convolve(layer: nn.Conv2d, rows: Tensor, images: Tensor) -> Tensor:
    """What the layer would give with these rows of float32 as its weights."""
    flat, shape = prepare(layer, images.float())
    groups = zip(flat.chunk(layer.groups, 1), rows.chunk(layer.groups), strict=True)
    out = torch.cat([Patches.apply(own, shape) @ weights.T for own, weights in groups], 1)
    out = out if layer.bias is None else out + layer.bias.detach()
    return out.view(*images.shape[:-3], *_places(shape), -1).movedim(-1, -3).contiguous().to(images.dtype)
