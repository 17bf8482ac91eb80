import pytest

from cli.serve import _warn_of_bad_pipelines


def test_only_a_pipeline_that_llvm_refuses_gets_a_warning(pool):
    with pytest.warns(UserWarning, match="no-such-pass") as caught:
        _warn_of_bad_pipelines(["reg2mem", "no-such-pass"], pool)
    assert len(caught) == 1
