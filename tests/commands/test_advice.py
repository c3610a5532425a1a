"""What `benchmark` makes of the rates that it measured."""

import logging

import pytest

from maskwork.commands.benchmark.advice import advise
from maskwork.datasets.decode import native
from tests import runs


def advice(largest="decoding", data=100, step=300, **changes):
    job = runs.job("mae", input_size=224)
    job = job._replace(config=job.config.replace(data_path="photos"), execution=job.execution._replace(**changes))
    found = advise(job, 16, {"samples_per_s": data, "time_shares": {largest: 0.9}}, {"samples_per_s": step})
    return f"{found['limit']}: {found['advice']}"


def test_the_slower_side_is_the_limit():
    assert "--compile" in advice(data=301, device="cuda")
    assert advice(data=301).startswith("device") and "--compile" not in advice(data=301)
    assert advice(data=299, device="cuda", workers=2) == "host: Raise --num_workers to 3."
    assert advice(data=1, device="cuda", workers=2) == "host: Raise --num_workers to 15."


@pytest.mark.parametrize(("largest", "cure"), [("decoding", "--short_side 256"), ("augmentation", "--aa")])
def test_the_cure_follows_the_largest_stage_once_the_kernels_are_built(largest, cure, either_way):
    assert (cure if either_way else native.CURE) in advice(largest)


def test_doctor_says_whether_the_kernels_are_built(either_way, cli):
    assert ("python3-dev" in "".join(cli("doctor")[1:])) != either_way


def test_a_run_on_files_says_once_that_the_kernels_are_missing(either_way, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    runs.job("mae", data_path=runs.make_pictures(tmp_path, 16))
    assert caplog.text.count(native.CURE) == (not either_way)
