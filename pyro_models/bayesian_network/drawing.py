"""A picture of a network in layers, with the marginal of each variable as bars."""

import io
import textwrap
from statistics import fmean
from typing import TYPE_CHECKING, Any

from pyro_models.bayesian_network.evidence import case_codes, variable_numbers
from pyro_models.bayesian_network.variables import NetworkError

try:
    from matplotlib import font_manager, rcParams
    from matplotlib.figure import Figure
    from matplotlib.patches import FancyArrowPatch, Rectangle
except ImportError as error:
    raise ImportError("Drawing a network needs matplotlib: pip install matplotlib") from error

if TYPE_CHECKING:
    from pyro_models.bayesian_network.network import BayesianNetwork

_MOST_VARIABLES, _MOST_STATES = 150, 12
_WIDTH, _LINE, _GAP, _LANE = 1.9, 0.17, 0.7, 0.18  # inches

# A variable, or (variable, depth) for the lane in which its arcs pass through a layer.
Node = str | tuple[str, int]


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
    rows = {n: len(titles[n]) + sum(len(state) for state, _ in bars[n]) for n in names}
    heights = {name: _LINE * (rows[name] + 0.4) for name in names}
    layers, sources = _layers(parents)
    room = {n: _WIDTH + _LANE if n in heights else _LANE for n in sources}
    width = max(sum(room[n] for n in layer) for layer in layers) + _LANE
    centres, tops, bottoms, top = {}, {}, {}, _GAP / 2
    for layer in layers:
        spare, left = (width - sum(room[n] for n in layer)) / len(layer), 0.0
        bottom = top + max(heights[n] for n in layer if isinstance(n, str))
        for node in layer:
            centres[node] = left + (room[node] + spare) / 2
            tops[node], bottoms[node] = top, bottom
            left += room[node] + spare
        top = bottom + _GAP
    figure = _Picture(figsize=(width, top - _GAP / 2))
    axis = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(top - _GAP / 2, 0))
    axis.set_axis_off()
    plain: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": 8, "va": "center"}
    for node, above in sources.items():
        for i, source in enumerate(sorted(above, key=centres.__getitem__)):
            # Arcs bend only between layers, so none runs behind a box. Each has its own way in.
            origin = source if isinstance(source, str) else source[0]
            ink = f"C{names.index(origin)}"
            port = centres[node] + 0.8 * _WIDTH * ((i + 0.5) / len(above) - 0.5)
            stem = 0.2 if isinstance(node, str) else 0.0
            xs = [centres[source], centres[source], port, port]
            ys = [
                tops[source] + 0.05,
                bottoms[source] + 0.1,
                tops[node] - stem,
                tops[node] - stem + 0.05,
            ]
            axis.plot(xs, ys, color=ink, linewidth=1, zorder=1)
            if stem:
                style: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 12, "shrinkA": 0}
                arrow = FancyArrowPatch((port, ys[2]), (port, tops[node]), color=ink, **style)
                axis.add_patch(arrow)
    for name in names:
        x, y = centres[name] - _WIDTH / 2, tops[name]
        colour = marks[name][1] if name in marks else "#9ec5e8"
        axis.add_patch(Rectangle((x, y), _WIDTH, heights[name], fc="white", ec="0.3", zorder=2))
        for line in titles[name]:
            y += _LINE
            axis.text(x + _WIDTH / 2, y - 0.06, line, ha="center", weight="bold", **plain)
        for state, probability in bars[name]:
            y += _LINE
            size = (_WIDTH - 0.08) * probability, (len(state) - 0.2) * _LINE
            axis.add_patch(Rectangle((x + 0.04, y - 0.13), *size, fc=colour, zorder=2))
            for i, line in enumerate(state):
                axis.text(x + 0.06, y - 0.06 + i * _LINE, line, **plain)
            axis.text(x + _WIDTH - 0.06, y - 0.06, f"{probability:.3g}", ha="right", **plain)
            y += (len(state) - 1) * _LINE
    if path is not None:
        figure.savefig(path)
    return figure


def _lines(text: str, width: int, most: int) -> list[str]:
    """Control characters, which SVG cannot hold, and those that no font has become escapes."""
    families = [font_manager.FontProperties(family=[f]) for f in rcParams["font.family"]]
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]
    drawable = {c for c in text if c.isprintable() and any(f.get_char_index(ord(c)) for f in fonts)}
    text = "".join(c if c in drawable else ascii(c)[1:-1] for c in text)
    lines = textwrap.wrap(text, width, break_on_hyphens=False) or [""]
    return lines if len(lines) <= most else [*lines[: most - 1], lines[most - 1] + "…"]


def _bars(marginal: dict[str, float]) -> list[tuple[list[str], float]]:
    shown = set(sorted(marginal, key=lambda state: -marginal[state])[:_MOST_STATES])
    bars = [(_lines(state, 18, 4), p) for state, p in marginal.items() if state in shown]
    rest = [p for state, p in marginal.items() if state not in shown]
    return [*bars, ([f"({len(rest)} more)"], sum(rest))] if rest else bars


def _layers(parents: dict[str, list[str]]) -> tuple[list[list[Node]], dict[Node, list[Node]]]:
    """The layers, and each node's sources in the layer above (Sugiyama et al. 1981)."""
    depth: dict[str, int] = {}
    children: dict[str, list[str]] = {name: [] for name in parents}
    for name, above in parents.items():
        depth[name] = 1 + max((depth[parent] for parent in above), default=-1)
        for parent in above:
            children[parent].append(name)
    for name in reversed(parents):
        depth[name] = min((depth[child] - 1 for child in children[name]), default=depth[name])
    sources: dict[Node, list[Node]] = {}
    layers: dict[int, list[Node]] = {d: [] for d in sorted(set(depth.values()))}
    for name, above in parents.items():
        layers[depth[name]].append(name)
        sources[name] = []
        for parent in above:
            last: Node = parent
            for level in range(depth[parent] + 1, depth[name]):
                if (parent, level) not in sources:
                    sources[parent, level] = [last]
                    layers[level].append((parent, level))
                last = parent, level
            sources[name].append(last)
    return _untangled(list(layers.values()), sources), sources


def _untangled(layers: list[list[Node]], sources: dict[Node, list[Node]]) -> list[list[Node]]:
    """Each layer ordered by its neighbours' mean place, to cut crossings."""
    targets: dict[Node, list[Node]] = {node: [] for node in sources}
    for node, above in sources.items():
        for source in above:
            targets[source].append(node)
    place = {node: (i + 0.5) / len(layer) for layer in layers for i, node in enumerate(layer)}
    for near, sweep in [(targets, layers[::-1]), (sources, layers)] * 8:
        for layer in sweep:
            layer.sort(key={n: fmean(place[o] for o in near[n] or [n]) for n in layer}.__getitem__)
            place |= {node: (i + 0.5) / len(layer) for i, node in enumerate(layer)}
    return layers
