import warnings

import pytest
import torch
from safetensors.torch import save_file
from torch import nn, optim
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing._internal.two_tensor import TwoTensor

from modfs import checkpoint
from modfs.errors import InvalidArgument
from tests.checkpoint.support import restored

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_equal(actual, expected):
    actual, expected = (list(module.state_dict().values()) for module in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def network(width=3):
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))


def stepped(model):
    optimizer = optim.Adam(model.named_parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return optimizer


WRAPPERS = {
    "bare": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "parallel": lambda model: nn.DataParallel(torch.compile(model, backend="eager")),
    "nested": lambda model: nn.Sequential(checkpoint_wrapper(model[0]), nn.DataParallel(model[1])),
}


@pytest.mark.parametrize("now", WRAPPERS)
@pytest.mark.parametrize("was", WRAPPERS)
def test_wrappers_may_come_and_go(memory_root, was, now):
    old, new = WRAPPERS[was](network()), WRAPPERS[now](network())
    saved, optimizer = stepped(old), optim.Adam(new.named_parameters())
    restored(memory_root, [old, saved, old], [new, optimizer, new.state_dict()])
    assert_equal(new, old)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved.state_dict()["state"])
    assert optimizer.param_groups[0]["param_names"] == [name for name, _ in new.named_parameters()]


def test_a_submodule_that_is_called_module_is_no_wrapper(memory_root):
    with pytest.raises(InvalidArgument, match=r"missing.*0\.weight"):
        restored(memory_root, optim.swa_utils.AveragedModel(network()), network())


def test_an_optimizer_follows_the_renaming_of_its_model(memory_root):
    old, new = (nn.ModuleDict({name: network()}) for name in ("old", "new"))
    target = {"model": new, "adam": optim.Adam(new.named_parameters())}
    rename = {"model/old": "model/new", "adam/state/0": None}
    restored(memory_root, {"model": old, "adam": stepped(old)}, target, rename=rename)
    assert_equal(new, old)
    assert list(target["adam"].state_dict()["state"]) == [1, 2, 3]


def test_cast_reaches_a_model_and_its_moments(memory_root):
    old, new = network(), network().bfloat16()
    optimizer = optim.Adam(new.named_parameters())
    restored(memory_root, [old, stepped(old)], [new, optimizer], cast=True)
    assert_equal(new, old.bfloat16())
    assert optimizer.state[new[0].bias]["exp_avg"].equal(torch.full((3,), 0.1).bfloat16())


def observed():
    model = nn.Sequential(nn.Linear(2, 3))
    with warnings.catch_warnings(action="ignore"):
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)


class Grows(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.register_buffer("seen", torch.zeros(0, 2))

    def forward(self, batch):
        self.seen = torch.cat([self.seen, batch])


class ByOverride(Grows):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen = torch.empty_like(state[f"{prefix}seen"])
        super()._load_from_state_dict(state, prefix, *rest)


class ByValues(Grows):
    def load_state_dict(self, state):
        self.seen = torch.tensor(state["seen"].tolist())
        return super().load_state_dict(state)


def by_closure():
    model = Grows()
    model.register_load_state_dict_pre_hook(
        lambda _, state, *rest: setattr(model, "seen", torch.zeros(state["seen"].shape))
    )
    return model


def lazy():
    return nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())


@pytest.mark.parametrize("is_foreign", [False, True])
@pytest.mark.parametrize("make", [observed, lazy, ByOverride, ByValues, by_closure])
def test_a_module_gets_what_it_would_load_itself(tmp_path, make, is_foreign):
    (trained := make())(torch.randn(4, 2))
    if is_foreign:
        save_file(trained.state_dict(), tmp_path / "model.safetensors")
    else:
        checkpoint.save(tmp_path, trained)
    target = make()
    before = repr(target.state_dict())
    assert checkpoint.compare(tmp_path, target).matches
    assert repr(target.state_dict()) == before
    assert_equal(checkpoint.restore(tmp_path, target), trained)


def test_a_hook_may_rename_and_transpose(memory_root):
    def hook(_, state, *rest):
        state["weight"], state["bias"] = state["weight"].T, state.pop("offset")

    target = nn.Linear(2, 2)
    target.register_load_state_dict_pre_hook(hook)
    restored(memory_root, {"weight": torch.ones(2, 2).triu(), "offset": torch.ones(2)}, target)
    assert (target.weight.tolist(), target.bias.tolist()) == ([[1, 0], [1, 1]], [1, 1])


def test_a_file_from_before_a_layer_gained_a_buffer_loads(memory_root):
    old = network()
    state = {key: value for key, value in old.state_dict().items() if "tracked" not in key}
    assert_equal(restored(memory_root, state, network()), old)


@pytest.mark.parametrize(
    ("saved", "make", "reason"),
    [
        (lambda: nn.BatchNorm1d(4), lambda: nn.BatchNorm1d(3), "reshaped.*running_mean"),
        (lambda: Grows().double(), by_closure, "retyped.*seen"),
        (lambda: Grows().state_dict() | {"x": torch.ones(1)}, ByOverride, "extra.*'x'"),
        (lambda: Grows().state_dict() | {"seen": torch.ones(1, 2)}, Grows, "reshaped.*seen"),
        (lambda: Grows().state_dict() | {"layer.bias": torch.ones(3)}, ByValues, "reshaped.*bias"),
        (lambda: network().double(), lazy, "retyped.*0.weight"),
    ],
)
def test_a_plain_mismatch_is_found_before_any_change(memory_root, saved, make, reason):
    target = make()
    before = repr(target.state_dict())
    with pytest.raises(InvalidArgument, match=f"(?s)does not match.*{reason}"):
        restored(memory_root, saved(), target)
    assert repr(target.state_dict()) == before


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad = False
    return model


@pytest.mark.parametrize("left_out", [{}, {"0/0.weight": None}])
def test_a_module_on_the_meta_device_keeps_its_parameters_and_ties(memory_root, left_out):
    old = tied()
    with torch.device("meta"):
        new = tied()
    parameters, optimizer = list(new.parameters()), optim.Adam(new.named_parameters())
    new[0].weight.mark = "kept"
    restored(memory_root, [old, stepped(old)], [new, optimizer], rename=left_out)
    assert_equal(new, old)
    assert list(map(id, new.parameters())) == list(map(id, parameters))
    assert (type(new[2].weight), new[2].weight.mark) == (nn.Parameter, "kept")
    assert [p.requires_grad for p in parameters] == [p.requires_grad for p in old.parameters()]
    assert optimizer.state[new[2].weight]["exp_avg"].is_cpu


def test_meta_tensors_in_a_tree_are_replaced(memory_root):
    shared = torch.empty(2, device="meta")
    target = [shared, shared, nn.Parameter(torch.empty(2, device="meta"))]
    first, second, third = restored(memory_root, [torch.ones(2)] * 3, target)
    assert first is second is not third
    assert (first.tolist(), type(third), shared.is_meta) == ([1, 1], nn.Parameter, True)


def test_what_stays_on_the_meta_device_is_a_warning(memory_root):
    target = nn.Linear(2, 2, device="meta")
    target.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    with pytest.warns(RuntimeWarning, match="still on the meta device.*table"):
        restored(memory_root, nn.Linear(2, 2), target)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tensor_subclass_is_saved_as_its_inner_tensors(memory_root, device):
    def make(device):
        model = nn.Linear(2, 2, device=device)
        halves = (torch.randn(2, 2, device=device) for _ in range(2))
        model.weight = nn.Parameter(TwoTensor(*halves))
        return model

    old, new = make("cpu"), make(device)
    weight = new.weight
    restored(memory_root, old, new)
    assert new.weight is weight
    assert isinstance(weight, nn.Parameter)
    torch.testing.assert_close([weight.a, weight.b], [old.weight.a, old.weight.b], rtol=0, atol=0)
    assert checkpoint.load(memory_root)["weight"]["b"].equal(old.weight.b)
    with pytest.raises(InvalidArgument, match="retyped"):
        checkpoint.restore(memory_root, nn.Linear(2, 2))


def test_observers_can_still_be_resized_after_a_save_and_a_restore(memory_root):
    old, new = observed(), observed()
    restored(memory_root, old, new)
    assert old(torch.ones(4, 2)).equal(new(torch.ones(4, 2)))


def test_compare_leaves_a_tensor_resizable(memory_root):
    checkpoint.save(memory_root, torch.ones(2))
    assert checkpoint.compare(memory_root, target := torch.zeros(2)).matches
    assert target.resize_(100).shape == (100,)


def test_empty_tensors_are_not_tied(memory_root):
    with pytest.raises(InvalidArgument, match=r"missing.*\[1\]"):
        restored(memory_root, [torch.ones(0)], [torch.ones(0), torch.ones(0)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saving_and_restoring_leave_a_tensor_resizable(memory_root, dtype):
    old, new = torch.ones(3, 2, dtype=dtype).T, torch.zeros(2, 3, dtype=dtype)
    checkpoint.save_async(f"{memory_root}/a", old).result()
    assert restored(f"{memory_root}/b", old, new).equal(old)
    assert old.resize_(100).shape == new.resize_(100).shape


def test_a_tensor_whose_memory_was_freed_is_refused(memory_root):
    checkpoint.save(memory_root, freed := torch.ones(4))
    freed.untyped_storage().resize_(0)
    with pytest.raises(InvalidArgument, match="storage has been freed"):
        checkpoint.restore(memory_root, freed)
    with pytest.raises(InvalidArgument, match="storage has been freed"):
        checkpoint.save(f"{memory_root}/b", freed)
