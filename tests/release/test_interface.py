from pathlib import Path

from tests.release.interface import list_interface


def test_every_released_flag_keyword_and_result_key_remains():
    released = Path(__file__).with_name("interface_0_1.txt").read_text().splitlines()
    assert {"decisiontool train --learner", "train(learner=)", "check_policy.name"} < set(released)
    # The release had these keywords for its own use, and never documented them.
    internal = {"train(only=)", "train(exclude=)"}
    assert set(released) - set(list_interface()) == internal
