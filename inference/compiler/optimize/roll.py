"""Rolls Python loops back up.

Nodes made by the same instructions form a family. A family that does not feed itself becomes one
array operation; families that feed one another become a scan over their repeating stretch.
Whatever fits neither pattern is left as it was, so the result is right for any program.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from graphlib import TopologicalSorter

import numpy as np

from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import Index, positions
from inference.compiler.ir.loops import Stepped, batch, scan, state_rows, vectorize

_FEWEST_STEPS = 8
_LONGEST_LAG = 400
_PERIODS_TRIED = 64


def roll(outputs: Sequence[Node]) -> list[Node]:
    """An equivalent graph whose size does not grow with the length of regular loops."""
    nodes = g.topological(outputs)
    families = _families(nodes)
    if len(families) == len(nodes):
        return list(outputs)
    roller = _Roller({node: k for k, family in enumerate(families) for node in family})
    for component in _components(families, roller.family):
        members = sorted((m for k in component for m in families[k]), key=lambda m: m.serial)
        inside = set(members)
        if any(arg in inside for member in members for arg in member.args):
            roller.recur(members)
        else:
            roller.stack(members)
    return [roller.value(output) for output in outputs]


def _families(nodes: list[Node]) -> list[list[Node]]:
    alike: dict[Hashable, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.origin is None or node.op in ("const", "input", "scan"):
            alike[node].append(node)
        else:
            attr = None if node.op in ("take", "assemble") else node.attr
            alike[node.origin, node.op, node.shape, attr, *(a.shape for a in node.args)].append(
                node
            )
    families = [family for family in alike.values() if len(family) >= _FEWEST_STEPS]
    return families + [[m] for few in alike.values() if len(few) < _FEWEST_STEPS for m in few]


def _components(families: list[list[Node]], family: dict[Node, int]) -> list[list[int]]:
    """Groups of families that feed one another, each after those that it needs."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = {(k, family[arg]) for node, k in family.items() for arg in node.args}
    links = coo_array((np.ones(len(edges)), tuple(zip(*edges, strict=True))), (len(families),) * 2)
    labels = connected_components(links, connection="strong")[1].tolist()
    components = defaultdict(list)
    for k, label in enumerate(labels):
        components[label].append(k)
    needs: dict[int, set[int]] = {label: set() for label in components}
    for user, operand in edges:
        if labels[user] != labels[operand]:
            needs[labels[user]].add(labels[operand])
    return [components[label] for label in TopologicalSorter(needs).static_order()]


def _repeating_stretch(codes: np.ndarray) -> tuple[int, int, int] | None:
    """Start, period and number of repeats of a long periodic stretch of `codes`."""
    best = None
    for probe in (len(codes) // 2, len(codes) // 4, 3 * len(codes) // 4):
        periods = np.flatnonzero(codes[probe + 1 :] == codes[probe])[:_PERIODS_TRIED] + 1
        for period in periods.tolist():
            breaks = np.flatnonzero(codes[:-period] != codes[period:])
            start = int(breaks[breaks < probe].max(initial=-1)) + 1
            end = int(breaks[breaks > probe].min(initial=len(codes) - period)) + period
            steps = (end - start) // period
            # A longer period must cover clearly more to be worth its larger body.
            if steps >= _FEWEST_STEPS and (not best or steps * period > 1.5 * best[1] * best[2]):
                best = start, period, steps
    return best


def _narrowest_cut(body: list[Node], distances: list[tuple[int | None, ...]]) -> int:
    """Where in a repeating body to begin each step, so that the fewest values are carried."""
    period, last_use = len(body), [0] * len(body)
    for slot in range(period):
        for distance in filter(None, distances[slot]):
            last_use[(slot - distance) % period] = max(
                last_use[(slot - distance) % period], distance
            )
    carried = np.zeros(period)
    for slot, (member, reach) in enumerate(zip(body, last_use, strict=True)):
        np.add.at(carried, np.arange(slot + 1, slot + 1 + reach % period) % period, member.size)
    return int(carried.argmin())


class _Roller:
    """Builds the new graph, remembering where in it each old node's elements start."""

    def __init__(self, family: dict[Node, int]) -> None:
        self.family = family
        self._places: dict[Node, tuple[Node, int]] = {}

    def value(self, old: Node) -> Node:
        new, offset = self._places[old]
        return new if new.shape == old.shape else g.take(new, Index.dense(old.shape, offset))

    def _over_steps(self, olds: Sequence[Node]) -> Stepped:
        first = olds[0]
        if all(old.op == "const" for old in olds):
            values = np.stack([old.attr for old in olds])
            same = (values == first.attr).all()
            return Stepped(first, False) if same else Stepped(g.const(values), True)
        places = [self._places[old] for old in olds]
        if all(place == places[0] for place in places):
            return Stepped(self.value(first), False)
        sources = {new: k for k, new in enumerate(dict.fromkeys(new for new, _ in places))}
        column = (len(olds),) + (1,) * len(first.shape)
        position = np.reshape([offset for _, offset in places], column) + positions(first.shape)
        owner = np.broadcast_to(
            np.reshape([sources[new] for new, _ in places], column), position.shape
        )
        return Stepped(g.collect(list(sources), owner, position), True)

    def _place_rows(self, olds: Sequence[Node], rows: Stepped) -> None:
        for step, old in enumerate(olds):
            self._places[old] = rows.node, step * old.size * rows.varies

    def _copy(self, old: Node) -> None:
        self._places[old] = old.with_args([self.value(arg) for arg in old.args]), 0

    def stack(self, members: list[Node]) -> None:
        """Independent members of one family."""
        first = members[0]
        if len(members) == 1:
            return self._copy(first)
        columns = zip(*(member.args for member in members), strict=True)
        operands = [self._over_steps(column) for column in columns]
        if any(operand.varies for operand in operands) or any(
            m.attr != first.attr for m in members
        ):
            rows = Stepped(batch(members, operands, len(members)), True)
        else:
            rows = Stepped(first.with_args([operand.node for operand in operands]), False)
        self._place_rows(members, rows)

    def recur(self, members: list[Node]) -> None:
        """Nodes, in the order made, whose families feed one another."""
        place = {member: k for k, member in enumerate(members)}
        distances = [
            tuple(k - place[arg] if arg in place else None for arg in member.args)
            for k, member in enumerate(members)
        ]
        codes: dict[Hashable, int] = {}
        pattern = [
            codes.setdefault((self.family[member], member.attr, back), len(codes))
            for member, back in zip(members, distances, strict=True)
        ]
        stretch = _repeating_stretch(np.array(pattern)) if members else None
        if stretch:
            start, period, steps = stretch
            reach = max(d or 0 for back in distances[start : start + period] for d in back)
            if reach <= min(_LONGEST_LAG, steps - 1) * period:
                shift = _narrowest_cut(members[start : start + period], distances[start:])
                start, steps = start + shift, steps - bool(shift)
                self.recur(members[:start])
                self._scan(members, distances, start, period, steps)
                return self.recur(members[start + period * steps :])
        for member in members:
            self._copy(member)

    def _scan(
        self,
        members: list[Node],
        distances: list[tuple[int | None, ...]],
        start: int,
        period: int,
        steps: int,
    ) -> None:
        def column(slot: int) -> list[Node]:
            return members[start + slot : start + period * steps : period]

        # A negative slot is a node of an earlier step. These, and the steps between, are the state.
        earlier = {slot - d for slot in range(period) for d in distances[start + slot] if d}
        carried = sorted({k for slot in earlier for k in range(slot, 0, period)})
        if not carried:
            for slot in range(period):
                self.stack(column(slot))
            return
        first = g.concatenate([self.value(members[start + slot]) for slot in carried])
        state = g.placeholder(first.shape)
        body = {slot: g.take(state, index) for slot, index in zip(carried, first.attr, strict=True)}
        bound: dict[Node, Stepped] = {}
        for slot in range(period):
            member, args = members[start + slot], []
            for k, distance in enumerate(distances[start + slot]):
                if distance:
                    args.append(body[slot - distance])
                    continue
                values = self._over_steps([each.args[k] for each in column(slot)])
                if values.node.op == "const" and not values.varies:
                    args.append(values.node)
                else:
                    args.append(g.placeholder(member.args[k].shape))
                    bound[args[-1]] = values
            body[slot] = Node(member.op, args, member.shape, member.attr)
        update = g.concatenate([body[slot + period] for slot in carried])
        states = scan(first, state, update, bound, steps)
        # Everything else follows from the stored states, for all steps at once.
        bound[state] = Stepped(state_rows(states, 0, steps, state.shape), True)
        after = {state: Stepped(state_rows(states, 1, steps, state.shape), True)}
        for slot in carried:
            if slot + period >= 0:
                (bound[body[slot + period]],) = vectorize([body[slot]], after, steps)
        for slot, rows in enumerate(vectorize([body[k] for k in range(period)], bound, steps)):
            self._place_rows(column(slot), rows)
