"""Convolution and pooling."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hostler import nn
from tests.table.case import Arg, Case
from tests.table.nn import FLOATS, small


def windows(x, size, stride, padding=(0, 0), dilation=1, fill=0):
    """[..., position, place in the window], over the last axis."""
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [padding], constant_values=fill)
    return sliding_window_view(padded, (size - 1) * dilation + 1, -1)[..., ::stride, ::dilation]


def grouped_conv(x, w):
    patches = windows(x, 2, 2, (2, 1), 2)
    halves = [np.einsum("ncpk,ock->nop", patches[:, g : g + 2], w[g : g + 2]) for g in (0, 2)]
    return np.concatenate(halves, 1)


def overlapping_maxima(x):
    patches = windows(x, 3, 2, (1, 1), fill=-np.inf)
    return patches.max(-1), patches.argmax(-1) + 2 * np.arange(patches.shape[2]) - 1


CASES = [
    Case(
        "conv_in_groups",
        lambda x, w: nn.conv(x, w, 2, [(2, 1)], 2, groups=2),
        grouped_conv,
        small("n,4,5", "4,2,2"),
        FLOATS,
    ),
    Case(
        "conv_over_a_symbolic_length",
        lambda x, w: nn.conv(x, w, 2, 1),
        lambda x, w: np.einsum("ncpk,ock->nop", windows(x, 3, 2, (1, 1)), w),
        small("2,2,n", "3,2,3"),
        smallest=1,
    ),
    Case(
        "max_pool_overlapping",
        lambda x: nn.max_pool(x, 3, 2, 1, return_indices=True),
        overlapping_maxima,
        [Arg("2,2,n")],
        smallest=1,
    ),
    Case(
        "max_pool_in_tiles",
        lambda x: (nn.max_pool(x, 2), nn.max_pool(x, (4, 3))),
        lambda x: (
            x[..., :4].reshape(len(x), 2, 2, 2, 2, 2).max((3, 5)),
            x[..., :3].max((2, 3), keepdims=True),
        ),
        [Arg("n,2,4,5")],
        FLOATS,
    ),
    Case(
        "avg_pool",
        lambda x: (nn.avg_pool(x, 2, 1, 1, dilation=2), nn.avg_pool(x, 2)),
        lambda x: (windows(x, 2, 1, (1, 1), 2).sum(-1) / 2, windows(x, 2, 2).sum(-1) / 2),
        [Arg("n,2,5")],
        FLOATS,
    ),
    Case(
        "avg_pool_in_ceil_mode",
        lambda x: nn.avg_pool(x, 2, ceil_mode=True),
        lambda x: np.nanmean(windows(x, 2, 2, (0, 1), fill=np.nan), -1),
        [Arg("2,2,n")],
        smallest=1,
    ),
]
