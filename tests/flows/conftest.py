from contextlib import ExitStack

import pytest

from crewledger.flows import Entry, Policy, Runtime


@pytest.fixture
def open_runtime(tmp_path):
    """Runtimes over one state directory. The crew "it" has the given policy, and "other" has none."""
    with ExitStack() as opened:

        def open_(target, **policy):
            registry = {"it": Entry(target, policy=Policy(**policy)), "other": target}
            return opened.enter_context(Runtime(registry, tmp_path / "state"))

        yield open_
