"""The search for the widths with the least free energy."""
