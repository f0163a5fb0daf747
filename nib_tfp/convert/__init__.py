"""From a plain model to a noisy one, and back."""
