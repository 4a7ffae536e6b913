"""A Monte Carlo of real packing, which shares no code with the planner's closed forms."""

import math

import numpy as np

BUFFER = 32  # documents that the packer may choose from


def lengths(mean, sigma, count, seed=0):
    drawn = np.random.default_rng(seed).lognormal(math.log(mean) - sigma**2 / 2, sigma, count)
    return np.ceil(drawn).astype(int)


def packed(mean, sigma, seq_len, sequences):
    """Shuffled sequences, each a list of whole documents: the next ones that fit, of those that are waiting."""
    rng = np.random.default_rng(1)
    plenty = sequences * (4 * seq_len // mean + 64)
    stream = iter(np.minimum(lengths(mean, sigma, plenty), seq_len).tolist())
    waiting, packs = [], []
    for _ in range(sequences):
        pack, passed, room = [], [], seq_len
        for length in waiting:
            if length <= room:
                pack.append(length)
                room -= length
            else:
                passed.append(length)
        while len(passed) < BUFFER:
            length = next(stream)
            if length <= room:
                pack.append(length)
                room -= length
            else:
                passed.append(length)
        waiting = passed
        packs.append(rng.permutation(pack))
    return [packs[index] for index in rng.permutation(sequences)]


def pairs_by_cp_rank(packs, seq_len, cp, window=0):
    """Each rank's pairs of a query and a key, by sequence. A rank has the i-th piece from each end."""
    edges = np.linspace(0, seq_len, 2 * cp + 1)[:, None]
    rows = []
    for pack in packs:
        seen = np.clip(edges - (np.cumsum(pack) - pack), 0, pack)  # of each document, before each edge
        inside = np.minimum(seen, window or seq_len)
        pieces = np.diff((inside**2 / 2 + (seen - inside) * inside).sum(axis=1))
        rows.append(pieces[:cp] + pieces[::-1][:cp])
    return np.array(rows)


def one_f_one_b(loads, stages):
    """The time of 1F1B, by trial and replica, from each microbatch's time on a stage on the last axis."""
    count = loads.shape[-1]
    done, free = {}, [0.0] * stages
    orders = []
    for stage in range(stages):
        warm = min(count, stages - 1 - stage)
        order = [("f", index) for index in range(warm)]
        for index in range(count):
            order += [("f", index + warm)] * (index + warm < count) + [("b", index)]
        orders.append(order)
    while any(orders):
        for stage, order in enumerate(orders):
            while order:
                kind, index = order[0]
                source = stage - 1 if kind == "f" else stage + 1
                if 0 <= source < stages and (kind, index, source) not in done:
                    break
                start = np.maximum(free[stage], done.get((kind, index, source), 0.0))
                free[stage] = done[kind, index, stage] = start + loads[..., index] * (1 if kind == "f" else 2) / 3
                order.pop(0)
    return free[0]


def mean_wait(pairs, micro_batch, microbatches, together, dp, stages, trials=400):
    """What a step takes beyond one of even loads, over a stage's attention, which is half of its work."""
    picks = np.random.default_rng(2).integers(
        len(pairs), size=(trials, dp // together, microbatches, together, micro_batch)
    )
    loads = (pairs / pairs.mean())[picks].mean(axis=-2).max(axis=(-2, -1))
    step = one_f_one_b(1 + loads, stages).max(axis=1).mean()
    return (step - 2 * (microbatches + stages - 1)) / microbatches
