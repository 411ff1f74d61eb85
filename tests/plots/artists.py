"""Extraction of the drawn data from Matplotlib artists."""

import numpy as np
from matplotlib.collections import PolyCollection


def get_fills(ax):
    return [artist for artist in ax.collections if isinstance(artist, PolyCollection)]


def get_stack_heights(ax):
    """Return the (bins, K) thickness of each layer of a stacked step chart."""
    layers = []
    for fill in get_fills(ax):
        corners = fill.get_paths()[0].vertices
        start, end = corners[:-1], corners[1:]
        is_bottom, is_top = end[:, 0] > start[:, 0], end[:, 0] < start[:, 0]
        layers.append(start[is_top, 1][::-1] - start[is_bottom, 1])
    return np.column_stack(layers)


def get_band_bounds(fill):
    """Return the (2, points) lower and upper bounds of a `fill_between`."""
    x, y = fill.get_paths()[0].vertices.T
    return np.array([[y[x == point].min(), y[x == point].max()] for point in np.unique(x)]).T


def get_bar_heights(ax):
    """Return the (K, points) length of each segment of a chart of stacked vertical lines."""
    return [np.diff(lines.get_segments(), axis=1)[:, 0, 1] for lines in ax.collections]


def find_by_label(artists, label):
    (match,) = (artist for artist in artists if artist.get_label() == label)
    return match


def get_rendered_strings(texts):
    """Return the characters that Matplotlib will draw, and assert that none is mathtext."""
    pairs = [text._preprocess_math(text.get_text()) for text in texts]
    assert not any(is_math for _, is_math in pairs)
    return [string for string, _ in pairs]
