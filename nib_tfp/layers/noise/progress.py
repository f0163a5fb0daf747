"""What Keras' files would lose of a noisy layer: how far its noise has run, and LoRA's separate matrices."""

from typing import Any

import keras
from keras import ops

from nib_tfp.graph import structure


class Progress(keras.Operation):
    """Keras saves this beside the wrapped layer, and loads it after that layer if its attribute's name sorts later."""

    def __init__(self, layer: keras.Layer, seeds: keras.random.SeedGenerator, warmup_steps: int) -> None:
        super().__init__(name="progress")
        self.parts = lambda: (layer, seeds.state)  # A function, so that Keras does not save these again.
        self.warmup_steps = warmup_steps

    def save_own_variables(self, store: Any) -> None:
        store["steps"] = ops.convert_to_numpy(self.parts()[1])[1:]
        for name, weight in self._unmerged().items():
            store[name] = weight

    def load_own_variables(self, store: Any) -> None:
        names, state = set(store.keys()), self.parts()[1]
        values = ops.convert_to_numpy(state).copy()
        # A file without the count is taken to be past its warm-up, as a trained model is.
        values[1] = store["steps"][0] if "steps" in names else self.warmup_steps
        state.assign(values)
        for name, weight in self._unmerged().items():
            if name in names:
                weight.assign(store[name])

    def _unmerged(self) -> dict[str, keras.Variable]:
        """Keras adds LoRA's product to the kernel and loads zeros, which is right only without a cap and noise."""
        owners = [layer for layer in structure.walk(self.parts()[0]) if getattr(layer, "lora_enabled", False)]
        return {f"lora_{i}_{weight.name}": weight for i, owner in enumerate(owners) for weight in owner.weights}
