"""A model's calibration, and its stored form."""

import dataclasses
import io
import json
from typing import Any

import numpy as np

from nib_tfp.uncertainty.answers import Answer
from nib_tfp.uncertainty.novelty import Reference

#: The predictor of a command's export. The others go by their number of draws, with 0 for the mean weights.
STOCK = "stock"


@dataclasses.dataclass(frozen=True)
class Calibration:
    #: What each output was taken to mean.
    kinds: list[str | None] = dataclasses.field(default_factory=list)
    reference: Reference | None = None
    #: For each predictor, an answer for each output.
    answers: dict[str, list[Answer | None]] = dataclasses.field(default_factory=dict)
    #: What intervals and sets would need, where there is no answer.
    refusal: str = "need a calibration, and these weights have none"
    #: Each output's Gaussian noise, which is all that a file of the first format holds.
    noises: list[Any] | None = None

    @property
    def names(self) -> list[str]:
        found = [answer for answers in self.answers.values() for answer in answers if answer]
        parts = {
            "feature statistics for novelty": self.reference,
            "held-out scores": found,
            "a temperature": any(answer.temperature != 1 for answer in found),
            "a spread": self.noises or any(answer.spread for answer in found),
        }
        return [name for name, part in parts.items() if part]

    def answer(self, predictor: int | str, output: int) -> Answer | None:
        """More draws than were tried take the next fewer's answer, since they err no more."""
        if isinstance(predictor, int):
            tried = [int(key) for key in self.answers if key != STOCK and 0 < int(key) <= predictor]
            predictor = str(max(tried, default=0))
        return self.answers[predictor][output] if predictor in self.answers else None

    def with_stock(self, answers: list[Answer | None] | None) -> "Calibration":
        others = {key: value for key, value in self.answers.items() if key != STOCK}
        return dataclasses.replace(self, answers=others | ({STOCK: answers} if answers else {}))

    def pack(self) -> bytes:
        """Returns an .npz file: JSON for the structure, and one array for all numbers that it refers to."""
        numbers = [np.zeros(0, "float32")]

        def refer(array: np.ndarray) -> dict[str, Any]:
            numbers.append(np.ravel(array))
            return {"start": sum(map(len, numbers[:-1])), "shape": np.shape(array)}

        outline = np.frombuffer(json.dumps(dataclasses.asdict(self), default=refer).encode(), np.uint8)
        np.savez_compressed(file := io.BytesIO(), outline=outline, numbers=np.concatenate(numbers, dtype=np.float64))
        return file.getvalue()

    @classmethod
    def unpack(cls, data: bytes) -> "Calibration":
        with np.load(io.BytesIO(data), allow_pickle=False) as file:
            outline, numbers = file["outline"].tobytes(), file["numbers"]

        def resolve(item: dict[str, Any]) -> Any:
            is_array = item.keys() == {"start", "shape"}
            return (
                numbers[item["start"] :][: np.prod(item["shape"], dtype=int)].reshape(item["shape"])
                if is_array
                else item
            )

        found = json.loads(outline, object_hook=resolve)
        found["reference"] = found["reference"] and Reference.unpack(*found["reference"])
        found["answers"] = {key: [a and Answer.unpack(**a) for a in each] for key, each in found["answers"].items()}
        return cls(**found)
