"""Training policies: the only package that uses TensorFlow."""
