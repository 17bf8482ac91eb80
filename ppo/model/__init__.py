"""The networks in TensorFlow: their first weights, their samples and their losses."""
