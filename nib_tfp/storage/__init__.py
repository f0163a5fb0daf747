"""Exports, their cards, checkpoints, and writes that happen whole or not at all."""
