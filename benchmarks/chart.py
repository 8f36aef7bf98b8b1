"""Draws the benchmarks."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

LIBRARIES = {"tfra": ("TFRA", "#9aa0a6"), "ours": ("dynamic-embedding", "#1a73e8")}


def draw_steps(figures: dict[tuple[str, int], dict[str, dict[str, float]]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    places = np.arange(len(figures))
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, phase in zip(panels, ("warm", "growing"), strict=True):
        for shift, (library, (label, colour)) in zip((-0.2, 0.2), LIBRARIES.items(), strict=True):
            times = [case[library][phase] for case in figures.values()]
            axes.bar_label(
                axes.barh(places + shift, times, 0.4, label=label, color=colour), fmt=" %.0f"
            )
        axes.set(title=f"{phase.capitalize()} step", xlabel="milliseconds (less is better)")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
    panels[0].set_yticks(
        places, [f"{name}, {ranks} rank{'s' * (ranks > 1)}" for name, ranks in figures]
    )
    panels[0].invert_yaxis()
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.savefig(path, dpi=100)


def draw_groups(
    curves: dict[str, list[dict[str, float]]], drift: dict[str, list[float]], path: Path
) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    quality, distance = figure.subplots(1, 2)
    for number, (name, points) in enumerate(curves.items()):
        style = {"color": f"C{number}", "marker": "."}
        quality.plot(*([p[n] for p in points] for n in ("steps", "rmse")), label=name, **style)
        if name in drift:
            distance.semilogy(np.arange(len(drift[name])) + 1, drift[name], **style)
    quality.set(title="MovieLens (data: GroupLens)", xlabel="step", ylabel="test RMSE")
    quality.set_ylim(top=0.96)
    distance.set(
        title="Groups with unlike data", xlabel="round", ylabel="distance from the optimum"
    )
    distance.locator_params("x", integer=True)
    quality.legend(frameon=False)
    figure.savefig(path, dpi=100)
