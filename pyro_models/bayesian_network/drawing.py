"""A picture of a network in layers, with the marginal of each variable as bars."""

import io
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_models.bayesian_network.evidence import case_codes, variable_numbers
from pyro_models.bayesian_network.variables import NetworkError

try:
    from matplotlib.figure import Figure
    from matplotlib.patches import FancyArrowPatch, Rectangle
except ImportError as error:
    raise ImportError("Drawing a network needs matplotlib: pip install matplotlib") from error

if TYPE_CHECKING:
    from pyro_models.bayesian_network.network import BayesianNetwork

_MOST_VARIABLES, _MOST_STATES = 150, 12
_WIDTH, _LINE, _GAP = 1.9, 0.17, 0.5  # inches


class _Picture(Figure):
    def _repr_png_(self) -> bytes:
        """Jupyter shows a plain figure only once pyplot has chosen a backend."""
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def draw(network: "BayesianNetwork", path: Any, evidence: Any, do: Any, variables: Any) -> Figure:
    """See ``BayesianNetwork.draw``."""
    layout = network.layout
    names = [layout.names[n] for n in sorted(variable_numbers(layout, variables))]
    if not 0 < len(names) <= _MOST_VARIABLES:
        raise NetworkError(
            f"A picture holds 1 to {_MOST_VARIABLES} variables, not {len(names)}. Choose some "
            "with variables=[...]."
        )
    marks = {layout.names[n]: ("observed", "#f0b95e") for n in case_codes(layout, evidence)}
    marks |= {layout.names[n]: ("do", "#e8938a") for n in case_codes(layout, do)}
    marginals = network.query(names, evidence, do)
    cut = {layout.names[n] for n in case_codes(layout, do)}
    parents = {n: [p for p in network[n].parents if p in marginals and n not in cut] for n in names}
    titles = {n: _lines(n, 24, 4) + ([f"({marks[n][0]})"] if n in marks else []) for n in names}
    bars = {name: _bars(marginals[name]) for name in names}
    heights = {name: _LINE * (len(titles[name]) + len(bars[name]) + 0.4) for name in names}
    layers, corners, top = _layers(parents), {}, _GAP / 2
    width = max(map(len, layers)) * (_WIDTH + _GAP)
    bands = []
    for layer in layers:
        for i, name in enumerate(layer):
            corners[name] = (i + 0.5) * width / len(layer) - _WIDTH / 2, top
        top += max(heights[name] for name in layer) + _GAP
        bands.append((layer, corners[layer[0]][1], top - _GAP))
    figure = _Picture(figsize=(width, top - _GAP / 2))
    axis = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(top - _GAP / 2, 0))
    axis.set_axis_off()
    plain: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": 8, "va": "center"}
    for name, (x, y) in corners.items():
        colour = marks[name][1] if name in marks else "#9ec5e8"
        axis.add_patch(Rectangle((x, y), _WIDTH, heights[name], fc="white", ec="0.3", zorder=2))
        for parent in parents[name]:
            start = corners[parent][0] + _WIDTH / 2, corners[parent][1] + heights[parent]
            end = x + _WIDTH / 2 + 0.6 * np.tanh((corners[parent][0] - x) / 4), y
            points = [start]
            for layer, low, high in bands:
                if start[1] < low < y:  # pass between the boxes of each layer on the way
                    aim = np.interp(low, [start[1], y], [start[0], end[0]])
                    sides = np.add.outer([corners[n][0] for n in layer], [-0.15, _WIDTH + 0.15])
                    lane = sides.flat[np.abs(sides - aim).argmin()]
                    points += [(lane, low - 0.05), (lane, high + 0.05)]
            style: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 12, "color": "0.4"}
            axis.plot(*zip(*points, strict=True), color="0.4", linewidth=1, zorder=1)
            axis.add_patch(FancyArrowPatch(points[-1], end, shrinkA=0, **style))
        for line in titles[name]:
            y += _LINE
            axis.text(x + _WIDTH / 2, y - 0.06, line, ha="center", weight="bold", **plain)
        for state, probability in bars[name]:
            y += _LINE
            size = (_WIDTH - 0.08) * probability, 0.8 * _LINE
            axis.add_patch(Rectangle((x + 0.04, y - 0.13), *size, fc=colour, zorder=2))
            axis.text(x + 0.06, y - 0.06, state, **plain)
            axis.text(x + _WIDTH - 0.06, y - 0.06, f"{probability:.3g}", ha="right", **plain)
    if path is not None:
        figure.savefig(path)
    return figure


def _lines(text: str, width: int, most: int) -> list[str]:
    """Control characters become escapes, as SVG cannot hold them."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    lines = textwrap.wrap(text, width) or [""]
    return lines if len(lines) <= most else [*lines[: most - 1], lines[most - 1] + "…"]


def _bars(marginal: dict[str, float]) -> list[tuple[str, float]]:
    shown = set(sorted(marginal, key=lambda state: -marginal[state])[:_MOST_STATES])
    bars = [(_lines(state, 18, 1)[0], p) for state, p in marginal.items() if state in shown]
    rest = [p for state, p in marginal.items() if state not in shown]
    return [*bars, (f"({len(rest)} more)", sum(rest))] if rest else bars


def _layers(parents: dict[str, list[str]]) -> list[list[str]]:
    """Layers by longest path, each ordered by its neighbours' mean place to cut crossings."""
    depth: dict[str, int] = {}
    children: dict[str, list[str]] = {name: [] for name in parents}
    for name, above in parents.items():
        depth[name] = 1 + max((depth[parent] for parent in above), default=-1)
        for parent in above:
            children[parent].append(name)
    for name in reversed(parents):
        depth[name] = min((depth[child] - 1 for child in children[name]), default=depth[name])
    layers = [[n for n in parents if depth[n] == d] for d in sorted(set(depth.values()))]
    place = {name: (i + 0.5) / len(layer) for layer in layers for i, name in enumerate(layer)}
    for near, sweep in [(children, layers[::-1]), (parents, layers)] * 8:
        for layer in sweep:
            layer.sort(
                key={n: np.mean([place[o] for o in near[n] or [n]]) for n in layer}.__getitem__
            )
            place |= {name: (i + 0.5) / len(layer) for i, name in enumerate(layer)}
    return layers
