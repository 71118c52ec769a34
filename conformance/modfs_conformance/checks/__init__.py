"""The checks: those of a filesystem in `stores`, and those of a device in `devices`."""
