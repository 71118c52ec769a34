import modfs


def test_dry_run_lists_escaped_names_and_changes_nothing(run_modfs, file_root, gs_root):
    modfs.write_bytes(f"{file_root}/a\x1b[2J", b"123")
    modfs.write_bytes(f"{gs_root}/old", b"")
    result = run_modfs("sync", "--delete", "--dry-run", file_root, gs_root)
    assert result.stdout.splitlines() == [
        f"would copy {gs_root}/a\\x1b[2J",
        f"would delete {gs_root}/old",
        f"{gs_root}: 1 to copy (3 B), 0 unchanged, 1 to delete",
    ]
    assert (result.stderr, modfs.listdir(gs_root)) == ("", ["old"])


def test_an_emptied_source_needs_a_further_flag(run_modfs, file_root, tmp_path):
    modfs.write_bytes(tmp_path / "dst/old", b"", parents=True)
    result = run_modfs("sync", "--delete", file_root, tmp_path / "dst")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert file_root in line
    assert "--allow-empty" in line
    assert modfs.listdir(tmp_path / "dst") == ["old"]
    run_modfs("sync", "--delete", "--allow-empty", file_root, tmp_path / "dst", check=True)
    assert modfs.listdir(tmp_path / "dst") == []
