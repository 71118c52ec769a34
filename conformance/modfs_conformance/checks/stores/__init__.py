"""The checks of a filesystem.

Each module whose name has no leading underscore is an area of the contract, and lends the area
its name. The folders only sort the modules: no report names them, and `-k` does not match them.
"""
