"""TensorFlow, loaded quietly and with one thread: the networks are small, and compiling needs the cores.

Nothing names a device, so TensorFlow puts the networks on its first GPU if it sees one.
"""

import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # else it takes all of the memory
os.environ["KERAS_BACKEND"] = "tensorflow"  # whatever the user has chosen for other work

import keras
import tensorflow as tf

keras.config.set_floatx("float32")
tf.get_logger().setLevel("ERROR")
tf.config.experimental.enable_tensor_float_32_execution(False)  # a GPU must agree with the workers' NumPy

__all__ = ["keras", "tf", "traced"]


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` to a graph that serves batches of any size, and that takes and returns NumPy arrays."""
    graph = tf.function(function, autograph=False, reduce_retracing=True)
    return lambda *arguments: tf.nest.map_structure(lambda tensor: tensor.numpy(), graph(*arguments))
