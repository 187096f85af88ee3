"""An export replaces or removes only the files of an earlier export."""

import json
from pathlib import Path

import pytest

from app.errors import LabError
from app.files.export.directory import ExportDirectory
from app.files.export.writers import format_file_names
from app.lab import Lab
from app.procedures.events import Monitor, Replacing
from tests.support.simulated_bench import create_small_config, generate_spot_targets


def write_user_files(*names):
    Path("out").mkdir(exist_ok=True)
    for name in names:
        Path("out", name).write_text("measured")


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("what", "names"),
    [("matrix", ["matrix.mat"]), ("masks", ["mask-00001.bmp", "masks.h5"]), ("plots", ["events.csv"])],
)
def test_export_keeps_user_files_with_similar_names(run, what, names, overwrite):
    write_user_files(*names)
    result = Lab.export(run, "out", what=what, overwrite=overwrite)
    assert [Path("out", name).read_text() for name in names] == ["measured"] * len(names)
    assert (result.removed, result.replaced, result.unrelated) == ([], [], [] if what == "plots" else names)


def test_export_overwrite_removes_only_unchanged_earlier_files(run):
    Lab.export(run, "out", "png")
    Lab.export(run, "out", "mat")
    write_user_files("mask-00004.png")
    Lab(create_small_config()).control(run, generate_spot_targets(2)[::-1], rounds=1)
    expected = (
        "replace mask-00000.png, mask-00001.png, masks.json, and remove mask-00002.png, mask-00003.png, masks.mat"
    )
    with pytest.raises(LabError, match=expected):
        Lab.export(run, "out", "png")

    announcements = []

    def record_announcement(event):
        if isinstance(event, Replacing):
            announcements.append((event.message, Path("out/masks.mat").exists()))

    result = Lab.export(run, "out", "png", overwrite=True, monitor=Monitor(record_announcement))
    assert (result.removed, result.unrelated) == (["mask-00002.png", "mask-00003.png", "masks.mat"], ["mask-00004.png"])
    assert announcements[1] == (f"Removing the earlier export's {', '.join(result.removed)} in out.", True)
    assert sorted(path.name for path in Path("out").iterdir()) == [*result.files[:2], "mask-00004.png", "masks.json"]


def test_write_files_sidecar_entry_outside_directory_is_ignored():
    destination = ExportDirectory(Path("out"), True, print)
    destination.write_files("a.json", {"version": 1}, [("a.bin", b"data")])
    Path("thesis.bin").write_bytes(b"data")
    checksum = json.loads(Path("out/a.json").read_text())["checksums"]["a.bin"]
    Path("out/a.json").write_text(json.dumps({"checksums": {"../thesis.bin": checksum}}))
    assert destination.write_files("a.json", {"version": 2}, [("b.bin", b"")])["removed"] == []
    assert Path("thesis.bin").exists()


def test_format_file_names_abbreviates_only_consecutive_numbers():
    names = [f"mask-{index:05}.png" for index in (0, 1, 2, 3, 7)] + ["masks.json"]
    assert format_file_names(names) == "mask-00000.png to mask-00003.png, mask-00007.png, masks.json"
