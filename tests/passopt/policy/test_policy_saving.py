import os

from passopt.policy.network import SPEC_FILE, load_policy


def test_new_weights_and_their_spec_are_on_the_disk_before_the_old_weights_go(tmp_path, monkeypatch):
    (old := tmp_path / "weights-old.npz").touch()
    synced, fsync = [], os.fsync

    def noting(descriptor):
        assert old.exists()
        synced.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    load_policy().save(tmp_path)
    (weights,) = tmp_path.glob("weights-*.npz")
    assert synced == [path.stat().st_ino for path in (weights, tmp_path, tmp_path / SPEC_FILE, tmp_path)]
