"""Regions of grad mode and of autocast."""

from dataclasses import replace

from tests.random_graphs.mutations.editing import AUTOCAST, NO_GRAD, mutation


def enclose(program, rng, region):
    start = rng.choice([0, rng.randrange(len(program.steps))])
    end = rng.choice([start + 1, len(program.steps), rng.randint(start + 1, len(program.steps))])
    for index, step in enumerate(program.steps[start:end], start):
        program.steps[index] = replace(step, regions=(*step.regions, region))


@mutation(weight=2, most=2, needs="training")
def grad_mode(program, rng):
    is_off = any(NO_GRAD in step.regions for step in program.steps)
    enclose(program, rng, "torch.enable_grad()" if is_off else NO_GRAD)


@mutation(weight=2, most=2)
def autocast(program, rng):
    if AUTOCAST in program.source():
        enclose(program, rng, "torch.autocast('cpu', enabled=False)")
    elif rng.random() < 0.3:
        program.around += (AUTOCAST,)
    else:
        enclose(program, rng, AUTOCAST)
