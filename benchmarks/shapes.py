"""The parameter shapes that the speed tables step."""

from __future__ import annotations

import math

Shapes = list[tuple[int, ...]]

WIDTH = 1280  # GPT-2 Large's. A power of two would flatter us: all its blocks are whole.
GPT2_WIDTH, GPT2_VOCABULARY, GPT2_CONTEXT = 768, 50257, 1024


def size(shapes: Shapes) -> int:
    """Returns the number of values in all the leaves."""
    return sum(map(math.prod, shapes))


def _matrices(width: int) -> Shapes:
    return [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]


def layers(millions: float) -> int:
    """Returns the depth of a transformer with at least this many million parameters."""
    return math.ceil(millions * 1e6 / size(_matrices(WIDTH)))


def transformer(millions: float) -> Shapes:
    """The main table's shapes: whole layers, with at least this many million parameters."""
    return [*_matrices(WIDTH), (WIDTH,), (WIDTH,), (4 * WIDTH,)] * layers(millions)


def gpt2(depth: int = 12) -> Shapes:
    """GPT-2's leaves: 148 of them, with 124,439,808 values, at its own depth."""
    matrices, norm = _matrices(GPT2_WIDTH), [(GPT2_WIDTH,)] * 2
    layer = matrices + [shape[1:] for shape in matrices] + 2 * norm
    return [(GPT2_VOCABULARY, GPT2_WIDTH), (GPT2_CONTEXT, GPT2_WIDTH), *norm, *layer * depth]


def of_width(width: int, millions: float) -> Shapes:
    """Four matrices with rows of this length, and about this many million values in all."""
    return [(math.ceil(millions * 1e6 / width / 4), width)] * 4


def resnet50() -> Shapes:
    """ResNet-50's 161 leaves, with 25,557,032 values, in Flax's order of axes."""

    def convolution(side: int, inputs: int, outputs: int) -> Shapes:
        return [(side, side, inputs, outputs), (outputs,), (outputs,)]

    shapes, channels = convolution(7, 3, 64), 64
    for narrow, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        shapes += convolution(1, channels, 4 * narrow)  # The first block's shortcut.
        for _ in range(blocks):
            shapes += convolution(1, channels, narrow) + convolution(3, narrow, narrow)
            channels = 4 * narrow
            shapes += convolution(1, narrow, channels)
    return [*shapes, (channels, 1000), (1000,)]
