"""Each `--algorithm`'s updater."""

from ppo.learner import Learner
from ppo.learners.a2c import A2cUpdater
from ppo.learners.a3c import A3cUpdater
from ppo.learners.apex import ApexUpdater
from ppo.learners.dqn import DqnUpdater
from ppo.learners.impala import ImpalaUpdater
from ppo.updater import PpoUpdater

LEARNERS: dict[str, type[Learner]] = {
    "ppo": PpoUpdater,
    "a2c": A2cUpdater,
    "a3c": A3cUpdater,
    "impala": ImpalaUpdater,
    "dqn": DqnUpdater,
    "apex": ApexUpdater,
}
