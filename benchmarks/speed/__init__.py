"""Times us beside the peers and the same networks without noise."""
