"""What the commands share: flags, error handling, and the claim on an output. It imports no job."""
