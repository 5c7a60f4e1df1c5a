"""A service's failure is no finding about the data."""

import pytest

import demoreel as dr
from builders import rlds
from builders.command_line import run
from demoreel.storage.locations import forget_listings


@pytest.mark.parametrize("refused", ["dataset_info", "tfrecord-00001"])
def test_a_refusal_is_an_error_and_not_damage(web, tmp_path, refused):
    rlds.write_toy(tmp_path / "toy")
    location = web.put(tmp_path / "toy")
    web.traffic.fail(403, times=1000, match=f"^GET .*{refused}")
    outcome = run("check", location)

    assert outcome.status == 2
    assert "is closed to you" in outcome.err
    web.traffic.heal()
    assert len(dr.check(location).sound()) == 6


def test_a_password_is_not_repeated_in_the_advice(web, tmp_path):
    shards = rlds.write_toy(tmp_path / "toy")
    shards[0].write_bytes(shards[0].read_bytes()[:-9])
    outcome = run("check", web.with_password(web.put(tmp_path / "toy")))

    assert outcome.status == 1 and "dr.check(" in outcome.out
    assert not [secret for secret in web.secrets if secret in outcome.out + outcome.err]


def test_a_shard_that_cannot_be_fetched_is_not_called_sound(web, tmp_path):
    rlds.write_toy(tmp_path / "toy")
    data = dr.open(web.put(tmp_path / "toy"))
    web.traffic.fail(403, times=1000)
    forget_listings(data.path)

    with pytest.raises(dr.DataError, match="is closed to you"):
        dr.check(data, deep=True)
