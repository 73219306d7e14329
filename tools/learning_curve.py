"""Draws the README's picture from quick-start runs: `python -m tools.learning_curve RUN_DIR ...`."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from rlcore.config.load import load_recipe
from rlcore.run.log import read_metrics

PICTURE = Path(__file__).parents[1] / "docs/images/quickstart.png"
_PANELS = {"rollout/reward": "Reward of each step's samples", "eval/heldout/accuracy": "Held-out accuracy"}


def main(runs: list[Path]) -> None:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(1, 2, sharey=True), _PANELS.items(), strict=True):
        for run in runs:
            rows = [row for row in read_metrics(run).rows if metric in row]
            seed = load_recipe(str(run / "recipe.yaml")).train.seed
            axes.plot([row["step"] for row in rows], [row[metric] for row in rows], ".-", label=f"seed {seed}")
        axes.set(title=title, xlabel="step", ylim=(0, 1.04))
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
