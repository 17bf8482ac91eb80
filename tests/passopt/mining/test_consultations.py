"""The episodes that train the advisors, on a real file."""

import numpy as np
import pytest

from passopt.corpus.projects import SourceFile
from passopt.corpus.sampling import TaskSampler
from passopt.corpus.sources import build_corpus
from passopt.mining.consultations import Consultations
from passopt.policy.advice import ADVISOR_FEATURES, LEAVE, TAKE, TRY, reward

SOURCE = """unsigned report(unsigned *, unsigned);
static unsigned low(unsigned x) { return x < 9 ? x : 9; }
static unsigned mix(unsigned *p, unsigned n, int deep) {
    unsigned sum = low(*p);
    if (deep) for (unsigned i = 0; i < n; i++) sum += report(p + i, sum) * low(p[i]) ^ sum >> 3;
    return sum + report(p, n);
}
unsigned first(unsigned *p, unsigned n) { return mix(p, n, 0) + mix(p + 1, low(n), n & 1); }
"""


@pytest.fixture(scope="module")
def consultations(toolchain, pool, tmp_path_factory):
    (path := tmp_path_factory.mktemp("sources") / "steps.c").write_text(SOURCE)
    source = SourceFile("steps", "training", path, path.name, "x86-64", ("--target=x86_64-linux-gnu",))
    corpus, _ = build_corpus([source], tmp_path_factory.mktemp("corpus"), toolchain.compiler, pool)
    return Consultations(TaskSampler(corpus, corpus.entries("training"), toolchain.compiler, pool))


@pytest.mark.parametrize("advisor", ["function", "inlining", "unit"])
def test_an_episode_shows_every_feature_of_each_candidate_and_ends(consultations, advisor):
    episode, rounds = consultations.open(advisor, np.random.default_rng(0)), 0
    while episode.names:
        rows = episode.observations
        assert rows.shape == (len(episode.names), len(ADVISOR_FEATURES[advisor])) and np.isfinite(rows).all()
        assert episode.answer([LEAVE] * len(rows)) == [0] * len(rows)
        assert (rounds := rounds + 1) < 10


@pytest.mark.parametrize("advisor", ["function", "inlining", "unit"])
def test_a_try_earns_what_taking_would_but_for_its_price_and_any_loss(consultations, advisor):
    tried, taken = (consultations.open(advisor, np.random.default_rng(1)) for _ in range(2))
    assert tried.names == taken.names
    few = [at < 3 for at in range(len(tried.names))]
    savings = taken.answer([TAKE if each else LEAVE for each in few])[:3]
    assert any(savings) and taken.tries > 0
    assert tried.answer([TRY if each else LEAVE for each in few])[:3] == [reward(TRY, each, 1) for each in savings]
