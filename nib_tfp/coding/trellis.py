"""The bit-shift trellis code for one tensor, in NumPy alone. docs/nib-format.md defines it.

Decoding uses only whole numbers and their exact halves, so that every machine gets the same values.
"""

import concurrent.futures
import dataclasses
import functools
import hashlib
import math
import os

import numpy as np

#: The standard deviation of the table, and so of decoded values.
SPREAD = 209.0
#: The ends of the rate, in bits per value.
LEAST_RATE, MOST_RATE = 2.0**-10, 8
#: The share of its bits at which an ideal code would have this one's error.
EFFICIENCY = 0.92
_STEP_BITS, _MOST_WIDTH, _LANE_STEPS = 4, 1024, 1024
#: A tensor has up to this many lanes more than it needs, so that it can be coded in pieces. Each wastes a few bits.
_PIECES, _LANE_BITS = 16, 128
_BLOCKS = (1024, 256, 64, 16, 4, 1)
#: The search keeps about this many costs at a time, which fit a processor's cache.
_COSTS = 2**17
_THREADS = 4


def correlation(rate: float) -> float:
    """Returns the correlation of decoded values with Gaussian weights, at this many bits for each."""
    return math.sqrt(1 - 4 ** (-EFFICIENCY * rate))


@functools.cache
def _table() -> np.ndarray:
    octets = np.frombuffer(hashlib.shake_128(b"nib").digest(8 * (2**16 + _MOST_WIDTH)), np.uint8)
    return (octets.reshape(-1, 8).sum(1, dtype=np.int32) - 1020).astype(np.float32)


@functools.cache
def _rotation(size: int) -> np.ndarray:
    """Returns an orthogonal matrix: Hadamard's, with a random sign on each column."""
    hadamard: np.ndarray = np.ones((1, 1))
    while len(hadamard) < size:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    return (hadamard * np.where(_table()[:size] < 0, -1, 1) / math.isqrt(size)).astype(np.float32)


def _rotated(lanes: np.ndarray, back: bool) -> np.ndarray:
    """Mixes each lane's values, which makes them Gaussian whatever they were; or goes `back` to the weights."""
    parts, start = [], 0
    for size in _BLOCKS:
        stop = start + (lanes.shape[1] - start) // size * size
        if stop > start:
            matrix = _rotation(size) if back else _rotation(size).T
            parts.append((lanes[:, start:stop].reshape(-1, size) @ matrix).reshape(len(lanes), -1))
        start = stop
    return np.concatenate(parts, axis=1)


@dataclasses.dataclass(frozen=True)
class Trellis:
    """The code for `size` values in `bits` bits. A `thorough` one takes four times as long to find.

    The values are shuffled and cut into lanes, each of which is coded alone.
    """

    size: int
    bits: int
    thorough: bool = False

    @property
    def memory(self) -> int:
        """How many of the last bits are the state. Wide steps are few, so they can afford more."""
        return 12 + 2 * self.thorough + 2 * (self.width >= 16)

    @property
    def width(self) -> int:
        """How many values a step gives."""
        return min(max(_STEP_BITS * self.size // self.bits, 1), _MOST_WIDTH, self.size)

    @property
    def lanes(self) -> int:
        return max(-(-self.size // (_LANE_STEPS * self.width)), min(self.bits // _LANE_BITS, _PIECES))

    @property
    def lane_size(self) -> int:
        return -(-self.size // self.lanes)

    @property
    def lane_bits(self) -> int:
        return self.bits // self.lanes

    def places(self, lanes: range) -> np.ndarray:
        """Returns where in the flat tensor each value of these lanes belongs. Padding has the place `size`."""
        stride = self.size * 40503 // 65536  # The golden section spreads a lane evenly over rows and columns.
        while math.gcd(stride, self.size) != 1:
            stride += 1
        slots = np.arange(lanes.start * self.lane_size, lanes.stop * self.lane_size, dtype=np.int64)
        places = slots * stride % self.size
        places[max(0, self.size - lanes.start * self.lane_size) :] = self.size
        return places.reshape(len(lanes), self.lane_size)

    def groups(self, lanes: range, values: int) -> list[range]:
        """Cuts `lanes` into runs that hold about this many values."""
        step = max(1, values // self.lane_size)
        return [lanes[i : i + step] for i in range(0, len(lanes), step)]

    def decode(self, bits: np.ndarray) -> np.ndarray:
        """Returns the flat tensor for the bits of all lanes, a row each."""
        values = np.empty(self.size + 1, np.float32)
        for lanes in self.groups(range(self.lanes), 2**18):
            values[self.places(lanes)] = self.decode_lanes(bits[lanes.start : lanes.stop])
        return values[:-1]

    def decode_lanes(self, bits: np.ndarray) -> np.ndarray:
        """Returns the values of some lanes, in the order of `places`."""
        octets = np.packbits(np.pad(bits, [(0, 0), (self.memory, 24)]), axis=1).astype(np.int32)
        words, ends = octets[:, :-2] << 16 | octets[:, 1:-1] << 8 | octets[:, 2:], self._ends()
        states = words[:, ends >> 3] >> (24 - self.memory - (ends & 7)).astype(np.int32) & (2**self.memory - 1)
        rows = self._rows()[states] if self.width > 1 else _table()[states]
        return _rotated(rows.reshape(len(bits), -1)[:, : self.lane_size], back=True)

    def scale_for(self, signal: float) -> float:
        """Returns the factor on decoded values that suits weights with the root mean square `signal`.

        At a high rate a step has few paths left to choose from, and a wider table reaches the rare large values.
        """
        return signal * (1 + 0.04 * self.bits / self.size) / correlation(self.bits / self.size) / SPREAD

    def encode(self, values: np.ndarray, lanes: range | None = None) -> np.ndarray:
        """Returns the bits of some lanes, or all, which decode to the flat `values` plus an uncorrelated error."""
        # The nearest codeword falls short of its target by the squared correlation.
        padded = np.append(values.astype(np.float32), np.float32(0)) / correlation(self.bits / self.size) ** 2
        groups = self.groups(range(self.lanes) if lanes is None else lanes, self.lane_size * _COSTS >> self.memory)

        def search(group: range) -> np.ndarray:
            return self._search(_rotated(padded[self.places(group)], back=False))

        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _THREADS)) as pool:
            return np.concatenate(list(pool.map(search, groups)))

    def _rows(self) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(_table(), self.width)[: 2**self.memory]

    def _ends(self) -> np.ndarray:
        """Returns how many of a lane's bits are in after each step."""
        done = np.minimum(np.arange(1, -(-self.lane_size // self.width) + 1) * self.width, self.lane_size)
        return done * self.lane_bits // self.lane_size

    def _search(self, targets: np.ndarray) -> np.ndarray:
        """Viterbi's algorithm, for several lanes side by side."""
        count, ends, states = len(targets), self._ends(), 2**self.memory
        shifts = np.diff(ends, prepend=0).tolist()
        # Squared distances are one product: [row, its squared length] times [-2 target, 1].
        parts = [targets[:, start : start + self.width].T for start in range(0, self.lane_size, self.width)]
        parts = [np.concatenate([-2 * part, np.ones((1, count), np.float32)]) for part in parts]
        rows = {size: self._rows()[:, : size - 1] for size in {len(parts[0]), len(parts[-1])}}
        rows = {size: np.column_stack([part, np.square(part).sum(1)]) for size, part in rows.items()}
        costs, survivors = np.full((states, count), np.inf, np.float32), []
        costs[0] = 0
        for step, (shift, part) in enumerate(zip(shifts, parts, strict=True)):
            best = costs.reshape(2**shift, -1, count).min(0)
            if step % 32 == 0:
                best -= best.min(0)  # Or float32 would lose the differences.
            np.matmul(rows[len(part)], part, out=costs)
            costs.reshape(-1, 2**shift, count)[:] += best[:, None]
            survivors.append(best)
        # Keeping the costs and choosing again on the way back is far quicker than an argmin at each step.
        path, each = [costs.argmin(0)], np.arange(count)
        for step in range(len(shifts) - 1, 0, -1):
            earlier = np.arange(0, states, states >> shifts[step])[:, None] | path[-1] >> shifts[step]
            distances = np.einsum("slv,vl->sl", rows[len(parts[step - 1])][earlier], parts[step - 1])
            path.append(earlier[(distances + survivors[step - 1][earlier >> shifts[step - 1], each]).argmin(0), each])
        steps = np.repeat(np.arange(len(ends)), shifts)
        return (np.array(path[::-1]).T[:, steps] >> ends[steps] - 1 - np.arange(self.lane_bits) & 1).astype(np.uint8)
