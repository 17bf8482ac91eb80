"""The losses, and measures of how far a policy has moved: pure functions on tensors."""

from ppo.backend import tf

_IMPOSSIBLE = -1e9  # not minus infinity, which would make the entropy's gradient NaN


def masked_log_softmax(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    return tf.nn.log_softmax(tf.where(masks, logits, _IMPOSSIBLE))


def entropy(log_probabilities: tf.Tensor) -> tf.Tensor:
    return -tf.reduce_mean(tf.reduce_sum(tf.exp(log_probabilities) * log_probabilities, axis=-1))


def clipped_surrogate_loss(ratios: tf.Tensor, advantages: tf.Tensor, clip: float) -> tf.Tensor:
    clipped = tf.clip_by_value(ratios, 1 - clip, 1 + clip)
    return -tf.reduce_mean(tf.minimum(ratios * advantages, clipped * advantages))


def value_loss(values: tf.Tensor, returns: tf.Tensor) -> tf.Tensor:
    return 0.5 * tf.reduce_mean(tf.square(values - returns))


def approximate_kl(log_ratios: tf.Tensor) -> tf.Tensor:
    """From the acting policy to the present one, by an estimator that is never negative."""
    return tf.reduce_mean(tf.exp(log_ratios) - 1 - log_ratios)


def clip_fraction(ratios: tf.Tensor, clip: float) -> tf.Tensor:
    return tf.reduce_mean(tf.cast(tf.abs(ratios - 1) > clip, tf.float32))
