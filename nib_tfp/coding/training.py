"""Training under a size: first the shares of bits, and then coding piece by piece while the rest adapts."""

import math
from typing import Any

import keras
import numpy as np

from nib_tfp import batches, loop
from nib_tfp.coding import budget, parts
from nib_tfp.coding.optimizer import Drawing, Start, Terms
from nib_tfp.coding.outline import Outline
from nib_tfp.coding.parts import Part
from nib_tfp.coding.request import Request
from nib_tfp.coding.starting import Beginning
from nib_tfp.coding.stream import BASE, Entry, Stream
from nib_tfp.coding.trellis import correlation
from nib_tfp.graph import structure

#: A code of up to this many bytes gets the longer search, where training takes far longer anyway.
_THOROUGH_SIZE = 10_000
#: The share of the run that learns the shares of bits, and of that the share in which the budget falls to its size.
_LEARNING, _WARM_UP = 0.6, 0.3
#: The learning rate, as a share of the first, when coding starts and when it ends.
_CODING_RATES = (0.3, 0.05)
#: Later pieces make up for much of a piece's error, so training may count on this many times the bits that it has.
_MADE_UP = 1.4


def train(start: Beginning, outline: Outline, request: Request, known: float) -> Stream:
    """Trains the network of `start`, whose weights hold `known` bits, and returns the finished code of `outline`."""
    assert request.size is not None
    network, data, first = start.network, start.data, start.first[0]
    batch_size = batches.size(first) if data.is_stream else min(request.batch_size, batches.size(first))
    room = budget.spare_bits(outline.code, list(outline.sharing), request.size) / known
    kept = 0.0 if start.is_fresh or request.pretrained else min(1.0, room)
    schedule, nats = request.schedule(data.count(start.first), batch_size, kept)
    outline.code.thorough = request.size <= _THOROUGH_SIZE
    coder = _Coder(start, outline, request.size, schedule, nats)
    for layer in (part.owner for part in start.tensors if part.is_moving and hasattr(part.owner, "momentum")):
        # The statistics must catch up with the coded weights in the last round.
        layer.momentum = min(layer.momentum, 0.01 ** (1 / schedule.round_steps))
    # A stream's later batches have not been checked, and may each have another shape.
    xla, weights = batches.is_dense(first) and not data.is_stream, structure.loss_weights(network)
    loop.compile_for(network, network.loss, schedule, coder.optimizer, xla, loss_weights=weights)
    coder.start_round(0, 0.0)
    outputs = (request.checkpoint, None, request.tensorboard, request.verbose)
    return coder.finished(loop.fit(network, data, None, schedule, *outputs, coder.after_round))


class _Coder:
    def __init__(self, start: Beginning, outline: Outline, size: int, schedule: loop.Schedule, nats: float) -> None:
        network, tensors, code = start.network, start.tensors, outline.code
        self.tensors, self.code, self.sharing, self.size = tensors, code, list(outline.sharing), size
        #: What a bit adds to the loss: as a number, and as a share of that loss.
        self.costs = [nats * unit for unit in start.units]
        self.rate, self.rounds = schedule.learning_rate, math.ceil(schedule.steps / schedule.round_steps)
        self.learning_rounds = round(_LEARNING * self.rounds)
        places = {id(part.variable): i for i, part in enumerate(tensors)}
        #: The place in the code of each of the optimizer's tensors.
        self.places = [places[id(variable)] for variable in network.trainable_weights]
        self.budget = budget.spare_bits(code, self.sharing, size)
        random = np.random.default_rng(schedule.seed)
        starts = [_start(tensors[i], code.entries[i], tensors, random) for i in self.places]
        self.optimizer = Drawing(starts, schedule.seed)

    def after_round(self, done: int, loss: float, state: dict[str, Any]) -> None:
        if done >= self.learning_rounds:
            code = self._stored(state) if "code" in state else self._allot()
            self._code_pieces(code, done)
            state["code"] = np.frombuffer(code.pack(), np.uint8)
        self.start_round(done, loss)

    def start_round(self, done: int, loss: float) -> None:
        rate, learned = self.rate, done / self.learning_rounds
        if learned < 1:
            # Noise that came all at once would silence a deep network, and wipe out a trained one.
            ample = max(1.0, sum(entry.size for entry in self.sharing) / self.budget)
            bits = _MADE_UP * self.budget * ample ** max(0, 1 - learned / _WARM_UP)
            rate *= _CODING_RATES[0] + (1 - _CODING_RATES[0]) * (1 + math.cos(math.pi * learned)) / 2
            # So would a price, before the weights have shown what their bits can earn.
            terms = Terms(rate, bits, (self.costs[0] + self.costs[1] * loss) * (learned > _WARM_UP))
        else:
            coded = (done - self.learning_rounds) / max(1, self.rounds - self.learning_rounds)
            terms = Terms(rate * np.interp(coded, (0, 1), _CODING_RATES))
        self.optimizer.state["terms"].assign(np.array(terms))
        self.optimizer.redraw()

    def finished(self, state: dict[str, Any]) -> Stream:
        code = self._stored(state)
        for part, entry in zip(self.tensors, code.entries, strict=True):
            if entry.width and part.is_moving:
                entry.set_numbers(keras.ops.convert_to_numpy(part.variable))
        return code

    def _stored(self, state: dict[str, Any]) -> Stream:
        return Stream.unpack(state["code"].tobytes(), [entry.shape for entry in self.code.entries])

    def _allot(self) -> Stream:
        """Fixes each tensor's bits and scale. Bits that were not worth their price still make the code more exact."""
        code, optimizer = self.code, self.optimizer
        for part, entry in zip(self.tensors, code.entries, strict=True):
            if entry.width and part.variable.name == "moving_mean":
                entry.width = min(entry.width, parts.mean_width(part))
                entry.set_numbers(keras.ops.convert_to_numpy(part.variable))
        rates, logs = optimizer.read("rates").astype(float), optimizer.read("logs")
        entries = [code.entries[place] for place in self.places]
        ratios = {e: math.expm1(math.log(4) * rate) for e, rate in zip(entries, rates, strict=True) if not e.width}
        budget.allot(code, budget.filled(code, ratios, self.size), self.size)
        for i, entry in enumerate(entries):
            if entry.grade is not None:
                signal = math.exp(logs[0, i]) * correlation(rates[i])
                entry.set_scale(code.trellis(entry).scale_for(signal))
                rates[i] = min(1.1 * rates[i], _MADE_UP * len(entry.bits) / entry.size)
                logs[0, i] = math.log(signal / correlation(rates[i]))
        optimizer.state["rates"].assign(rates)
        optimizer.state["logs"].assign(logs)
        frozen = [i for i, part in enumerate(self.tensors) if not part.trains]
        for i in (i for i in frozen if code.entries[i].grade is not None):
            parts.encode(code, code.entries[i], self.tensors[i])
        decoded = code.decode(parts.bases(self.tensors)) if frozen else []
        for i in frozen:
            self.tensors[i].variable.assign(decoded[i].astype(self.tensors[i].variable.dtype))
        return code

    def _code_pieces(self, code: Stream, done: int) -> None:
        """Codes the lanes that are due, and holds their weights at the decoded values."""
        optimizer, entries = self.optimizer, [code.entries[place] for place in self.places]
        arrays = {name: optimizer.read(name) for name in ("anchor", "free", "unit")}
        signals = np.exp(optimizer.read("logs")[0, :-1]) * [correlation(rate) for rate in optimizer.read("rates")]
        # The last round is for moving statistics alone.
        span = max(1, self.rounds - self.learning_rounds)
        before, now = (min(1, (done - self.learning_rounds + i) / span) for i in (0, 1))
        total, passed = sum(len(entry.bits) for entry in entries), 0
        for entry, signal, anchor, free, unit in zip(
            entries, signals, *map(optimizer.tensors, arrays.values()), strict=True
        ):
            if entry.grade is not None:
                trellis = code.trellis(entry)
                turns = (passed + (np.arange(trellis.lanes) + 0.5) / trellis.lanes * len(entry.bits)) / total
                if lanes := range(*np.searchsorted(turns, [before, now])):
                    entry.lanes(trellis)[lanes] = bits = trellis.encode(unit * (signal / entry.scale), lanes)
                    places, values = trellis.places(lanes), trellis.decode_lanes(bits)
                    places, values = places[places < entry.size], values[places < entry.size]
                    anchor[places] += free[places] * entry.scale * values
                    free[places] = 0
            elif not entry.width:
                free[:] = 0
            elif before < 1 == now:
                entry.set_numbers(anchor + free * signal * unit)
                anchor[:], free[:] = entry.numbers().ravel(), 0
            passed += len(entry.bits)
        for name in ("anchor", "free"):
            optimizer.state[name].assign(arrays[name])


def _start(part: Part, entry: Entry, tensors: list[Part], random: np.random.Generator) -> Start:
    kernel = next(other.values for other in tensors if other.owner is part.owner)
    if entry.width:  # A regression's last bias moves in the units of each of its columns.
        return Start(part.values.ravel(), parts.column_sizes(kernel), np.zeros(entry.size), 1.0, 0)
    gains = np.broadcast_to(np.float32(1) if entry.gains is None else entry.gains, entry.shape).ravel()
    anchor, change = np.broadcast_to(part.centre(entry), entry.shape).ravel(), part.change(entry)
    # Small tensors start with more bits for each weight.
    if spread := parts.size_of(change):
        return Start(anchor, gains, change / spread, spread, entry.size**0.75)
    # The change from a base starts small beside that base, and a bias beside its kernel.
    spread = 0.02 * parts.size_of(part.values) if entry.centre == BASE else 0.25 * parts.size_of(kernel)
    return Start(anchor, gains, random.standard_normal(entry.size, np.float32), spread or 0.01, entry.size**0.75)
