"""The noise: its random numbers, the channel, the priors, and its fast forms."""
