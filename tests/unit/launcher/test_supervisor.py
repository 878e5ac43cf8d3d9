from dyn_cli.launcher.supervisor import compute_backoff_s


def test_the_backoff_doubles_up_to_half_a_minute():
    assert list(map(compute_backoff_s, range(9))) == [0, 0, 1, 3, 9, 27, 30, 30, 30]
