from dyn_cli.launcher.supervisor import compute_backoff_s


def test_the_backoff_doubles_up_to_half_a_minute():
    assert list(map(compute_backoff_s, range(9))) == [0, 0, 1, 2, 4, 8, 16, 30, 30]
