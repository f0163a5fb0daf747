"""What the commands share: flags, error handling, the run loop and its checkpoints."""
