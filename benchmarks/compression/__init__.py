"""Error against bytes, beside other coders and published results."""
