"""Writing an object, or appending to one."""
