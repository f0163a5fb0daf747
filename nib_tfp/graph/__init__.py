"""Walking, copying and running Keras models. Only this package reads private attributes of Keras."""
