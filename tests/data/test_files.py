"""A kill is not a power cut: these check the order in which things reach the disk."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from latentpilot.data import Dataset, DatasetWriter, LatentpilotError
from latentpilot.data.dataset.shard import DATASET_FILES
from latentpilot.data.spec import infer_spec
from latentpilot.data.system.files import WRITER, atomic, check_file_free, claim, discard, write_text
from latentpilot.data.system.folders import Contents, OutputFolder


def write_frames(folder, value, shards=2):
    with DatasetWriter(folder, {"image": infer_spec((16, 16), "uint8")}) as writer:
        for _ in range(shards):
            writer.add(0, {"image": np.full((16, 16), value, np.uint8)})
            writer.flush()


@pytest.fixture
def events(monkeypatch):
    log, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda handle: (log.append(("sync", os.fstat(handle).st_ino)), fsync(handle)))
    monkeypatch.setattr(os, "replace", lambda old, new: (log.append(("name", os.stat(old).st_ino)), replace(old, new)))
    return log


@pytest.mark.skipif(os.name != "posix", reason="folders cannot be synced")
@pytest.mark.parametrize("kind", ["file", "shard"])
def test_new_folders_then_contents_then_the_name_then_its_folder_are_synced(tmp_path, events, kind):
    folder = tmp_path / "new" / "newer"
    if kind == "shard":
        write_frames(folder, 1, shards=1)
    else:
        with atomic(folder / "file") as temporary:
            temporary.write_text("whole")
    top, new, newer, file = (path.stat().st_ino for path in (tmp_path, folder.parent, folder, *folder.iterdir()))
    assert events == [("sync", top), ("sync", new), ("sync", file), ("name", file), ("sync", newer)]


def test_a_replacement_that_dies_at_any_step_leaves_the_old_or_the_new_whole(tmp_path, monkeypatch):
    class Died(BaseException):
        pass

    def dying(original):
        def call(*args, **kwargs):
            calls.append(original)
            if len(calls) > allowed:
                raise Died
            return original(*args, **kwargs)

        return call

    seen = []
    for allowed in range(100):
        folder, calls = tmp_path / str(allowed), []
        write_frames(folder, 1, shards=3)
        (folder / "notes.txt").write_text("mine")
        output = OutputFolder(folder, DATASET_FILES, force=True).__enter__()
        write_frames(output.path, 2)
        with monkeypatch.context() as patch:
            for owner, name in ((os, "rename"), (os, "replace"), (os, "link"), (Path, "unlink"), (shutil, "rmtree")):
                patch.setattr(owner, name, dying(getattr(owner, name)))
            try:
                output.__exit__(None)
                break
            except Died:
                pass
        seen.append(Dataset(folder).frames(slice(None))[:, 0, 0, 0].tolist())
        with OutputFolder(folder, DATASET_FILES, force=True) as again:
            write_frames(again.path, 3, shards=1)
        assert len(Dataset(folder)) == 1 and (folder / "notes.txt").read_text() == "mine"
    assert seen[0] == [1, 1, 1] and all(frames == [2, 2] for frames in seen[1:]) and len(seen) > 8
    assert len(list(folder.iterdir())) == 3


def test_force_replaces_only_our_own_files(tmp_path):
    (tmp_path / "notes.html").write_text("latentpilot is what I use")
    with pytest.raises(LatentpilotError, match="did not write it"):
        check_file_free(tmp_path / "notes.html", force=True)
    (tmp_path / "film.mp4").write_bytes(bytes(3 << 20) + WRITER.encode())
    check_file_free(tmp_path / "film.mp4", force=True)


NOTES = Contents(("result",), ("log",), lambda path: False)


def test_the_record_outlasts_a_kill_and_leaves_other_files_alone(tmp_path):
    killed = tmp_path / "killed"
    with OutputFolder(tmp_path / "live", NOTES, force=False) as output:
        write_text(output.path / "result", "old")
        for name in ("part-1", "part-2"):
            claim(output.path / name).write_text("old")
        (output.path / "part-mine").write_text("mine")
        with pytest.raises(LatentpilotError, match="did not write it"):
            write_text(output.path / "part-mine", "ours")
        shutil.copytree(output.path, killed)
        discard(output.path, "part-*")
        assert [path.name for path in output.path.glob("part-*")] == ["part-mine"]
    write_text(killed / "export", "mine")
    with OutputFolder(killed, NOTES, force=True) as output:
        write_text(output.path / "result", "new")
        (output.path / "note").write_text("mine")
    left = {path.relative_to(killed).as_posix(): path.read_text() for path in killed.rglob("[!.]*") if path.is_file()}
    assert left == {"result": "new", "part-mine": "mine", "export": "mine", "unfinished/note": "mine"}
    (killed / "result").write_text("own")
    with pytest.raises(LatentpilotError, match="result already exists, and latentpilot did not write it"):
        OutputFolder(killed, NOTES, force=True)


def test_a_failed_write_to_an_open_file_names_its_folder(tmp_path):
    with pytest.raises(OSError, match="agent"), OutputFolder(tmp_path / "agent", NOTES, force=False):
        raise OSError(28, "No space left on device")
