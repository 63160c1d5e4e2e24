"""What a report makes of given numbers."""

import numpy as np
import pytest

from expertway import InvalidArgumentError
from expertway.statistics import PeerStatistics, Report, Statistics

RANKS = 8
NODES = [0] * 4 + [1] * 4


def noise(level=0.01):
    return np.random.default_rng(0).uniform(level / 2, level, (RANKS, RANKS)) * (1 - np.eye(RANKS))


def totals_of(late, link=None):
    """From shares of one second."""
    link = np.zeros_like(late) if link is None else link
    return [
        Statistics(
            rank,
            1.0,
            100,
            [0] * rank + [10 + rank],
            [
                PeerStatistics(8, 16, 0, int(1e9 * late[rank, peer]), int(1e9 * link[rank, peer]))
                for peer in range(RANKS)
            ],
        )
        for rank in range(RANKS)
    ]


def with_slow(**shares):
    lateness = np.array([shares.get(f"rank{rank}", 0) for rank in range(RANKS)])
    return noise() + (lateness - lateness[:, None]).clip(0)


@pytest.mark.parametrize("level", [0, 0.01, 0.6])
def test_even_waits_name_nobody_however_long(level):
    report = Report(totals_of(noise(level), noise(level / 2)), NODES)
    assert report.findings() == ["No rank or link stands out."]


def test_equally_slow_ranks_are_both_named():
    report = Report(totals_of(with_slow(rank2=0.3, rank5=0.31)))
    assert [each.rank for each in report.slow_ranks] == [5, 2]
    assert report.findings()[0] == "Rank 5 is slow: the others lost 31% of their time to it, mostly before combine."


def test_the_threshold_decides_about_a_small_loss():
    totals = totals_of(with_slow(rank2=0.04))
    assert not Report(totals).slow_ranks
    assert [each.rank for each in Report(totals, threshold=0.02).slow_ranks] == [2]


def test_links_that_are_all_busy_do_not_hide_a_slow_rank():
    report = Report(totals_of(with_slow(rank2=0.1), 0.4 + noise()), NODES)
    assert [each.rank for each in report.slow_ranks] == [2]
    assert not report.slow_links


def test_a_slow_nic_is_all_its_links():
    link = noise()
    link[:4, 6] = link[6, :4] = 0.2
    report = Report(totals_of(noise(), link), NODES)
    assert len(report.slow_links) == 8
    assert all(6 in (each.sender, each.receiver) for each in report.slow_links)
    assert report.findings()[-1] == "4 more stand out."


def test_a_masked_rank_may_be_missing():
    report = Report(totals_of(with_slow(rank2=0.3))[1:], [-1, *NODES[1:]])
    assert [each.rank for each in report.slow_ranks] == [2]
    assert "Expert 7 is the busiest: 17 tokens" in str(report)


def test_bad_input_is_named():
    totals = totals_of(noise())
    with pytest.raises(InvalidArgumentError, match="threshold is 5"):
        Report(totals, threshold=5)
    with pytest.raises(InvalidArgumentError, match=r"ranks \['0 of 8', '0 of 8'\]"):
        Report([totals[0]] * 2)
    with pytest.raises(InvalidArgumentError, match=r"nodes is \[0\]"):
        Report(totals, [0])
    with pytest.raises(InvalidArgumentError, match="field is 'bytes'"):
        Report(totals).table("bytes")
    with pytest.raises(InvalidArgumentError, match="of rank 1 of 8; expected rank 0"):
        totals[0] - totals[1]
    with pytest.raises(InvalidArgumentError, match="do not precede"):
        totals[0] - totals_of(noise(0.1))[0]


def test_the_heat_map_is_darkest_at_the_slow_rank_and_link(tmp_path):
    pytest.importorskip("matplotlib")
    from expertway.statistics.heat_map import draw

    link = noise()
    link[1, 6] = 0.1
    report = Report(totals_of(with_slow(rank5=0.3), link), NODES)
    figure = draw(report)
    ranks, links, _bytes = (axes.images[0].get_array() for axes in figure.axes if axes.images)
    assert ranks.mean(axis=0).argmax() == 5
    assert np.unravel_index(links.argmax(), links.shape) == (1, 6)
    assert "Rank 5 (node 1) is slow" in figure.get_suptitle()
    report.plot(tmp_path / "waits.png")
    assert (tmp_path / "waits.png").read_bytes().startswith(b"\x89PNG")
