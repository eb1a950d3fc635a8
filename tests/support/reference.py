"""DropBlock in NumPy, written from docs/mask-format.md. It shares no code with the library."""

import math

import numpy as np

WORD = 2**32


def philox(counter, key):
    """Philox4x32-10 of four arrays of counter words."""
    x, y, z, w = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    low, high = key
    half, mask = np.uint64(32), np.uint64(WORD - 1)
    for _ in range(10):
        a, b = x * np.uint64(0xD2511F53), z * np.uint64(0xCD9E8D57)
        x, y = (b >> half) ^ y ^ np.uint64(low), b & mask
        z, w = (a >> half) ^ w ^ np.uint64(high), a & mask
        low, high = (low + 0x9E3779B9) % WORD, (high + 0xBB67AE85) % WORD
    return [x, y, z, w]


def sequence_key(seed, call, replica=0, rank=0):
    """The operator's seed for one call of a seeded layer."""
    words = philox((call % WORD, call // WORD, replica, rank), (seed % WORD, seed // WORD))
    return int(words[0]) + int(words[1]) * WORD


def pack(kept):
    padded = np.append(kept.ravel(), np.zeros(-kept.size % 128, bool))
    return np.packbits(padded, bitorder="little")


def overhang(b, edges):
    """Before the map, and after it."""
    return {"inside": (0, 0), "centered": (b // 2, (b - 1) // 2), "uniform": (b - 1, b - 1)}[edges]


def positions_of(plane, block, edges="inside"):
    return [n - b + 1 + sum(overhang(b, edges)) for n, b in zip(plane, block)]


def series(x, terms):
    total, power = 0.0, 1.0
    for digit in format(terms, "b").lstrip("0"):
        total, power = total + total * power, power * power
        if digit == "1":
            power *= x
            total += power
    return total, power


def expected_kept(chance, plane, block, edges):
    axes = [(1, 1, (0, 0))] * (3 - len(plane))
    for n, b, positions in zip(plane, block, positions_of(plane, block, edges)):
        m, ends = min(b, positions), overhang(b, edges)
        axes.append((m, n - 2 * (m - 1) + sum(ends), ends))
    first, second, (m, w, ends) = sorted(axes)

    def cells_under(k, m, w, ends):
        return sum(k > end for end in ends) if k < m else w

    kept, x = 0.0, 1.0
    for i in range(1, first[0] + 1):
        x, y = x * (1 - chance), 1.0
        for j in range(1, second[0] + 1):
            y *= x
            ramps = sum(series(y, end)[1] * series(y, m - 1 - end)[0] for end in ends)
            weight = cells_under(i, *first) * cells_under(j, *second)
            kept += weight * (ramps + w * (series(y, m - 1)[1] * y))
    return kept


def start_chance(rate, plane, block, calibrate=True, edges="inside"):
    rate, cells = float(np.float32(rate)), math.prod(plane)
    if not calibrate:
        positions = cells if edges == "uniform" else math.prod(positions_of(plane, block))
        chance = float(np.float32(rate * cells / (float(math.prod(block)) * positions)))
        return chance if chance * math.prod(overhang(b, edges)[1] + 1 for b in block) < 32 else 1
    if rate in (0, 1):
        return rate
    bits = 0
    for digit in reversed(range(30)):
        chance = float(np.uint32(bits | 1 << digit).view(np.float32))
        if chance < 1 and expected_kept(chance, plane, block, edges) >= cells * (1 - rate):
            bits |= 1 << digit
    return float(np.uint32(bits).view(np.float32))


def chunk_words(seed, streams, chunks, count):
    """An array of (word, stream, chunk)."""
    low, high = (
        [[half] for half in halves] for halves in zip(*((s % WORD, s // WORD) for s in streams))
    )
    key = (seed % WORD, seed // WORD)
    draws = [philox((np.arange(chunks), draw, low, high), key) for draw in range(count // 4)]
    return np.concatenate(draws).astype(np.int64)


def dense_starts(chance, seed, streams, positions):
    words = chunk_words(seed, streams, -(-positions // 32), 32)
    numbers = 0
    for word in words:
        numbers = 2 * numbers + (word[..., None] >> np.arange(32) & 1)
    return numbers < chance * WORD


def dart_table(chance, k):
    mean = 0.0
    for i in range(16, 0, -1):
        mean = (mean + 1 / i) * chance
    mean *= 2**k
    term = 1 - chance
    for _ in range(k):
        term *= term
    tail, table = 1.0, []
    for i in range(30):
        tail -= term
        table.append(math.floor(max(tail, 0) * WORD))
        term *= mean * (1 / (i + 1))
    return table


def sparse_starts(chance, seed, streams, positions):
    k = max(k for k in range(17) if chance * 2**k < 8)
    words = chunk_words(seed, streams, -(-positions // 2**k), 16)
    counts = sum(words[0] < limit for limit in dart_table(chance, k))
    starts = np.zeros((*counts.shape, 2**k), bool)
    for dart in range(30):
        half = words[1 + dart // 2] >> 16 * (dart % 2) & 0xFFFF
        thrown = np.nonzero(dart < counts)
        starts[(*thrown, half[thrown] % 2**k)] = True
    return starts


def counted_starts(count, seed, streams, channels, positions):
    """An array of (stream, channel, position on the plane)."""
    words = chunk_words(seed, streams, -(-channels * count // 4), 4).transpose(1, 2, 0)
    words = words.reshape(len(streams), -1)[:, : channels * count]
    starts = np.zeros((len(streams), channels, positions), bool)
    np.put_along_axis(starts, words.reshape(-1, channels, count) * positions >> 32, True, 2)
    return starts


def cover(starts, block, edges="inside"):
    """How many blocks cover each cell. The last axes of `starts` are the spatial positions."""
    counts = starts.astype(np.int32)
    for axis, size in enumerate(block, starts.ndim - len(block)):
        padding = [(size, size - 1) if each == axis else (0, 0) for each in range(starts.ndim)]
        sums = np.moveaxis(np.pad(counts, padding).cumsum(axis, np.int32), axis, 0)
        sums, (before, after) = sums[size:] - sums[:-size], overhang(size, edges)
        counts = np.moveaxis(sums[before : len(sums) - after], 0, axis)
    return counts


def mask(
    shape,
    seed,
    p=0.5,
    block_size=3,
    axes=(),
    layout=None,
    calibrate=True,
    sample_offset=0,
    edges="inside",
    block_fraction=None,
    count=None,
    **_,
):
    """True for each kept cell."""
    axes = [axis % len(shape) for axis in axes]
    sizes = [1 if axis in axes else size for axis, size in enumerate(shape)]
    channels_last = bool(layout) and layout.endswith("C")
    if channels_last:
        sizes.insert(1, sizes.pop())
    samples, channels, *plane = sizes
    if block_fraction:
        block_size = np.maximum(np.floor(np.multiply(block_fraction, plane) + 0.500001), 1)
    block = [min(int(b), n) for b, n in zip(np.broadcast_to(block_size, len(plane)), plane)]
    grid = [channels, *positions_of(plane, block, edges)]
    streams = [0] if 0 in axes else [(sample_offset + s) % 2**64 for s in range(samples)]

    chance = start_chance(p, plane, block, calibrate, edges) if count is None else None
    if chance in (0, 1) or count == 0:
        return np.full(shape, chance != 1)
    if count:
        starts = counted_starts(count, seed, streams, channels, math.prod(grid[1:]))
    else:
        draw = dense_starts if chance >= 1 / 8 else sparse_starts
        starts = draw(chance, seed, streams, math.prod(grid))
    starts = starts.reshape(samples, -1)[:, : math.prod(grid)].reshape(samples, *grid)
    kept = cover(starts, block, edges) == 0
    return np.broadcast_to(np.moveaxis(kept, 1, -1) if channels_last else kept, shape)


def apply(data, kept, p=0.5, normalize="batch", **_):
    if normalize in ("batch", "sample"):
        summed = tuple(range(normalize == "sample", kept.ndim))
        count = kept.sum(summed, keepdims=True)
        scale = np.where(count, kept.size // count.size / np.maximum(count, 1), 0)
    else:
        scale = np.array(1 if normalize == "none" else 1 / (1 - p) if p < 1 else 0)
    wide = np.promote_types(data.dtype, np.float32)
    with np.errstate(all="ignore"):
        return np.where(kept, data.astype(wide) * scale.astype(wide), 0).astype(data.dtype)
