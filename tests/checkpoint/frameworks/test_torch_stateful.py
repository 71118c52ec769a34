import weakref

import pytest
import torch
from safetensors.torch import save_model
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

from modfs import checkpoint
from modfs.checkpoint.frameworks.torch.arrays import TorchKind
from modfs.checkpoint.loading import batches
from modfs.errors import InvalidArgument


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
        self[3].weight = self[0].weight
        self.seen = {}

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def begin(seed, optimizer, scheduler, dtype=torch.float32):
    torch.manual_seed(seed)
    model = Model().to(dtype)
    optimizer = optimizer(model.parameters(), lr=0.01)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler(optimizer),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2, enabled=dtype == torch.float32),
        "data": torch.Generator().manual_seed(seed),
        "dropout": torch.random,
    }


def train(state, steps=3):
    model, optimizer, scheduler, scaler, data, _ = state.values()
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(8, 4, generator=data).to(model[0].weight)).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step(*[loss.item()] * isinstance(scheduler, schedulers.ReduceLROnPlateau))
        model.seen[len(model.seen)] = loss.detach()
    tensors = {key: value for key, value in model.state_dict().items() if key != "_extra_state"}
    return tensors, model.seen, optimizer.state_dict()["state"], scaler.get_scale()


def warm_up_then_decay(optimizer):
    parts = [schedulers.LinearLR(optimizer), schedulers.CosineAnnealingLR(optimizer, 9)]
    return schedulers.SequentialLR(optimizer, parts, [4])


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    "recipe",
    [
        (optim.AdamW, warm_up_then_decay),
        (optim.SGD, lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=20)),
        (optim.Adafactor, lambda o: schedulers.MultiStepLR(o, [2, 4])),
        (optim.RMSprop, lambda o: schedulers.ReduceLROnPlateau(o, patience=0)),
        (optim.NAdam, lambda o: schedulers.LambdaLR(o, lambda n: 0.9**n), torch.bfloat16),
    ],
)
def test_training_resumes_bit_for_bit(memory_root, recipe, steps_before):
    original = begin(0, *recipe)
    train(original)
    checkpoint.save(memory_root, original)
    expected = train(original)

    resumed = begin(1, *recipe)
    train(resumed, steps_before)
    model = resumed["model"]
    address = model[0].weight.data_ptr()
    assert checkpoint.restore(memory_root, resumed) == resumed
    assert model[0].weight.data_ptr() == model[3].weight.data_ptr() == address
    torch.testing.assert_close(train(resumed), expected, rtol=0, atol=0)


def test_a_checkpoint_from_before_the_first_step_clears_the_moments(memory_root):
    state = begin(0, optim.AdamW, warm_up_then_decay)
    checkpoint.save(memory_root, state)
    train(state)
    checkpoint.restore(memory_root, state)
    assert not state["optimizer"].state


def test_a_model_that_differs_gets_one_error_and_no_change(memory_root):
    checkpoint.save(memory_root, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)))
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2, bias=False).half(), nn.Linear(2, 2))
    model.register_buffer("new", torch.ones(1))
    before = {key: value.clone() for key, value in model.state_dict().items()}
    listed = r"(?s)missing.*new.*extra.*1\.bias.*reshaped.*0\.weight.*retyped.*1\.weight"
    with pytest.raises(InvalidArgument, match=listed):
        checkpoint.restore(memory_root, model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: optim.Adam(nn.Linear(3, 2).parameters()), "reshaped.*exp_avg"),
        (lambda: optim.Adam(nn.Linear(2, 2).half().parameters()), "retyped.*exp_avg"),
        (lambda: optim.Adam(nn.Linear(2, 2, bias=False).parameters()), r"groups of \[2\]"),
        (lambda: optim.SGD(nn.Linear(2, 2).parameters()), "missing.*momentum"),
    ],
)
def test_a_fresh_optimizer_refuses_anothers_moments(memory_root, make, reason):
    model = nn.Linear(2, 2)
    optimizer = optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    checkpoint.save(memory_root, optimizer)
    target = make()
    with pytest.raises(InvalidArgument, match=reason):
        checkpoint.restore(memory_root, target)
    assert not target.state


def test_without_strict_a_reshaped_parameter_starts_without_moments(memory_root):
    model = nn.Linear(2, 2)
    optimizer = optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    checkpoint.save(memory_root, optimizer)
    wider = nn.Linear(3, 2)
    with pytest.warns(RuntimeWarning, match="reshaped"):
        result = checkpoint.restore(memory_root, optim.Adam(wider.parameters()), strict=False)
    assert wider.weight not in result.state
    assert result.state[wider.bias]["exp_avg"].equal(optimizer.state[model.bias]["exp_avg"])


def test_autograd_notices_that_a_tensor_was_restored(memory_root):
    weight = nn.Parameter(torch.ones(2))
    checkpoint.save(memory_root, weight)
    loss = weight.square().sum()
    checkpoint.restore(memory_root, weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tied_weight_that_safetensors_left_out_is_not_missing(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[0].weight = model[1].weight
        return model

    original = make()
    save_model(original, tmp_path / "model.safetensors")
    result = checkpoint.restore(tmp_path, make())
    torch.testing.assert_close(result.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_loading_to_a_device_holds_two_batches_on_the_host(memory_root, monkeypatch):
    checkpoint.save(memory_root, [torch.ones(256) for _ in range(20)])
    made, alive = [], []
    allocate = batches.allocate

    def record(*args):
        arrays = allocate(*args)
        made.extend(map(weakref.ref, arrays))
        alive.append(sum(ref() is not None for ref in made))
        return arrays

    monkeypatch.setattr(batches, "BATCH_SIZE", 2048)
    monkeypatch.setattr(batches, "allocate", record)
    assert all(tensor.is_meta for tensor in checkpoint.load(memory_root, device="meta"))
    assert len(made) == 20
    assert max(alive) <= 4


def test_memory_that_the_host_cannot_address_is_still_filled_in_place(memory_root, monkeypatch):
    monkeypatch.setattr(TorchKind, "memory", lambda *_: None)
    checkpoint.save(memory_root, torch.arange(4).bfloat16())
    target = nn.Parameter(torch.zeros(4).bfloat16())
    assert checkpoint.restore(memory_root, target) is target
    assert target.tolist() == [0, 1, 2, 3]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_tensors_are_filled_in_place(memory_root):
    checkpoint.save(memory_root, torch.arange(4.0))
    target = torch.zeros(4, device="cuda")
    assert checkpoint.restore(memory_root, target) is target
    assert target.tolist() == [0, 1, 2, 3]
