"""λ and α, from the architecture alone."""
