from modfs_conformance.checks.outcomes import Outcomes


class TestBundledSchemes(Outcomes):
    pass
