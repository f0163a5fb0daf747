"""What differs between the models that the commands train: data, network, scores and export."""
