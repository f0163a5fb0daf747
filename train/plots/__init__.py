"""The papers' figures, one function each."""
