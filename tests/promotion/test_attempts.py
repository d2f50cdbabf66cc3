from corrsteer.gate.attempts import AttemptForecast
from corrsteer.promotion.attempts import count_attempts, is_recorded
from corrsteer.registry.event_log import Event


def build_attempt(version, test_size):
    return Event("attempt", version, test_hash=str(test_size), test_size=test_size)


def test_the_count_does_not_restart_when_the_test_split_doubles():
    events = [build_attempt(1, 100), build_attempt(2, 250), build_attempt(3, 400)]
    assert count_attempts(events, 4, "550", 550) == (4, AttemptForecast(5, 150))


def test_judging_again_on_the_same_rows_is_the_same_attempt():
    events = [build_attempt(1, 100), build_attempt(2, 100), build_attempt(3, 100)]
    assert count_attempts(events, 2, "100", 100) == (2, AttemptForecast(4, 0))


def test_scoring_the_champion_again_is_no_attempt():
    events = [build_attempt(1, 100), Event("promote", 1)]
    events += [build_attempt(1, size) for size in range(101, 131)]
    assert count_attempts(events, 1, "131", 131)[0] == 1
    assert count_attempts(events, 2, "131", 131)[0] == 2


def test_a_former_champion_that_challenges_makes_an_attempt():
    events = [build_attempt(1, 100), Event("promote", 1), build_attempt(1, 110)]
    assert is_recorded(events, 1, "110")
    events += [build_attempt(2, 110), Event("promote", 2)]
    assert not is_recorded(events, 1, "110")
    assert count_attempts(events, 1, "110", 110)[0] == 3
