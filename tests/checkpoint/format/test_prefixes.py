import pytest

from modfs.checkpoint.format.prefixes import Respelling, unwrapped


@pytest.mark.parametrize(
    ("names", "plain"),
    [
        ("_orig_mod.a.w _orig_mod.b", "a.w b"),
        ("module._orig_mod.a.w module._orig_mod.b", "a.w b"),
        ("_orig_mod.module.a.w _orig_mod.module.b", "a.w b"),
        ("h.0._fsdp_wrapped_module._checkpoint_wrapped_module.w h.1._orig_mod.w", "h.0.w h.1.w"),
        ("module.module.w module.head.w", "module.w head.w"),
    ],
)
def test_wrappers_are_dropped_and_matched_in_both_directions(names, plain):
    expected = dict(zip(names.split(), plain.split(), strict=True))
    assert unwrapped(names.split()) == expected
    assert Respelling(names.split(), plain.split()).names() == expected
    assert Respelling(plain.split(), names.split()).names() == {v: k for k, v in expected.items()}


@pytest.mark.parametrize(
    "names",
    ["module.w n_averaged", "block.module.w", "module", "my_module.w", "_orig_mod.w w", ""],
)
def test_a_models_own_names_are_not_mangled(names):
    same = {name: name for name in names.split()}
    assert unwrapped(same) == Respelling(same, same).names() == same


@pytest.mark.parametrize(
    ("saved", "wanted", "respelt"),
    [
        ("g.module.w d.w", "g.w d.module.w", "g.w d.module.w"),
        ("module.module.w module.w", "module.w w", "module.w w"),
        ("module.module.w", "module.w head.w", "module.w"),
        ("module.w head.w", "w head.w", "module.w head.w"),
        ("a.w a.new b.c.w", "module._orig_mod.a.w", "{0}a.w {0}a.new {0}b.c.w"),
    ],
)
def test_the_target_settles_which_module_is_a_wrapper(saved, wanted, respelt):
    names = Respelling(saved.split(), wanted.split()).names()
    assert list(names.values()) == respelt.format("module._orig_mod.").split()
