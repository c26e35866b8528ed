import errno
import os

import pytest


@pytest.fixture(params=["ENOSYS", "ENOLCK", "localflock"])
def no_file_locks(request, monkeypatch, tmp_path):
    """As Lustre with no `flock` option, NFS with no lock daemon, and Lustre whose locks are one host's."""
    from mixprep.storage import lock, timed_lock

    def answer(*arguments):
        if request.param != "localflock":
            number = getattr(errno, request.param)
            raise OSError(number, os.strerror(number))

    if request.param == "localflock":
        device = tmp_path.stat().st_dev
        line = f"40 1 {os.major(device)}:{os.minor(device)} / /home rw - lustre mds:/fs rw,localflock\n"
        (mounts := tmp_path.with_name(f"{tmp_path.name}-mounts")).write_text(line)
        monkeypatch.setattr(lock, "_MOUNTS", mounts)
    monkeypatch.setattr("fcntl.flock", answer)
    monkeypatch.setattr("fcntl.lockf", answer)
    monkeypatch.setattr(timed_lock, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(timed_lock, "_POLL_SECONDS", 0.01)
    lock._locks_stay_on_host.cache_clear()
    yield
    lock._locks_stay_on_host.cache_clear()
