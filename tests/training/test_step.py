"""Groups of parameters, accumulation, averages, freezing, recomputation and rounded products."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nnc
from nnc import cmd, nn
from tests.training.subjects import assert_same, batches, classifier, layers, seeded, values

GROUPS = {
    "*.bias": cmd.adamw(rate=0.02, decay=0),
    "6.*": cmd.sgd(0.1, momentum=0.9),
    "[01].*": cmd.adamw(rate=0.01, decay=0.1),
}


@pytest.mark.parametrize("eager", [False, True])
def test_groups_accumulation_clipping_and_averages_follow_pytorch(eager):
    theirs, ours = layers(torch), layers(nnc)
    ours.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    named = dict(theirs.named_parameters())
    named.pop("4.weight").requires_grad_(False)
    optimizers = [
        torch.optim.AdamW([p for n, p in named.items() if "bias" in n], 0.02, weight_decay=0),
        torch.optim.SGD([named["6.weight"]], 0.1, momentum=0.9),
        torch.optim.AdamW([named["0.weight"], named["1.weight"]], 0.01, weight_decay=0.1),
    ]
    decays = [torch.optim.lr_scheduler.LinearLR(each, 1, 0.1, 3) for each in optimizers]
    swa = torch.optim.swa_utils
    average = swa.AveragedModel(theirs, multi_avg_fn=swa.get_ema_multi_avg_fn(0.8))
    options = {
        "schedule": nnc.schedules.linear(3, 0.1),
        "clip_norm": 0.3,
        "accumulate": 3,
        "ema": 0.8,
    }
    if eager:
        trainer = nnc.Optimizer(ours, GROUPS, **options)
        loss = nnc.grad(lambda net, x, y: cmd.softmax_crossentropy()(net(nnc.tensor(x)), y))

        def run(feed):
            trainer.step(loss(ours, feed["x"], feed["y"]))
    else:
        trainer = classifier(ours).minimize("loss", GROUPS, **options)
        run = trainer.compile().run

    for number, feed in enumerate(batches(14), 1):
        run(feed)
        x, y = map(torch.from_numpy, feed.values())
        (torch.nn.functional.cross_entropy(theirs(x), y) / 3).backward()
        if number % 3 == 0:
            torch.nn.utils.clip_grad_norm_(named.values(), 0.3)
            for each in (*optimizers, *decays):
                each.step()
            theirs.zero_grad()
            average.update_parameters(theirs)
        assert (trainer.steps if eager else trainer.step) == number // 3
        for name, expected in theirs.state_dict().items():
            if "num_batches" not in name:
                assert_allclose(ours.state_dict()[name].numpy(), expected, 0, 2e-6, err_msg=name)
        assert trainer.averages().keys() == named.keys()
        for name, found in trainer.averages().items():
            assert_allclose(found.numpy(), average.module.state_dict()[name], 0, 2e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_accumulation_survives_refused_runs_restoring_and_pickling(dtype):
    def start():
        net, g = seeded(lambda: layers(nnc, 0.3).to(dtype)), nnc.Graph()
        logits = net(g.input("x", ("batch", 4)).astype(dtype)).astype("float32")
        g.output("loss", cmd.softmax_crossentropy()(logits, g.input("y", ("batch",), "int64")))
        return g, g.minimize("loss", cmd.adam(rate=0.1), accumulate=3, ema=0.5)

    feeds, (g, trainer) = list(batches(7)), start()
    plan = trainer.compile()
    for feed in feeds[:4]:
        before = trainer.state()
        with pytest.raises(nnc.Error):
            plan.run(feed | {"y": feed["y"] + 3})
        assert_same(trainer.state(), before)
        plan.run(feed)
        assert plan.arena_bytes
    other, restored = start()
    restored.restore(trainer.state())
    for name, value in g.parameters.items():
        other.assign(name, value)
    copy = pickle.loads(pickle.dumps(trainer))
    for each in (plan, restored.compile(), copy.compile()):
        for feed in feeds[4:]:
            each.run(feed)
    for each in (restored, copy):
        assert_same(each.state(), trainer.state())
        assert_same(each.parameters, g.parameters)
    with pytest.raises(nnc.Error, match="'accumulated' must be at most 2"):
        trainer.restore(trainer.state() | {"accumulated": np.int64(3)})


@pytest.mark.one_isa
def test_every_backend_takes_the_same_steps(target):
    def trained(compile_step, accumulate):
        net = seeded(lambda: nn.Sequential(nn.Embedding(2000, 4), layers(nnc)))
        g = nnc.Graph()
        logits = net(g.input("x", ("batch",), "int64"))
        g.output("loss", cmd.softmax_crossentropy()(logits, g.input("y", ("batch",), "int64")))
        g = nnc.lora(g, "1.4.weight", rank=2, train=["0.*", "1.6.*"])
        groups = {"0.*": cmd.sgd(1), "*": cmd.sgd(0.1, momentum=0.9)}
        trainer = g.minimize(
            "loss", groups, None, None, 1, accumulate=accumulate, ema=0.5, recompute=True
        )
        plan = compile_step(trainer)
        for feed in batches(4):
            plan.run(feed | {"x": feed["y"] * 900})
        return values(trainer.averages())

    for accumulate in (1, 2):
        found = trained(target.compile, accumulate)
        for name, expected in trained(nnc.Graph.compile, accumulate).items():
            assert_allclose(found[name], expected, 0, 1e-6, err_msg=name)


def test_each_run_of_an_accumulation_draws_its_own_dropout():
    plan = classifier(layers(nnc, 0.5)).minimize("loss", cmd.sgd(0), accumulate=3).compile()
    (feed,) = batches(1)
    assert len({plan.run(feed)["loss"].item() for _ in range(6)}) == 6


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"optimizer": {"6.*": cmd.sgd(0.1)}}, "6.weight 6.bias"),
        ({"optimizer": {"[0-4].*": None, "*": cmd.sgd(0.1)}}, "6.weight 6.bias"),
        ({"freeze": "[0-4].*"}, "6.weight 6.bias"),
        ({"freeze": ["[046].*", "*.running_*"]}, "1.weight 1.bias"),
        ({"optimizer": {"1.weight": cmd.sgd(0.1)}}, "1.weight 1.running_mean 1.running_var"),
        ({"wrt": "6.bias"}, "6.bias 1.running_mean 1.running_var"),
    ],
)
def test_what_is_frozen(options, changed):
    g = classifier(layers(nnc))
    before = values(g.parameters)
    g.minimize("loss", **{"optimizer": cmd.sgd(0.1), **options}).compile().run(next(batches(1)))
    after = values(g.parameters)
    assert {n for n in before if not np.array_equal(before[n], after[n])} == set(changed.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": {"*.wieght": cmd.sgd(1)}}, r"no parameter matches '\*.wieght'"),
        ({"optimizer": {"*": "sgd"}}, "expected an optimiser.*found 'sgd'"),
        ({"optimizer": {}}, "expected an optimiser"),
        ({"optimizer": {3: cmd.sgd(1)}}, "a pattern must be text"),
        ({"freeze": "*"}, "nothing to train"),
        ({"accumulate": 0}, "accumulate must be at least 1"),
        ({"ema": 1}, "ema must be a decay below 1"),
        ({"ema": True}, "ema must be a decay below 1"),
        ({"recompute": "yes"}, "recompute must be true or false"),
        ({"product_dtype": "float16"}, "product_dtype must be 'bfloat16' or 'float32'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(nnc.Error, match=message):
        classifier(layers(nnc)).minimize("loss", **{"optimizer": cmd.sgd(0.1), **options})


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(16), nn.Dropout(0.2)
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        wide = self.drop(cmd.gelu()(self.up(self.norm(x))))
        heads = wide.reshape(-1, 2, 4, 8)
        mixed = cmd.scaled_dot_product_attention()(heads, heads, heads)
        return x + self.down(mixed.permute(0, 2, 1, 3).reshape(-1, 64) * 0.5)


@pytest.mark.parametrize(
    ("options", "optimize"),
    [({}, True), ({}, False), ({"accumulate": 2, "product_dtype": "bfloat16"}, True)],
)
def test_recomputation_changes_no_bit_and_saves_memory(options, optimize):
    rng, outcomes, arenas = np.random.default_rng(0), [], []
    feed = {"x": rng.standard_normal((256, 16), np.float32), "y": rng.integers(0, 16, 256)}
    for recompute in (False, True):
        g = classifier(seeded(lambda: nn.Sequential(*(Block() for _ in range(9)))), 16)
        trainer = g.minimize("loss", cmd.adamw(), recompute=recompute, **options)
        plan = trainer.compile(optimize=optimize)
        results = [plan.run(feed) for _ in range(2)]
        outcomes.append({**g.parameters, **trainer.state(), **results[-1]})
        arenas.append(plan.arena_bytes)
    assert_same(*outcomes)
    assert arenas[1] < 0.4 * arenas[0]


class Dynamic(Block):
    """Has a loop with dropout, a branch with a batch norm, and a size that depends on the data."""

    def forward(self, x):
        def body(h, _):
            return nnc.tanh(self.down(self.drop(self.up(h)))), h

        y = nnc.scan(body, x, x[None].expand((3, *x.shape)))[0]
        y = nnc.cond(y.sum() > -99, lambda: self.norm(y), lambda: y)
        return x + y * y[y > 0].mean()


def test_recomputation_and_accumulation_reach_across_control_flow():
    outcomes = []
    for recompute in (False, True):
        g = classifier(seeded(lambda: nn.Sequential(*(Dynamic() for _ in range(3)))), 16)
        options = {"recompute": recompute, "accumulate": 2, "product_dtype": "bfloat16"}
        trainer = g.minimize("loss", {"[12].*": cmd.adam()}, **options)
        plan = trainer.compile()
        for feed in batches(3, 16):
            plan.run(feed)
        outcomes.append({**g.parameters, **trainer.state()})
        assert [g.parameters[f"{i}.norm.running_mean"].numpy().any() for i in "012"] == [0, 1, 1]
    assert_same(*outcomes)


def test_a_session_keeps_its_state_while_gradients_accumulate():
    g = nnc.Graph()
    w, total = g.parameter("w", nnc.ones(2)), g.add_state("total", (2,))
    seen = g.add_state("seen", ("past",))
    x = g.input("x", (2,))
    g.update(total, total + x)
    g.update(seen, nnc.concat([seen, x]))
    session = (
        g.minimize((w * total).sum() + seen.sum(), cmd.sgd(1), accumulate=2).compile().session()
    )
    for _ in range(5):
        session.run({"x": np.float32([1, 2])})
    assert session.state["total"].tolist() == [5, 10]
    assert session.state["seen"].tolist() == [1, 2] * 5
    assert g.parameters["w"].tolist() == [1 - 0.5 - 2.5, 1 - 1 - 5]


@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_an_embedding_under_plain_sgd_updates_only_its_batch(clip_norm):
    rng, rows = np.random.default_rng(0), 50_000
    start, tables, arenas = rng.standard_normal((rows, 8), np.float32), [], []
    feeds = [np.array([[3, -1, 3], [rows - 1, 0, 3]]), np.zeros((0, 3), int), np.array([[7]])]
    # This momentum is 0 in float32, but it needs the dense update.
    for optimizer in (cmd.sgd(0.1), cmd.sgd(0.1, momentum=1e-300)):
        g = nnc.Graph()
        ids = g.input("ids", ("batch", "length"), "int64")
        loss = g.output("loss", (g.parameter("table", start)[ids] ** 3).sum())
        plan = g.minimize(loss, optimizer, clip_norm=clip_norm).compile()
        for each in feeds:
            plan.run({"ids": each})
        with pytest.raises(nnc.BoundsError):
            plan.run({"ids": np.array([[1, rows]])})
        tables.append(g.parameters["table"].numpy())
        arenas.append(plan.arena_bytes)
    assert_array_equal(*tables)
    assert np.flatnonzero((tables[0] != start).any(1)).tolist() == [0, 3, 7, rows - 1]
    assert arenas[0] < rows < start.nbytes <= arenas[1]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("weight_shape", [(6, 6), (2, 6, 6)])
def test_products_round_their_operands_and_nothing_else(transposed, weight_shape):
    def rounded(x):
        return torch.from_numpy(x).bfloat16().double().numpy()

    rng = np.random.default_rng(0)
    x, w, b, dy = (
        rng.standard_normal(s, np.float32) for s in [(2, 5, 6), weight_shape, 6, (2, 5, 6)]
    )
    g = nnc.Graph()
    operands = [g.parameter(name, value) for name, value in (("x", x), ("w", w), ("b", b))]
    y = g.output("y", cmd.gemm(transpose_b=transposed)(*operands))
    found = g.minimize((y * dy).sum(), cmd.sgd(1), product_dtype="bfloat16").compile().run()["y"]
    right = rounded(w).mT if transposed else rounded(w)
    dw = rounded(x).mT @ rounded(dy)
    dw = dw.sum(0) if w.ndim == 2 else dw
    assert_allclose(found.numpy(), rounded(x) @ right + b, 0, 3e-6)
    assert_allclose(g.parameters["x"].numpy(), x - rounded(dy) @ right.mT, 0, 3e-6)
    assert_allclose(g.parameters["w"].numpy(), w - (dw.mT if transposed else dw), 0, 3e-6)
    assert_allclose(g.parameters["b"].numpy(), b - dy.sum((0, 1)), 0, 3e-6)
