"""Draws which values each norm takes one statistic from: python docs/figures/norm_axes.py"""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

# Indices into a block of (example, channel, position).
PANELS: dict[str, Any] = {
    "Batch norm\none channel, all examples": np.s_[:, 0],
    "Layer and RMS norm\none example": np.s_[0],
    "Instance norm\none channel of one example": np.s_[0, 0],
    "Group norm\na group of channels of one example": np.s_[0, :3],
}
EXAMPLES, CHANNELS, POSITIONS = 4, 6, 5


def main() -> None:
    figure = plt.figure(figsize=(12, 3.3))
    for index, (title, shared) in enumerate(PANELS.items()):
        colors = np.full((EXAMPLES, CHANNELS, POSITIONS), "#f0f0f0")
        colors[shared] = "#2b7bba"
        axes: Any = figure.add_axes((index / 4, 0.02, 0.25, 0.84), projection="3d")
        block = np.ones(colors.shape, bool)
        axes.voxels(block, facecolors=colors, edgecolors="#555", linewidth=0.4, shade=False)
        axes.view_init(elev=20, azim=-135)
        axes.set_box_aspect(colors.shape)
        axes.set_axis_off()
        axes.set_title(title, fontsize=11, pad=0)
        axes.text(EXAMPLES / 2, -1.2, -0.5, "N", ha="center", va="center")
        axes.text(-1.2, CHANNELS / 2, -0.5, "C", ha="center", va="center")
        axes.text(-0.6, CHANNELS + 0.6, POSITIONS / 2, "H, W", ha="center")
    figure.savefig(Path(__file__).with_name("norm-axes.png"), dpi=110, facecolor="white")


if __name__ == "__main__":
    main()
