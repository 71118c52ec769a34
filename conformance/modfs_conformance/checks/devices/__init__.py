"""The checks of a device, one module for each area."""
