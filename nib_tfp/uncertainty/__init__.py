"""Predictions from draws of the weights, and their calibration."""
