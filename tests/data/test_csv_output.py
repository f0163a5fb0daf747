"""Results stay text or numbers in a spreadsheet, and never replace a file with half of one."""

import csv
from unittest import mock

import numpy as np
import pytest

from train.data.output import write_csv


def test_text_stays_text_and_numbers_stay_numbers(tmp_path):
    path = tmp_path / "new" / "out.csv"
    texts = ["=1+1", " @a", "-b", "+c", "-1", 'é,"\n']
    write_csv(path, {"=name": texts, "value": np.array([-0.1, -1e-9, 2, np.nan, 0, 1], np.float32)})
    with path.open(encoding="utf-8-sig", newline="") as file:
        names, values = zip(*csv.reader(file), strict=True)
    assert names == ("'=name", "'=1+1", "' @a", "'-b", "'+c", "-1", 'é,"\n')
    assert values == ("value", "-0.1", "-1e-09", "2.0", "", "0.0", "1.0")


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "out.csv"
    write_csv(path, {"a": [1]})
    with mock.patch("os.fsync", side_effect=OSError(28, "No space")), pytest.raises(ValueError, match="No space"):
        write_csv(path, {"a": [2]})
    assert path.read_text() == "a\n1\n" and list(tmp_path.iterdir()) == [path]


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="not a regular file"):
        write_csv(tmp_path, {"a": [1]})
    with pytest.raises(ValueError, match="equally long"):
        write_csv(tmp_path / "out.csv", {"a": [1], "b": []})
