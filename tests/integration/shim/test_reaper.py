"""No exit code is lost, and no command starts twice, when the shim alone is killed."""

import itertools
import os
import random
import signal

import psutil
import pytest

from gridgate.shim.client import ShimConnectionError, stop_shim
from gridgate.shim.protocol import Cancel
from tests.harness import wait_until
from tests.harness.system import is_alive
from tests.integration.shim.driver import get_outcomes

# Kills the shim at the crash point whose number is in the file `countdown`. There is one before and one after each
# call that changes the spool or the process table.
CRASH_AT_COUNTDOWN = """
import os, pathlib, signal, subprocess

countdown = pathlib.Path(__file__).with_name("countdown")

def pass_crash_point():
    if countdown.exists():
        if remaining_count := int(countdown.read_text()):
            countdown.write_text(str(remaining_count - 1))
        else:
            countdown.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

def add_crash_points(module, name):
    function = getattr(module, name)

    def call(*arguments, **options):
        pass_crash_point()
        result = function(*arguments, **options)
        pass_crash_point()
        return result

    setattr(module, name, call)

for name in ("write", "rename", "waitpid"):
    add_crash_points(os, name)
add_crash_points(subprocess, "Popen")
"""


def wait_for_report_after_kills(shim, serial):
    while True:
        try:
            return shim.wait_for_report(serial)
        except ShimConnectionError:
            shim.reconnect()
            if not (report := shim.client.adopt([serial])[0]).running_attempt:
                return report


def test_a_kill_at_each_step_of_a_launch_loses_nothing(shim, marks, monkeypatch):
    shim.restart_with_startup_code(monkeypatch, CRASH_AT_COUNTDOWN)
    countdown, started_points = shim.work_directory / "countdown", []
    for point in itertools.count():
        shim.run_commands("true")  # With the account cached, the next launch is a direct spawn.
        countdown.write_text(str(point))
        serial = shim.start_commands(f"{marks.build_write_command(point)}; echo out; exit {point + 1}")
        report = wait_for_report_after_kills(shim, serial)
        assert report.is_remainder_unstarted
        if report.results:
            started_points.append(str(point))
            assert (get_outcomes(report), shim.read_output(serial)) == ([("exited", point + 1)], "out\n")
        if countdown.exists():
            break
    assert marks.read_lines() == started_points
    # The points before the spawn: two for each of the records `accepted` and `starting`, and one for Popen.
    assert started_points == [str(number) for number in range(5, point + 1)] and point > 15


def test_an_exit_code_survives_several_shims(shim, marks):
    serial = shim.start_commands(marks.wrap_command(f"echo before; {marks.build_wait_command()}; echo after; exit 7"))
    marks.wait_for("start")
    for _ in range(2):
        shim.kill_shim()
    marks.open_gate()
    assert get_outcomes(shim.wait_for_report(serial)) == [("exited", 7)]
    assert shim.read_output(serial) == "before\nafter\n"


def test_an_inherited_command_is_canceled_or_times_out(shim, marks):
    command = f"{marks.build_write_command('start')}; exec sleep 600"
    canceled_serial, limited_serial = shim.start_commands(command), shim.start_commands(command, time_limit=1)
    marks.wait_for("start", 2)
    shim.kill_shim()
    shim.client.send([Cancel(canceled_serial)])
    assert get_outcomes(wait_for_report_after_kills(shim, canceled_serial)) == [("canceled", 143)]
    wait_until(lambda: not shim.client.adopt([limited_serial])[0].running_attempt)
    assert get_outcomes(shim.client.adopt([limited_serial])[0]) == [("timed_out", 143)]


def test_a_command_that_exits_0_after_a_cancel_stays_canceled(shim, marks):
    trap = f"trap 'kill -9 {shim.pid}; exit 0' TERM"
    serial = shim.start_commands(f"{trap}; {marks.build_write_command('start')}; {marks.build_wait_command()}")
    marks.wait_for("start")
    shim.client.send([Cancel(serial)])
    assert get_outcomes(wait_for_report_after_kills(shim, serial)) == [("canceled", 0)]


def test_an_exit_code_survives_a_kill_while_the_commands_orphan_is_terminated(shim, marks):
    orphan = f"trap 'kill -9 {shim.pid}' TERM; touch ready; while true; do sleep 0.05; done"
    wait_command = "until [ -e ready ]; do sleep 0.01; done"
    serial = shim.start_commands(f"({orphan}) & {marks.build_write_command('$!')}; {wait_command}; exit 9")
    assert get_outcomes(wait_for_report_after_kills(shim, serial)) == [("exited", 9)]
    assert not is_alive(int(marks.read_lines()[0]))


def test_a_shim_without_a_reaper_finishes_its_commands_and_is_replaced(shim, marks):
    serial, pid = shim.start_commands(marks.wrap_command(f"{marks.build_wait_command()}; exit 5")), shim.pid
    marks.wait_for("start")
    os.kill(shim.reaper_pid, signal.SIGKILL)
    marks.open_gate()
    assert get_outcomes(shim.wait_for_report(serial)) == [("exited", 5)]
    wait_until(lambda: not is_alive(pid))
    shim.reconnect()
    assert str(shim.spool.path) in psutil.Process(shim.reaper_pid).cmdline()


def test_an_inherited_attempt_ends_even_if_the_reaper_dies_too(shim, marks):
    serial = shim.start_commands(marks.wrap_command(marks.build_wait_command()))
    marks.wait_for("start")
    shim.kill_shim()
    os.kill(shim.reaper_pid, signal.SIGKILL)
    marks.open_gate()
    assert get_outcomes(shim.wait_for_report(serial)) == [("vanished", None)]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_the_reaper_is_small_and_exits_with_its_shim(shim, is_restarted):
    if is_restarted:
        shim.kill_shim()
    reaper = psutil.Process(shim.reaper_pid)
    wait_until(lambda: "-S" in reaper.cmdline())
    assert shim.read_output(shim.run_commands("ls /proc/$$/fd; true").serial).split() == ["0", "1", "2"]
    assert sum(region.anonymous for region in reaper.memory_maps()) < 5e6
    stop_shim(shim.spool)
    wait_until(lambda: not is_alive(reaper))


def test_seeded_kills_during_a_sweep_lose_no_exit_code(make_cluster, marks):
    cluster, rng, subjob_count = make_cluster(nodes={"n": 4}), random.Random(12), 1500
    job = cluster.submit(f"{marks.build_write_command('{}')}; exit $(({{}} % 100))", sweep=range(subjob_count))
    for mark_count in sorted(rng.sample(range(1, subjob_count - 500), 6)):
        marks.wait_for("", mark_count)
        pid = wait_until(cluster.find_shim).pid
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(pid))  # noqa: B023
    job.wait(60)
    assert sorted(map(int, marks.read_lines())) == list(range(subjob_count))
    assert [subjob.exit_code for subjob in job.subjobs()] == [index % 100 for index in range(subjob_count)]
