"""Reports, shares of bits, and the check of what has seen the data."""
