"""The losses, and measures of how far a policy has moved: pure functions on tensors."""

from ppo.model.backend import tf

_IMPOSSIBLE = -1e9  # not minus infinity, which would make the entropy's gradient NaN


def masked_log_softmax(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    return tf.nn.log_softmax(tf.where(masks, logits, _IMPOSSIBLE))


def repeat_log_softmax(logits: tf.Tensor, repeats: tf.Tensor) -> tf.Tensor:
    """Return the log-probability of each number of repeats. The first is certain where `repeats` is 0 (no choice)."""
    return masked_log_softmax(logits, (repeats[:, None] > 0) | tf.equal(tf.range(tf.shape(logits)[1]), 0))


def entropy(log_probabilities: tf.Tensor) -> tf.Tensor:
    return -tf.reduce_mean(tf.reduce_sum(tf.exp(log_probabilities) * log_probabilities, axis=-1))


def clipped_surrogate_loss(ratios: tf.Tensor, advantages: tf.Tensor, clip: float) -> tf.Tensor:
    clipped = tf.clip_by_value(ratios, 1 - clip, 1 + clip)
    return -tf.reduce_mean(tf.minimum(ratios * advantages, clipped * advantages))


def policy_gradient_loss(log_probabilities: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    return -tf.reduce_mean(log_probabilities * advantages)


def value_loss(values: tf.Tensor, returns: tf.Tensor, weights: tf.Tensor = 1.0) -> tf.Tensor:
    return 0.5 * tf.reduce_mean(weights * tf.square(values - returns))


def duelling_values(values: tf.Tensor, advantages: tf.Tensor, masks: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """Return the Q-values of `actions`: the state's value, less what each falls short of the best legal action."""
    best = tf.reduce_max(tf.where(masks, advantages, _IMPOSSIBLE), axis=1)
    return values + tf.gather(advantages, actions, batch_dims=1) - best


def huber_loss(errors: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    sizes = tf.abs(errors)
    return tf.reduce_mean(weights * tf.where(sizes < 1, 0.5 * tf.square(errors), sizes - 0.5))


def approximate_kl(log_ratios: tf.Tensor) -> tf.Tensor:
    """Estimate the KL divergence from the acting policy to the present one, in a way that is never negative."""
    return tf.reduce_mean(tf.exp(log_ratios) - 1 - log_ratios)


def clip_fraction(ratios: tf.Tensor, clip: float) -> tf.Tensor:
    return tf.reduce_mean(tf.cast(tf.abs(ratios - 1) > clip, tf.float32))
