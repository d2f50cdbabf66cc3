"""Draws the report's charts, and renders them as inline SVG or as image files.

Series differ in marker, fill or hatching, so that no chart depends on colour alone.
"""

from collections.abc import Callable, Mapping, Sequence
from io import StringIO
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from corrsteer.evaluation.answers import TEST
from corrsteer.methods.base import FittingMethod, load_methods
from corrsteer.registry.studies import ExperimentRow

BLUE, RED, GREY = "#1457a6", "#b3401a", "#5b6470"
KEPT, DRIFT = "kept", "drift"
KEPT_LABEL = "first tokens kept on general prompts"
# A function that draws on its first argument, an `Axes`.
Chart = Callable[..., None]
STYLE = {
    # Narrow enough that the labels can be read on a phone.
    "figure.figsize": (4.6, 3.3),
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa1ab",
    "grid.color": "#e8eaee",
    "legend.frameon": False,
    "legend.columnspacing": 1.0,
    "legend.handletextpad": 0.4,
    "savefig.dpi": 160,
    "svg.fonttype": "none",
    "text.parse_math": False,  # A $ in a user's label is literal text.
}


def draw_arms(axes: Axes, rows: Sequence[ExperimentRow]) -> None:
    for index, row in enumerate(rows):
        colour = BLUE if row["is_pack"] else GREY
        axes.plot([row["low"], row["high"]], [index] * 2, color=colour)
        axes.plot(row["steered"], index, "o", mec=colour, mfc=colour if row["is_pack"] else "white")
    axes.axvline(rows[0]["unsteered"], color="black", linestyle=":", label="unsteered")
    axes.set(xlim=(-0.02, 1.02), xlabel="right on the test split")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _label_rows(axes, rows)


def draw_answer_changes(axes: Axes, rows: Sequence[ExperimentRow]) -> None:
    indices = range(len(rows))
    broken, fixed = ([row[key] for row in rows] for key in ("broken", "fixed"))
    # Strictly negative: `bar_label` would put the label of a zero bar on the right.
    lengths = [min(-count, -1e-9) for count in broken]
    left = axes.barh(indices, lengths, 0.6, fc="white", ec=RED, hatch="////", label="broken")
    right = axes.barh(indices, fixed, 0.6, color=BLUE, label="fixed")
    for bars, counts in ((left, broken), (right, fixed)):
        axes.bar_label(bars, [f"{round(count, 1):g}" for count in counts], padding=3)
    margin = 0.2 * max(1, max(broken) + max(fixed))
    axes.set(xlim=(-max(broken) - margin, max(fixed) + margin), xlabel="answers")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda count, _: f"{abs(count):g}"))
    _label_rows(axes, rows)


def draw_correlations(
    axes: Axes, variants: Mapping[str, pd.DataFrame], strongest: pd.DataFrame | None
) -> None:
    """Plot r by layer. Each variant is an SVG group that the page's radio buttons toggle."""
    axes.axhline(0, color=GREY, linewidth=0.8)
    if strongest is not None:
        axes.plot(strongest["layer"], strongest["r"], "k_:", label="the layer's highest r")
    for variant, rows in variants.items():
        axes.plot(rows["layer"], rows["r"], "o", color=BLUE, alpha=0.7, gid=f"points-{variant}")
    axes.add_line(Line2D([], [], color=BLUE, marker="o", linestyle="", label="a chosen feature"))
    axes.set(xlabel="layer", ylabel="r with a right answer")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def draw_scales(axes: Axes, rows: Sequence[ExperimentRow]) -> None:
    start = dict.fromkeys(("steered", "low", "high"), rows[0]["unsteered"])
    curve = pd.DataFrame([start | {"scale": 0, KEPT: 1}, *rows])
    axes.fill_between(curve["scale"], curve["low"], curve["high"], color=BLUE, alpha=0.15, lw=0)
    axes.plot(curve["scale"], curve["steered"], "o-", color=BLUE, label="right")
    axes.plot(curve["scale"], curve[KEPT], "s--", color=GREY, mfc="white", label="kept")
    axes.axvline(1, color="black", linestyle=":", label="as judged")
    axes.set(ylim=(-0.03, 1.03), xticks=curve["scale"], xlabel="scale")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def draw_trials(axes: Axes, table: pd.DataFrame) -> None:
    for variant, rows in table.groupby("variant", sort=False):
        # A stored run can have a variant that this installation does not.
        marker = load_methods().get(str(variant), FittingMethod).marker
        colour = BLUE if rows["chosen"].any() else GREY
        axes.plot(rows[KEPT], rows["score"], marker, color=colour, alpha=0.8, label=variant)
    chosen = table[table["chosen"]]
    _highlight_points(axes, list(chosen[KEPT]), list(chosen["score"]), "chosen")
    _format_percent_axes(axes, KEPT_LABEL, "right on validation")


def compute_sweep_costs(rows: Sequence[ExperimentRow]) -> dict[str, dict[float, float]]:
    """Return the x values of the sweep charts, by scale: each guard's score, and drift."""
    costs: dict[str, dict[float, float]] = {}
    for row in rows:
        if row["benchmark"] != TEST:
            costs.setdefault(f"guard {row['benchmark']}", {})[row["scale"]] = row["steered"]
        elif KEPT in row:
            costs.setdefault(DRIFT, {})[row["scale"]] = row[KEPT]
    return costs


def draw_sweep(
    axes: Axes, rows: Sequence[ExperimentRow], name: str, cost: Mapping[float, float]
) -> None:
    test_rows = [row for row in rows if row["benchmark"] == TEST and row["scale"] in cost]
    points = {
        row["scale"]: (cost[row["scale"]], row["steered"])
        for row in sorted(test_rows, key=lambda row: row["scale"])
    }
    axes.plot(*zip(*points.values(), strict=True), "o-", color=BLUE, lw=0.8, label="a scale")
    for point in dict.fromkeys(points.values()):
        names = ", ".join(f"{scale:g}" for scale in points if points[scale] == point)
        axes.annotate(names, point, (0, 10), textcoords="offset points", ha="center")
    front = [points[row["scale"]] for row in test_rows if row.get("pareto")]
    _highlight_points(axes, [x for x, _ in front], [y for _, y in front], "on the Pareto front")
    x_label = KEPT_LABEL if name == DRIFT else f"right on {name}"
    _format_percent_axes(axes, x_label, "right on the test split")


def _label_rows(axes: Axes, rows: Sequence[ExperimentRow]) -> None:
    axes.set_yticks(range(len(rows)), [row["name"].replace(", ", ",\n") for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(False, axis="y")


def _highlight_points(axes: Axes, x: Sequence[float], y: Sequence[float], label: str) -> None:
    axes.plot(x, y, "o", ms=13, mfc="none", mec="black", label=label, gid="ringed")


def _format_percent_axes(axes: Axes, x: str, y: str) -> None:
    axes.set(xlabel=x, ylabel=y)
    axes.margins(0.08, 0.15)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(100 * value, 1):g}%"))


def render_svg(chart: Chart, *data: Any) -> Markup:
    text = StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    _render_chart(chart, data, text, format="svg", metadata=no_metadata)
    # Matplotlib has escaped the labels.
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def save_chart(path: Path, chart: Chart, *data: Any) -> None:
    _render_chart(chart, data, path)


def _render_chart(
    chart: Chart, data: tuple[Any, ...], target: Path | StringIO, **options: Any
) -> None:
    # `after_reset` makes the result independent of a user's matplotlibrc.
    with style.context(STYLE, after_reset=True):
        figure = Figure()
        chart(figure.subplots(), *data)
        figure.legend(loc="outside upper right", ncols=5)
        figure.savefig(target, **options)
