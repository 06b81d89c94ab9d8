"""A drop-in convolution that does less arithmetic for large kernels."""

from capsule_zoo.convolution.layer import FastConv2d as FastConv2d
