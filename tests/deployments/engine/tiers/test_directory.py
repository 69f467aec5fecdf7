"""The directory's files and its size, and errands on a file system that stalls. No vLLM."""

import os
import random
import shutil
import subprocess
import sys
import threading
import time

import pytest

from guiderail.deployments.engine.core.tiers import errand as errands
from guiderail.deployments.engine.core.tiers.budget import Budget
from guiderail.deployments.engine.core.tiers.directory import OWN_FOLDER, Directory
from guiderail.deployments.engine.core.tiers.errand import Crew
from tests.support.tiers import DAMAGES, bytes_in, files_in, most_bytes_in
from tests.support.traffic import wait_until

BLOCK, LIMIT = 1 << 16, 4_000_000
WRITER = """
import os, sys
from guiderail.deployments.engine.core.tiers.directory import Directory
directory = Directory(sys.argv[1], int(sys.argv[2]), b"", 1 << 16)
print(flush=True)
while True:
    try:
        directory.keep([os.urandom(8) for _ in range(5)], lambda key: memoryview(key * 8192))
    except OSError:
        pass
"""


def opened(path, identity=b"model", limit=LIMIT):
    return Directory(str(path), limit, identity, BLOCK)


def block_of(key):
    return memoryview(random.Random(key).randbytes(BLOCK))


def keys(name, count):
    return [f"{name}-{index}".encode() for index in range(count)]


def test_another_replica_reads_a_block_and_another_model_does_not(tmp_path):
    opened(tmp_path).keep([b"a"], block_of)
    assert opened(tmp_path).read(b"a") == block_of(b"a")
    other = opened(tmp_path, b"other")
    assert (other.has(b"a"), other.read(b"a")) == (False, None)
    assert (tmp_path / OWN_FOLDER).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_not_used_and_is_written_again(tmp_path, damage):
    directory, some = opened(tmp_path), keys("a", 3)
    for _ in range(2):
        directory.keep(some, block_of)
    DAMAGES[damage](files_in(tmp_path))
    assert [directory.read(key) for key in some] == [None] * 3
    directory.keep(some, block_of)
    assert [directory.read(key) for key in some] == list(map(block_of, some))


def test_the_least_recently_used_blocks_go_whichever_model_wrote_them(tmp_path):
    old, new = opened(tmp_path, b"old"), opened(tmp_path, b"new")
    # A block is marked once between sweeps, so the first needs enough that is older, even if late.
    opening, ended = keys("opening", 8), keys("ended", 20)
    (tmp_path / "notes.txt").write_text("Not ours.")
    old.keep(ended, block_of)
    for turn in range(60):
        new.keep(opening, block_of if turn == 0 else pytest.fail)
        old.keep(keys(turn, 3), block_of)
        time.sleep(0.005)  # A file's time is as coarse as the kernel's tick.
    assert all(map(new.has, opening))
    assert not any(map(old.has, ended))
    assert LIMIT / 2 < bytes_in(tmp_path) <= LIMIT
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize(
    "mishap",
    [
        lambda root: DAMAGES["zeroed"]([root / "ledger"]),
        lambda root: (root / "ledger").write_text("[46116"),
        lambda root: (root / "ledger").unlink(),
        shutil.rmtree,
    ],
)
def test_the_size_holds_after_the_ledger_is_lost(tmp_path, mishap):
    directory = opened(tmp_path)
    directory.keep(keys("before", 45), block_of)
    mishap(tmp_path / OWN_FOLDER)
    for key in keys("after", 45):
        directory.keep([key], block_of)
        assert bytes_in(tmp_path) <= LIMIT
    assert directory.read(key) == block_of(key)


def test_a_lower_limit_takes_hold_at_the_next_write(tmp_path):
    opened(tmp_path).keep(keys("a", 45), block_of)
    opened(tmp_path, limit=LIMIT // 4).keep([b"b"], block_of)
    assert 0 < bytes_in(tmp_path) <= LIMIT // 4


def test_a_limit_that_holds_next_to_nothing_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"kv_tiers\.directory_gb must hold 4 blocks"):
        opened(tmp_path, limit=3 * BLOCK)


def test_a_writer_that_has_lost_its_room_to_a_sweep_writes_no_more(tmp_path):
    budget = Budget(tmp_path, LIMIT)
    with (
        budget.room(LIMIT * 2 // 3) as frozen,
        budget.room(LIMIT * 2 // 3),
        pytest.raises(FileNotFoundError),
    ):
        (frozen / "block").write_bytes(b"late")


def test_writers_that_race_and_are_killed_stay_under_the_size_together(tmp_path):
    def start():
        command = [sys.executable, "-c", WRITER, tmp_path, str(LIMIT)]
        writer = subprocess.Popen(command, stdout=subprocess.PIPE)
        with writer.stdout:
            writer.stdout.readline()
        return writer

    writers, most = [start() for _ in range(3)], 0
    try:
        for index in range(6):
            most = max(most, *(most_bytes_in(tmp_path, writers) for _ in range(15)))
            writers[index % 3].kill()
            writers[index % 3].wait()
            writers[index % 3] = start()
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    assert LIMIT / 2 < most <= LIMIT
    directory = opened(tmp_path)
    directory.keep(keys("last", 120), block_of)
    assert all(map(directory.has, keys("last", 120)[-10:]))
    assert os.listdir(tmp_path / OWN_FOLDER / "drafts") == []


@pytest.fixture
def mount(monkeypatch):
    """Work waits for this, as for a mount that hangs."""
    monkeypatch.setattr(errands, "STALL_S", 0.3)
    answers = threading.Event()
    yield answers
    answers.set()


def test_a_stalled_errand_is_given_up_for_good_and_its_crew_rests_until_it_returns(mount):
    def work(errand, some):
        mount.wait()
        with errand.step():
            errand.results |= dict.fromkeys(some, True)

    crew = Crew("read", is_patient=True)
    stalled = crew.start(work, [b"a"])
    assert not stalled.is_over()
    wait_until(stalled.is_over, 10)
    assert crew.start(work, [b"b"]).is_given_up
    mount.set()
    wait_until(lambda: not stalled.is_working(), 10)
    assert stalled.results == {}
    later = crew.start(work, [b"c"])
    later.parts[0].result()
    assert (later.is_over(), later.results) == (True, {b"c": True})


@pytest.mark.parametrize("is_patient", [True, False])
def test_behind_slow_work_only_a_patient_errand_keeps_its_place(mount, is_patient):
    def slow(errand, _):
        while not mount.wait(0.01):
            with errand.step():
                pass

    crew = Crew("read", is_patient=is_patient)
    crew.start(slow, keys("a", 1000))
    queued = crew.start(slow, [b"b"])
    time.sleep(0.4)
    assert queued.is_over() != is_patient


def test_an_error_ends_an_errand_and_is_logged(caplog):
    errand = Crew("write", is_patient=False).start(lambda *_: os.stat("/no/such/file"), [b"a"])
    errand.parts[0].result()
    assert errand.is_over() and errand.is_given_up
    assert "Cannot write the KV directory: FileNotFoundError" in caplog.text
