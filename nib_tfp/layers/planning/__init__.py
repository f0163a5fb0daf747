"""Choosing each tensor's prior and noise."""
