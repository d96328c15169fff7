"""One transition of the No-U-Turn sampler (Hoffman and Gelman 2014; Betancourt 2017).

The trajectory doubles until it, one of its subtrees, or a subtree extended by the neighbouring
point of its sibling turns back. Within a new subtree a point is chosen in proportion to its
density; that point replaces the proposal with probability min(1, new weight / old weight).

Nothing is copied. Leaves are numbered within their subtree, and a leaf's momentum is written
straight to where later checks will look for it:

- an even leaf begins a subtree, and is kept at that subtree's place on the stack;
- an odd leaf with h trailing ones ends a subtree of height h, and is kept under h;
- the last leaf of a doubling is an end of the trajectory, and is kept under its depth.
"""

import math

from inference.mcmc.layout import DONE, STOPPED, Record
from inference.mcmc.leapfrog import drift, evaluate, force_factors, kick, point
from inference.mcmc.random import fill_normal, random_bits, uniform
from inference.mcmc.simd import (
    LANES,
    Pointer,
    doubles,
    inlined,
    load,
    native,
    offset,
    store,
    total,
    trailing_ones,
    zeros,
)

MAX_ENERGY_ERROR = 1000.0  # beyond this a trajectory has diverged
_MAX_LOG_WEIGHT = 500.0  # weights are rescaled before their sum can overflow

_BEGIN, _END, _SUM, _EDGE = range(4)


@inlined
def _momentum(chain: Record, role: int, level: int) -> Pointer:
    return offset(doubles(chain.momenta), (4 * level + role) * chain.width)


@inlined
def _pair_turns(first: Pointer, second: Pointer, out: Pointer, width: int) -> bool:
    """Join two leaves, writing the sum of their momenta to `out`."""
    a = b = zeros()
    for i in range(0, width, LANES):
        one, other = load(first, i), load(second, i)
        both = one + other
        store(out, i, both)
        a += both * one
        b += both * other
    return min(total(a), total(b)) <= 0.0


@inlined
def _join_turns(
    old: tuple[Pointer, Pointer, Pointer], new: tuple[Pointer, Pointer, Pointer], width: int
) -> bool:
    """Join two trees, each (first momentum, last momentum, sum); the old sum gains the new."""
    a = b = c = d = e = f = zeros()
    for i in range(0, width, LANES):
        old_first, old_last, old_sum = load(old[0], i), load(old[1], i), load(old[2], i)
        new_first, new_last, new_sum = load(new[0], i), load(new[1], i), load(new[2], i)
        whole, old_extended, new_extended = (
            old_sum + new_sum,
            old_sum + new_first,
            new_sum + old_last,
        )
        store(old[2], i, whole)
        a += whole * old_first
        b += whole * new_last
        c += old_extended * old_first
        d += old_extended * new_first
        e += new_extended * old_last
        f += new_extended * new_last
    return min(total(a), total(b), total(c), total(d), total(e), total(f)) <= 0.0


@native
def _launch(chain: Record) -> float:
    """Draw a momentum, take half a step with it each way, and give the energy."""
    width, half_step = chain.width, 0.5 * chain.step_size
    momentum, summed = _momentum(chain, _EDGE, 0), _momentum(chain, _SUM, 0)
    ahead = doubles(chain.vectors)
    fill_normal(chain, momentum, chain.size)
    factor, force = force_factors(chain, point(chain, chain.slot))
    squares = zeros()
    for i in range(0, width, LANES):
        here, half_kick = load(momentum, i), half_step * load(factor, i) * load(force, i)
        store(summed, i, here)
        store(ahead, i, here + half_kick)
        store(ahead, width + i, here - half_kick)
        squares += here * here
    return 0.5 * total(squares) - chain.lp


@native
def transition(chain: Record, max_depth: int) -> int:
    """Move the chain to its next state and set its statistics.

    When this gives STOPPED, only the random words have changed.
    """
    width = chain.width
    start_energy = _launch(chain)
    start = chain.slot
    # "Near" is the end that grows; the two ends swap names when the direction changes.
    near_slot = far_slot = proposal = start
    near_momentum = far_momentum = _momentum(chain, _EDGE, 0)
    near_ahead, far_ahead = doubles(chain.vectors), offset(doubles(chain.vectors), width)
    step = chain.step_size
    proposal_lp, proposal_energy = chain.lp, start_energy
    weight, weight_shift, accepted = 1.0, 0.0, 0.0
    depth = steps = 0
    diverged = turned = False

    while depth < max_depth and not turned:
        if (random_bits(chain) < 0) != (step < 0.0):
            step = -step
            near_slot, far_slot = far_slot, near_slot
            near_momentum, far_momentum = far_momentum, near_momentum
            near_ahead, far_ahead = far_ahead, near_ahead
        reserved = (1 << start) | (1 << far_slot) | (1 << proposal)
        slot = trailing_ones(reserved | (1 << near_slot))
        candidate, candidate_lp, candidate_energy = proposal, proposal_lp, proposal_energy
        new_weight = 0.0
        last_leaf = (1 << depth) - 1
        top = 0  # of the stack of finished subtrees; level 0 is the whole trajectory
        momentum = near_momentum

        for leaf in range(last_leaf + 1):
            height = trailing_ones(leaf)
            if leaf == last_leaf:
                momentum = _momentum(chain, _EDGE, depth + 1)
            elif height == 0:
                top += 1
                momentum = _momentum(chain, _BEGIN, top)
            else:
                momentum = _momentum(chain, _END, height)

            position = point(chain, slot)
            drift(chain, step, point(chain, near_slot), near_ahead, position)
            if evaluate(chain, position) != DONE or chain.stop:
                return STOPPED
            lp = doubles(chain.value)[0]
            energy = kick(chain, step, position, near_ahead, momentum) - lp
            steps += 1
            log_weight = start_energy - energy
            if not -MAX_ENERGY_ERROR < log_weight < math.inf:
                diverged = turned = True
                break

            # Choosing the next slot first lets the next step start before `exp` is done.
            near_slot = slot
            slot = trailing_ones(reserved | (1 << near_slot) | (1 << candidate))
            if log_weight - weight_shift > _MAX_LOG_WEIGHT:
                shrink = math.exp(weight_shift - log_weight)
                weight, new_weight, weight_shift = weight * shrink, new_weight * shrink, log_weight
            leaf_weight = math.exp(log_weight - weight_shift)
            unshifted = leaf_weight if weight_shift == 0.0 else math.exp(log_weight)
            accepted += min(unshifted, 1.0)
            new_weight += leaf_weight
            if uniform(chain) * new_weight < leaf_weight:
                candidate, candidate_lp, candidate_energy = near_slot, lp, energy

            if height > 0:
                begin, summed = _momentum(chain, _BEGIN, top), _momentum(chain, _SUM, top)
                turned = _pair_turns(begin, momentum, summed, width)
                level = 1
                while level < height and not turned:
                    new = (begin, momentum, summed)
                    top -= 1
                    begin, summed = _momentum(chain, _BEGIN, top), _momentum(chain, _SUM, top)
                    turned = _join_turns((begin, _momentum(chain, _END, level), summed), new, width)
                    level += 1
                if turned:
                    break
        if turned:
            break

        if uniform(chain) * weight < new_weight:
            proposal, proposal_lp, proposal_energy = candidate, candidate_lp, candidate_energy
        weight += new_weight
        summed = _momentum(chain, _SUM, 0)
        if depth == 0:
            turned = _pair_turns(near_momentum, momentum, summed, width)
        else:
            new = (_momentum(chain, _BEGIN, 1), momentum, _momentum(chain, _SUM, 1))
            turned = _join_turns((far_momentum, near_momentum, summed), new, width)
        near_momentum = momentum
        depth += 1

    chain.slot, chain.lp = proposal, proposal_lp
    chain.near_slot, chain.far_slot = near_slot, far_slot
    chain.energy, chain.energy_error = proposal_energy, proposal_energy - start_energy
    chain.acceptance_rate = accepted / steps
    chain.tree_depth, chain.n_steps, chain.diverging = depth, steps, diverged
    return DONE
