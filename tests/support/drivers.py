"""A small training loop for the epoch-style step drivers."""

from types import SimpleNamespace

import torch

CONFIGURATIONS = {
    "scaled": {},
    "clipped": {"clip": 0.05},
    "accumulated": {"accumulate": 2, "clip": 0.05},
    "overflowing": {"overflow_at": 3},
    "fsdp": {"fsdp": True, "clip": 0.05},
}


def model_and_data():
    model = torch.nn.Linear(3, 1).double()
    with torch.no_grad():
        model.weight.copy_(torch.tensor([[0.5, -0.25, 1.0]]))
        model.bias.fill_(0.1)
    return model, torch.linspace(-1, 1, 12, dtype=torch.float64).reshape(4, 3)


def driver_of(module, model, fsdp=False):
    optimizer = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr_scale": 0.5}], lr=0.0)
    schedule = module.LinearScheduler(SimpleNamespace(warmup_epochs=1, epochs=3, lr=0.1, min_lr=0.01))
    if fsdp:
        return module.Scheduler_fsdp(model, optimizer, schedule)
    return module.Scheduler(model, optimizer, torch.amp.GradScaler("cpu", init_scale=1024.0), schedule)


def train(module, fsdp=False, clip=None, accumulate=1, overflow_at=None):
    model, data = model_and_data()
    driver, returned, norms = driver_of(module, model, fsdp), [], []
    for batch in range(12):
        loss = model(data * (1 + batch % 3)).square().mean()
        driver.loss_scale_and_backward(loss * float("inf") if batch == overflow_at else loss)
        update = (batch + 1) % accumulate == 0
        returned.append(driver.step_and_lr_schedule(batch / 4, clip_grad=clip, update_grad=update))
        if batch != overflow_at:
            norms += [float(module.get_grad_norm_(model.parameters(), kind)) for kind in (2, 1, float("inf"))]
        if update:
            driver.zero_grad()
    return {"returned": returned, "norms": norms, "weights": [*model.weight.flatten().tolist(), model.bias.item()]}
