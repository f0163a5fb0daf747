import dataclasses

import pytest

from train.run import flags


def test_a_field_that_is_no_flag_is_named():
    with pytest.raises(TypeError, match=r"Settings\.model is no flag"):
        flags.parser("new", None, dataclasses.make_dataclass("Settings", [("model", str, "x")]))
