"""The public names and the settings."""

import random
import sys
from datetime import timedelta

import pytest

import lit_gpuguard
from lit_gpuguard import SettingError
from lit_gpuguard.settings import OFF, Settings, parse_duration

pytestmark = pytest.mark.oldest


def test_the_public_names():
    exported = {name: getattr(lit_gpuguard, name) for name in lit_gpuguard.__all__}
    errors = {name for name, value in exported.items() if isinstance(value, type) and issubclass(value, Exception)}
    assert all(issubclass(exported[name], lit_gpuguard.GPUGuardError) for name in errors)
    assert set(exported) - errors == {
        *("SafeDDP", "HangWatchdog", "JITPrebuild", "DeviceGuard", "EvenSteps"),
        *("prebuild", "guard_jit", "expect_slow", "apply_nccl_preset", "claim_gpus", "same_on_all_ranks"),
    }


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(90, 90), ("90", 90), ("90s", 90), (" 5 MIN ", 300), ("2h", 7200), ("1.5m", 90), (timedelta(hours=1), 3600)]
    + [(off, OFF) for off in ("off", "Off", False)],
)
def test_durations(value, seconds):
    assert parse_duration("x", value) == seconds


@pytest.mark.parametrize("value", [0, -1, "0s", "soon", "5 weeks", "", True, float("nan"), [1], timedelta(0)])
def test_bad_durations_name_the_setting(value):
    with pytest.raises(ValueError, match="hang_timeout="):
        Settings.resolve(hang_timeout=value)


def test_any_text_is_a_positive_duration_or_a_clear_error():
    rng = random.Random(0)
    for _ in range(3000):
        try:
            assert parse_duration("x", "".join(rng.choices("0123456789.e-+ smhinof", k=rng.randrange(6)))) > 0
        except SettingError as error:
            assert "Write it like" in str(error)


def test_an_argument_beats_the_environment_and_none_does_not(clean_environment):
    clean_environment |= {
        "GPUGUARD_HANG_TIMEOUT": "1min",
        "GPUGUARD_BARRIER_TIMEOUT": "1min",
        "GPUGUARD_ACTION": "WARN",
    }
    assert Settings.resolve(hang_timeout=5, barrier_timeout=None) == Settings(5, 60, None, "warn")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("GPUGUARD_HANG_TIMOUT", "5", "GPUGUARD_HANG_TIMEOUT"),
        ("GPUGUARD_ACTION", "wran", "Did you mean 'warn'"),
        ("GPUGUARD_LOG_LEVEL", "degub", "Did you mean 'debug'"),
    ],
)
def test_a_mistake_in_the_environment(clean_environment, variable, value, message):
    clean_environment[variable] = value
    with pytest.raises(SettingError, match=message):
        Settings.resolve()


def test_expect_slow_needs_a_label_and_does_nothing_outside_a_job():
    with pytest.raises(SettingError, match="needs a label"):
        lit_gpuguard.expect_slow(print)
    doubled = lit_gpuguard.expect_slow("doubling", "1min")(lambda number: 2 * number)
    assert [doubled(1), doubled(2)] == [2, 4]


def test_elsewhere_than_linux_it_warns_and_is_stock(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.warns(UserWarning, match="Linux only"):
        assert lit_gpuguard.claim_gpus(1) == []
