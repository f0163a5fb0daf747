"""What our models do around Keras' `fit`."""
