"""Intervals, sets, likelihoods and novelty, beside the usual ways to get them."""
