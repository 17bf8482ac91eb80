"""TensorFlow, loaded quietly and with one thread: the networks are small, and compiling needs the cores."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")

import tensorflow as tf

tf.get_logger().setLevel("ERROR")

__all__ = ["tf"]
