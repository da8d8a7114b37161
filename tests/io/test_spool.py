"""The temporary store of decoded samples."""

import errno
import os
import pickle
import weakref

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from affectnet.io.audio import spool
from affectnet.io.audio.spool import BLOCK_SAMPLES, Spool, SpooledWaveform, get_spool
from affectnet.runtime.prefetch import prefetch_map

WAVEFORM = np.random.default_rng(0).standard_normal(3 * BLOCK_SAMPLES + 5, np.float32)
POSITIONS = st.integers(0, WAVEFORM.size) | st.sampled_from([BLOCK_SAMPLES, 2 * BLOCK_SAMPLES, WAVEFORM.size])


def make_key(number):
    return number.to_bytes(16)


@given(st.lists(POSITIONS, max_size=6).map(sorted), st.tuples(POSITIONS, POSITIONS).map(sorted))
def test_any_range_is_read_back_after_any_chunking(boundaries, sample_range):
    spooled = SpooledWaveform(Spool(), "a")
    blocks = list(spooled.write_through(np.split(WAVEFORM, boundaries)))
    np.testing.assert_array_equal(np.concatenate(blocks), WAVEFORM)
    np.testing.assert_array_equal(spooled.read(*sample_range), WAVEFORM[slice(*sample_range)])
    assert SpooledWaveform(spooled.spool, "b").read(0, 1) is None


@pytest.mark.slow
def test_concurrent_workers_share_their_values_with_the_parent():
    store = Spool()
    list(prefetch_map(lambda number: store.put(make_key(number), bytes([number]) * 99_999), range(60), 3))
    assert [store.get(make_key(number)) for number in range(60)] == [bytes([number]) * 99_999 for number in range(60)]


def test_size_is_limited_by_the_free_disk_space(monkeypatch):
    store = Spool()
    monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result([1, 1, 0, 0, 2500, 0, 0, 0, 0, 0]))
    for number in range(3):
        store.put(make_key(number), bytes(1000))
    assert [store.get(make_key(number)) for number in range(3)] == [bytes(1000), bytes(1000), None]


def test_failed_and_partial_writes_are_misses(monkeypatch):
    def raise_quota_error(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    store = Spool()
    store.put(make_key(0), b"complete")
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", raise_quota_error)
        store.put(make_key(1), b"failed")
        patch.setattr(os, "writev", lambda descriptor, parts: os.write(descriptor, b"".join(parts)[:-3]))
        store.put(make_key(2), b"partial")
    store.put(make_key(3), b"misaligned")
    assert [store.get(make_key(number)) for number in range(4)] == [b"complete", None, None, None]


def test_missing_temporary_directory_disables_the_spool(monkeypatch):
    monkeypatch.setenv("TMPDIR", "missing")
    monkeypatch.setattr("tempfile.tempdir", "missing")
    store = Spool()
    store.put(make_key(0), b"value")
    assert store.get(make_key(0)) is None


def test_file_has_no_name_and_closes_with_the_last_reference(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setattr(spool, "_live_spools", weakref.WeakSet())
    descriptor_count = psutil.Process().num_fds()
    store = get_spool()
    store.put(make_key(0), b"value")
    assert pickle.loads(pickle.dumps(store)) is store
    assert psutil.Process().num_fds() == descriptor_count + 1
    assert not list(tmp_path.iterdir())
    del store
    assert psutil.Process().num_fds() == descriptor_count
