"""The rules for a disk: links, locks, syncs and odd mounts. They need the `local_path` probe."""
