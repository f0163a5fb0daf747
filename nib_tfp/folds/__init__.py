"""Several small networks that train at once, each without one fold of the rows, so that no row is only validation."""
