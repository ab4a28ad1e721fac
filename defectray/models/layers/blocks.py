"""Convolutional building blocks."""

from torch import nn


def build_conv_block(input_channels: int, output_channels: int, batch_norm: bool = True) -> nn.Sequential:
    convolution = nn.Conv2d(input_channels, output_channels, 3, padding=1, bias=not batch_norm)
    if batch_norm:
        return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU(inplace=True))
    # Without normalization, the default initialization makes activations vanish in a deep stack.
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
    return nn.Sequential(convolution, nn.ReLU(inplace=True))
