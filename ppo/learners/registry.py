"""The learner of each `--algorithm`."""

from ppo.learner import Learner
from ppo.learners.actor_critic import A2cLearner, A3cLearner, ImpalaLearner
from ppo.learners.dqn import ApexLearner, DqnLearner
from ppo.learners.ppo import PpoLearner

LEARNERS: dict[str, type[Learner]] = {
    "ppo": PpoLearner,
    "a2c": A2cLearner,
    "a3c": A3cLearner,
    "impala": ImpalaLearner,
    "dqn": DqnLearner,
    "apex": ApexLearner,
}
