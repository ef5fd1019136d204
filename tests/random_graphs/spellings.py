"""Ways to write each matched op. A new op is one entry of `OPS`.

A spelling is statements and then its result, between semicolons. It takes the operands that it
names. A word of `CHOICES` stands for any of its alternatives, and `STEPS(h, r, ...)` for a random
elementwise function of `h` that may read the others. `TIES(h, counts, squares)` is a random jump on
whole numbers.
"""

from dataclasses import dataclass

import transformers.integrations.moe  # noqa: F401  (it declares the grouped product)

from tests.random_graphs.program import Operand

# Batch, tokens, keys, features, and output features or classes. Few sets, so that torch's cache of
# fake tensors hits. Within one they differ, since Dynamo gives equal sizes one symbol.
SIZES = (
    {"B": 2, "T": 5, "S": 6, "D": 16, "N": 12},
    {"B": 3, "T": 19, "S": 10, "D": 32, "N": 13},
    {"B": 5, "T": 9, "S": 11, "D": 8, "N": 24},
)
# Dynamo specializes on a size of 1, so only static programs have one.
UNIT_SIZES = (SIZES[1] | {"B": 1}, SIZES[0] | {"T": 1})

CHOICES = {
    "ACTIVATED": (
        "F.silu(h)",
        "F.gelu(h)",
        "F.gelu(h, approximate='tanh')",
        "h.relu()",
        "h.clamp(min=0)",
        "(h * h.sigmoid())",
        "(0.5 * h * (1 + torch.erf(h / math.sqrt(2))))",
    ),
    "LOSS_OPTIONS": (
        "reduction='mean'",
        "reduction='sum'",
        "reduction='none'",
        "ignore_index=1",
        "label_smoothing=0.1",
    ),
    "SCALED": ("* 0.25", "/ 3.0", "/ math.sqrt(q.size(-1))", "* q.shape[-1] ** -0.5"),
    "FILL": ("-math.inf", "-1e4", "torch.finfo(torch.bfloat16).min"),
    "DISTANCE": ("(torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None])",),
    "HIDDEN": ("(d > 0)", "(d.abs() > 9)", "((d > 1) | (d <= -10))"),
    # Dropout's mask as the backend spells it. With the seeds as an input, eager has the same one.
    "KEPT": (
        "(torch.ops.mylib_runtime.uniform.default(seeds[..., :1], seeds[..., 1:],"
        "torch.arange(h.shape[-1], dtype=torch.int32)) >= 0.25)",
    ),
    "GROUPED": ("torch.ops.transformers.grouped_mm_fallback.default",),
    "FILTER": ("causal", "cross", "pruned", "blur"),
    "TIED": ("==", "!=", ">=", ">"),
    "HALF": ("bfloat16", "half"),
    "SDPA": ("F.scaled_dot_product_attention",),
}


@dataclass(frozen=True)
class Op:
    operands: dict[str, Operand]
    spellings: tuple[str, ...]
    weight: int = 1
    """How often it is drawn. Hand-written matchers have the most ways to go wrong."""


def operand(recipe, **traits):
    return lambda shape: Operand(recipe, tuple(shape.split()), **traits)


floats = operand("torch.randn({}).to(DTYPE)")
weights = operand("(torch.randn({}) / 4).to(DTYPE)", is_weight=True)
positive = operand("(torch.rand({}) + 0.5).to(DTYPE)", trains=False)
scales = operand("((torch.rand({}) + 1) / 256).to(DTYPE)", trains=False)
int8s = operand("torch.randint(-128, 128, [{}], dtype=torch.int8)", is_float=False, trains=False)
labels = operand("torch.randint(0, 5, [{}])", is_float=False, trains=False)
seeds = operand("torch.rand({})", is_float=False, trains=False)
mask = operand("(torch.rand({}) < 0.9)", is_float=False, trains=False)
# Sums of these are exact in any order.
whole = operand("torch.randint(-2, 3, [{}]).to(DTYPE)")
counts = operand("torch.randint(-9, 10, [{}]).to(DTYPE)", trains=False)
squares = operand("torch.randint(1, 12, [{}]).square().to(DTYPE)", trains=False)
pixels = operand("torch.randint(0, 256, [{}], dtype=torch.uint8)", is_float=False, trains=False)
# As the high byte of a float16, each gives a scale between 1 / 256 and 1.
blocks = operand("torch.randint(28, 60, [{}], dtype=torch.uint8)", is_float=False, trains=False)
# Their products are near 272 for each feature, where both half precisions round.
sixteens = operand("torch.randint(16, 18, [{}]).to(DTYPE)", trains=False)
stored = operand("(torch.randint(-9, 10, [{}]) + 272 * D).float()", trains=False)


def filters(recipe):
    """Wide enough for Winograd's algorithm."""
    return Operand(f"({recipe} / 16).to(DTYPE)", ("32", "32", "3", "3"), is_weight=True)


NORM = {"x": floats("B T D"), "r": floats("B T D"), "w": floats("D"), "b": floats("D")}
LOSS = {"y": labels("B T"), "ys": labels("T"), "classes": positive("N")}

OPS = {
    "linear": Op(
        {
            "x": floats("B T D"),
            "rows": floats("T D"),
            "w": weights("N D"),
            "wt": weights("D N"),
            "b": weights("N"),
            "r": floats("B T N"),
            "gate": floats("B 1 N"),
            "column": floats("T 1"),
            "seeds": seeds("B T 2"),
            "xi": whole("B T D"),
            "wi": whole("N D"),
            "counts": counts("B T N"),
            "shifts": counts("N"),
            "squares": squares("N"),
            "pixels": pixels("B T N"),
            "x16": sixteens("B T D"),
            "w16": sixteens("N D"),
            "stored": stored("B T N"),
            "x32": floats("B T 32"),
            "blocks": blocks("N 18"),
        },
        (
            "c = torch.cat([blocks[:, 2:] & 15, blocks[:, 2:] >> 4], 1).to(torch.int8) - 8;"
            "h = F.linear(x32, (blocks[:, :2].view(torch.float16).float() * c).to(x32.dtype));"
            "STEPS(h, b, r)",
            "h = F.linear(x, w, b); STEPS(h, b, r, gate, column)",
            "h = x @ wt; h = STEPS(h, r, b); h = h.flatten(0, 1); STEPS(h, b)",
            "h = rows @ w.T; STEPS(h, b, column)",
            "h = F.linear(x, w.to(torch.float8_e4m3fn).to(x.dtype) * b[:, None]); STEPS(h, r)",
            "h = F.linear(x, w, b); r + ACTIVATED",
            "h = F.linear(x, w, b); r + h * KEPT * (1 / 0.75)",
            "r + x @ w.T + b",
            "torch.einsum('bik,nk->bin', x, w) + b",
            "h = rows @ wt; ACTIVATED",
            "h = torch.addmm(b, rows, w.t()); ACTIVATED",
            "h = F.linear(xi, wi); r * TIES(h, counts, squares)",
            "h = xi @ wi.T + shifts; TIES(h, shifts, squares) + b",
            "F.linear(x, w, b) * TIES(counts, shifts, squares)",
            "torch.where(pixels / 255 TIED 0.2, F.linear(x, w), r)",
            "h = F.linear(x16.HALF(), w16.HALF()); r * (h.float() TIED stored)",
        ),
        weight=9,
    ),
    "gated_linear": Op(
        {
            "x": floats("B T D"),
            "rows": floats("T D"),
            "g": weights("N D"),
            "u": weights("N D"),
            "b": weights("N"),
            "c": weights("N"),
            "both": weights("24 D"),
            "shift": weights("24"),
            "xi": whole("B T D"),
            "gi": whole("N D"),
            "ui": whole("N D"),
            "squares": squares("N"),
        },
        (
            "h = F.linear(x, g); ACTIVATED * F.linear(x, u)",
            "h = F.linear(x, g, b); up = F.linear(x, u); STEPS(h, c) * STEPS(up, b)",
            "h, up = F.linear(x, both, shift).chunk(2, -1); STEPS(h) * up",
            "h = F.linear(x, g, b); ACTIVATED * F.linear(x, u, c)",
            "h = rows @ g.T; (rows @ u.T + c) * ACTIVATED",
            "h = F.linear(x, g); n = squares - 9; ACTIVATED * F.linear(x, u) * TIES(n, n, squares)",
            "h = F.linear(xi, gi).relu() * F.linear(xi, ui); b * TIES(h, squares, squares)",
        ),
        weight=2,
    ),
    "qkv_linear": Op(
        {
            "x": floats("B T D"),
            "rows": floats("T D"),
            "q": weights("N D"),
            "k": weights("S D"),
            "v": weights("S D"),
            "b": weights("N"),
            "c": weights("S"),
            "bytes": int8s("3 N D"),
            "scale": scales("N"),
        },
        (
            "a = F.linear(x, bytes[0].to(x.dtype)) * scale; h = x @ bytes[1].T.to(x.dtype) * scale;"
            "a + b, h, F.linear(x, bytes[2].to(x.dtype) * scale[:, None])",
            "F.linear(x, q), F.linear(x, k), F.linear(x, v)",
            "F.linear(x, q, b), F.linear(x, k), F.linear(x, v, c)",
            "rows @ q.T + b, rows @ k.T + c, rows @ v.T",
        ),
    ),
    "int8_linear": Op(
        {
            "x": floats("B T 32"),
            "w": int8s("N 32"),
            "scale": scales("N"),
            "column": scales("N 1"),
            "groups": scales("N 2 1"),
            "zero": int8s("N 2 1"),
            "b": weights("N"),
        },
        (
            "F.linear(x, w.to(x.dtype) * column)",
            "h = F.linear(x, w.to(x.dtype) * column); STEPS(h, b)",
            "h = x @ w.t().to(x.dtype) * scale + b; ACTIVATED",
            "F.linear(x, w.to(x.dtype) * scale[:, None], b)",
            "d = (w.view(-1, 2, 16).to(x.dtype) - zero.to(x.dtype)) * groups;"
            "F.linear(x, d.view(-1, 32), b)",
            "h = torch._int_mm((x[0] * 30).to(torch.int8), w.T).float() * scale / 30 + b;ACTIVATED",
            "low = x.amin(-1, True); low = low.minimum(torch.zeros_like(low));"
            "high = x.amax(-1, True); s = (-low).maximum(high.maximum(torch.zeros_like(high)));"
            "s = (s / 127.5).clamp(min=2**-23).float(); z = torch.zeros_like(s).to(torch.int8);"
            "c = ((x * (1 / s)).round() + z).clamp(-128, 127).to(torch.int8);"
            "(torch._int_mm(c.flatten(0, 1), w.T).to(s.dtype) * s.view(-1, 1)).to(x.dtype) * scale",
            "low = x.amin(-1); low = low.minimum(torch.zeros_like(low));"
            "high = x.amax(-1); high = high.maximum(torch.zeros_like(high));"
            "s = ((high - low) / 255).clamp(min=2**-126);"
            "z = (-128 - (low / s).round()).clamp(-128, 127).to(torch.int8).unsqueeze(-1);"
            "s = s.unsqueeze(-1); c = ((x * (1 / s)).round() + z).clamp(-128, 127).to(torch.int8);"
            "F.linear((c.to(x.dtype) - z.to(x.dtype)) * s, w.to(x.dtype) * column) + b",
        ),
        weight=4,
    ),
    "conv": Op(
        {
            "x": floats("B 4 T S"),
            "line": floats("B T D"),
            "w": weights("N 4 3 3"),
            "pointwise": weights("4 N 1 1"),
            "halves": weights("6 2 2 3"),
            "each": weights("D 1 4"),
            "b": weights("N"),
            "shift": weights("D"),
            "mean": operand("torch.randn({}).to(DTYPE)", trains=False)("N"),
            "variance": positive("N"),
            "gain": weights("N 1 1"),
            "r": floats("B N T S"),
            "taps": weights("N D 4"),
            "spread": weights("4 N 3 2"),
            "widen": weights("N 4 1 1"),
            "lines": weights("D N 4"),
            "xi": whole("B 4 T S"),
            "wi": whole("N 4 3 3"),
            "counts": counts("B 1 T S"),
            "squares": squares("N 1 1"),
            "filled": operand(
                "torch.randn({}).index_fill(-2, torch.tensor(-1), -1e9).to(DTYPE)",
            )("2 32 10 S"),
            "spikes": operand(
                "(torch.rand({}) * (torch.rand(9, 10) < 0.1) * 10 ** (4 * torch.rand(9, 10)))"
                ".to(DTYPE)"
            )("B 32 9 10"),
            "causal": filters("torch.randn({}) * torch.tensor([[1], [1], [0]])"),
            "cross": filters("torch.rand({}) * torch.tensor([[0, 1, 0], [1, 1, 1], [0, 1, 0]])"),
            "pruned": filters("torch.randn({}) * (torch.rand(3, 3) < 0.6)"),
            "blur": filters("torch.rand({}) * 10 ** (-9 * torch.rand(3, 3))"),
        },
        (
            "h = F.conv2d(x, w, b, padding=1); STEPS(h, r, gain)",
            "h = F.batch_norm(F.conv2d(x, w, padding=1), mean, variance, b, b) + r; ACTIVATED",
            "h = F.batch_norm(F.conv2d(F.pad(x, (0, 2, 2, 1)), w, b, 2), mean, variance);"
            "F.hardswish(h).flatten(2)",
            "h = F.conv2d(x, w, padding=2, dilation=2); h = ACTIVATED;"
            "F.conv2d(h * h.mean((2, 3), True).sigmoid(), pointwise) + x, h[:, 1:]",
            "F.avg_pool2d(F.conv2d(x, halves, None, (1, 2), 2, groups=2), 2).permute(0, 2, 3, 1)",
            "h = F.conv1d(line.mT, each, shift, padding=3, groups=len(each));"
            "h = h[..., : line.shape[1]]; ACTIVATED.mT",
            "h = F.conv1d(line.mT, each, shift, padding=3, groups=len(each));"
            "h = h.mT[:, : line.shape[1]]; STEPS(h, line, shift)",
            "h = F.conv_transpose2d(x, spread, b, (2, 3), (1, 0), (1, 2)); STEPS(h, gain)",
            "h = F.conv2d(x, w, b, padding=1); F.max_pool2d(ACTIVATED, 3, 2, 1)",
            "h = F.conv_transpose1d(line.mT, lines, b, 2, 1); ACTIVATED",
            "h = F.conv2d(r.mean((2, 3), True), pointwise); h = F.conv2d(ACTIVATED, widen, b);"
            "F.conv2d(r * h.sigmoid(), pointwise) + x",
            "h = F.conv2d(xi, wi, padding=1); gain * TIES(h, counts, squares)",
            "F.conv2d(x, w, b, padding=1) * TIES(counts, counts, squares)",
            "F.conv2d(filled, causal, padding=1)[..., :-1, :]",
            "h = F.conv2d(spikes, FILTER, padding=1); ACTIVATED",
            "F.conv2d(spikes, FILTER.abs(), padding=1).sqrt()",
            "F.conv1d(line.mT, taps, b, padding=3)[..., : line.shape[1]]",
            "h = F.conv1d(line.mT, taps, padding=3)[..., : line.shape[1]];"
            "h.as_strided((*h.shape[:2], h.shape[2], 2), (*h.stride(), 1)).sum(-1)",
        ),
        weight=9,
    ),
    "attention": Op(
        {
            "q": floats("B 4 T D"),
            "k": floats("B 4 S D"),
            "v": floats("B 4 S D"),
            "keys": floats("B 2 S D"),
            "values": floats("B 2 S D"),
            "bias": floats("T S"),
            "biases": floats("B 1 T S"),
            "keep": mask("T S"),
            "slopes": weights("4 1 1"),
            "seeds": seeds("B 4 T 2"),
            "counts": counts("T S"),
            "squares": squares("S"),
        },
        (
            "SDPA(q, k, v, is_causal=True)",
            "SDPA(q, k, v, bias)",
            "SDPA(q, k, v[..., :4], keep)",
            "SDPA(q, k, v[..., :4], is_causal=True)",
            "s = torch.einsum('bhid,bhjd->bhij', q, k SCALED);"
            "torch.einsum('bhij,bhjd->bhid', s.softmax(-1), k)",
            "s = torch.einsum('bhid,bjd->bhij', q SCALED, k[:, 0]);"
            "s = s - s.amax(-1, keepdim=True).detach();"
            "torch.einsum('bhij,bjd->bhid', s.softmax(-1), v[:, 0])",
            "SDPA(q, k, v, biases, scale=0.3)",
            "SDPA(q, k, v, keep).transpose(1, 2).flatten(2)",
            "SDPA(q, keys, values, bias, enable_gqa=True)",
            "SDPA(q, keys.repeat_interleave(2, 1), values.repeat_interleave(2, 1), bias)",
            "k = keys[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2);"
            "v = values[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2); SDPA(q, k, v)",
            "(q @ keys.repeat_interleave(2, 1).mT SCALED).softmax(-1)"
            "@ values.repeat_interleave(2, 1)",
            "(q @ k.mT SCALED).softmax(-1) @ v",
            "(q SCALED @ k.transpose(-2, -1)).masked_fill(~keep, FILL).softmax(-1) @ v",
            "(q @ k.mT SCALED + biases).float().softmax(-1).to(v.dtype) @ v",
            "((q @ k.mT / 20.0).tanh() * 5.0 + bias + biases).softmax(3) @ v",
            "s = torch.bmm(q.flatten(0, 1) SCALED, k.flatten(0, 1).mT);"
            "torch.bmm(F.softmax(s, 2), v.flatten(0, 1))",
            "s = q @ k.mT SCALED; STEPS(s, bias, biases, slopes).softmax(-1) @ v",
            "s = (q @ k.mT).masked_fill(~keep, -3.0) SCALED; d = DISTANCE;"
            "(STEPS(s, slopes) + biases).masked_fill(HIDDEN, FILL).softmax(-1) @ v",
            "d = DISTANCE; s = q @ k.mT SCALED + slopes * d;"
            "s.masked_fill(~keep, -1e4).masked_fill(HIDDEN, FILL).softmax(-1) @ v",
            "s = q @ k.mT; d = DISTANCE; (s.masked_fill(HIDDEN, FILL) SCALED).softmax(-1) @ v",
            "d = DISTANCE; SDPA(q, k, v, (slopes * d).masked_fill(HIDDEN, -math.inf)[None])",
            "d = DISTANCE; SDPA(q, k, v, keep & ~HIDDEN)",
            "h = (q @ k.mT SCALED + biases).softmax(-1); (h * KEPT * (1 / 0.75)) @ v",
            "s = q @ k.mT SCALED; h = STEPS(s, bias).softmax(-1); (h * KEPT * (1 / 0.75)) @ v",
            "torch.where(keep, q[0, 0] @ k[0, 0].T SCALED, FILL).softmax(1) @ v[0, 0]",
            "(q @ k.mT SCALED + TIES(counts, squares, squares)).softmax(-1) @ v",
            "v.mT @ (q @ k.mT SCALED + bias).softmax(-1).mT",
            "v.mT @ (k @ q.mT SCALED).masked_fill(~keep.mT, FILL).softmax(-2)",
            "s = torch.einsum('bhid,bhjd->bijh', q, k) SCALED + bias[..., None];"
            "torch.einsum('bijh,bhjd->bihd', s.softmax(2), v)",
            "s = (q @ k.mT).unflatten(1, (2, 2)) + slopes[:2, None] * bias;"
            "s.flatten(1, 2).softmax(-1) @ v",
            "s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).masked_fill(~keep, -1e4);"
            "s = s.unflatten(0, (-1, 4)).masked_fill(biases > 1, -1e4).flatten(0, 1);"
            "torch.bmm(s.softmax(-1), v.flatten(0, 1))",
            "s = (q @ k.mT SCALED).masked_fill(~keep, FILL);"
            "torch.cat([s, slopes.expand(*s.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ v",
        ),
        weight=11,
    ),
    "layer_norm": Op(
        NORM,
        (
            "F.layer_norm(x, x.shape[-1:], w, b, 1e-3)",
            "F.layer_norm(x, x.shape[-1:])",
            "(x - x.mean(-1, True)) / (x.var(-1, keepdim=True, correction=0) + 1e-2).sqrt() * w",
            "c = x - x.mean(-1, keepdim=True);"
            "w * (c * torch.rsqrt(c.pow(2).mean(-1, keepdim=True) + 1e-2)) + b",
        ),
    ),
    "add_layer_norm": Op(
        NORM,
        (
            "F.layer_norm(x + r, x.shape[-1:], w, b)",
            "s = r + x; F.layer_norm(s, s.shape[-1:], w, eps=1e-2), s",
        ),
    ),
    "rms_norm": Op(
        NORM,
        (
            "F.rms_norm(x, x.shape[-1:], w, 1e-2)",
            "h = x.float(); w * (h * torch.rsqrt(h.pow(2).mean(-1, True) + 1e-3)).to(x.dtype)",
            "h = x.float(); (h / ((h * h).mean(-1, True) + 0.1).sqrt() * w.float()).type_as(x)",
        ),
    ),
    "add_rms_norm": Op(
        NORM,
        (
            "F.rms_norm(x + r, x.shape[-1:], w, 1e-2)",
            "s = x + r; h = s.float();"
            "w * (h * (h.square().mean(-1, keepdim=True) + 1e-3).rsqrt()).to(s.dtype), s",
        ),
    ),
    "glu": Op(
        {"h": floats("B T D"), "up": floats("B T D"), "x": floats("B T 2*D")},
        (
            "ACTIVATED * up",
            "h, up = x.chunk(2, -1); up * ACTIVATED",
            "h = x[..., ::2]; ACTIVATED * x[..., 1::2]",
        ),
    ),
    "rope": Op(
        {
            "x": floats("B 4 T D"),
            "cos": positive("T D"),
            "sin": positive("T D"),
            "angles": positive("B 1 T D"),
            "wide": floats("B 4 T 2*D"),
        },
        (
            "a, b = x.chunk(2, -1); x * cos + torch.cat([-b, a], -1) * sin",
            "turned = torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1);"
            "x * angles.cos() + turned * angles.sin()",
            "sin * torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2) + cos * x",
            "a, b = x.unflatten(-1, (2, -1)).unbind(-2);"
            "(x * cos.float() + torch.cat([-b, a], -1) * sin.float()).to(x.dtype)",
            "a, b = wide.chunk(2, -1); torch.cat([a * cos + b * sin, b * cos - a * sin], -1)",
            "a, b = wide.float().unflatten(-1, (-1, 2)).unbind(-1);"
            "torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(3).type_as(wide)",
        ),
    ),
    "experts": Op(
        {
            "x": floats("T D"),
            "xs": floats("B T D"),
            "ids": labels("T 3"),
            "idss": labels("B T 3"),
            "shares": floats("T 3"),
            "sharess": floats("B T 3"),
            "up": weights("7 2*N D"),
            "one": weights("7 N D"),
            "two": weights("7 N D"),
            "down": weights("7 D N"),
            "bias": weights("7 D"),
        },
        (
            "h, u = (up[ids] @ x[:, None, :, None]).squeeze(-1).chunk(2, -1);"
            "rows = (down[ids] @ (ACTIVATED * u)[..., None]).squeeze(-1);"
            "(rows * shares[..., None]).sum(1)",
            "h = torch.einsum('bti,btaoi->btao', xs, one[idss]);"
            "u = F.silu(h) * torch.einsum('bti,btaoi->btao', xs, two[idss]);"
            "rows = torch.einsum('btao,btaio->btai', u, down[idss]);"
            "torch.einsum('btai,bta->bti', rows, sharess)",
            "flat = ids.flatten(); picked = x.repeat_interleave(3, 0);"
            "h = torch.bmm(picked.unsqueeze(1), one.mT[flat]).squeeze(1);"
            "rows = torch.bmm(down[flat], h.relu().unsqueeze(-1)).squeeze(-1) + bias[flat];"
            "(rows.view(-1, 3, x.shape[-1]) * shares.unsqueeze(-1)).sum(1)",
            "ordered, perm = ids.flatten().sort();"
            "ends = ordered.float().histc(7, 0, 6).cumsum(0, dtype=torch.int32);"
            "h, u = GROUPED(x[perm // 3], up.mT, ends).chunk(2, -1);"
            "rows = GROUPED(F.silu(h) * u, down.mT, ends);"
            "back = torch.empty_like(rows).index_copy(0, perm, rows);"
            "(back.view(-1, 3, x.shape[-1]) * shares.unsqueeze(-1)).sum(1)",
            "perm = ids.flatten().argsort(stable=True);"
            "ends = ids.flatten().float().histc(7, 0, 6).cumsum(0, dtype=torch.int32);"
            "places = (perm // 3)[:, None].expand(-1, x.shape[1]);"
            "h = GROUPED(x.gather(0, places), one.mT, ends);"
            "rows = GROUPED(ACTIVATED, down.mT, ends);"
            "torch.zeros_like(x).scatter_add(0, places, rows * shares.flatten()[perm, None])",
        ),
        weight=3,
    ),
    "state_space": Op(
        {
            "x": floats("B 4 D"),
            "dt": positive("B 4 D"),
            "A": positive("4"),
            "b": floats("B 2 N"),
            "c": floats("B 2 N"),
            "skip": weights("4"),
            "state": floats("B 4 D N"),
        },
        tuple(
            "rate = dt[..., None];"
            "kept = (rate * (-A)[:, None, None].expand(state.shape[1:])).exp();"
            "new = state * kept + rate * b.repeat_interleave(2, 1)[:, :, None] * x[..., None];"
            "y = new.flatten(0, 1).bmm(c.repeat_interleave(2, 1).flatten(0, 1)[..., None]);"
            f"y.view(x.shape){end}"
            for end in (", new", " + x * skip[:, None], new")
        ),
    ),
    "gated_delta": Op(
        {
            "q": weights("B 4 N"),
            "k": weights("B 4 N"),
            "v": floats("B 4 D"),
            "g": positive("B 4"),
            "beta": positive("B 4"),
            "state": floats("B 4 N D"),
        },
        tuple(
            f"kept = state.float() * ({decay}).float().exp()[..., None, None]; key = k.float();"
            "change = (v.float() - (kept * key[..., None]).sum(-2)) * beta.float()[..., None];"
            "new = kept + key[..., None] * change[..., None, :];"
            "(new * q.float()[..., None]).sum(-2), new"
            for decay in ("-g", "g * -0.1")
        ),
    ),
    "reverse_cumsum": Op(
        {"x": floats("B S D")},
        (
            "x.flip(1).cumsum(1).flip(1)",
            "torch.flip(torch.cumsum(torch.flip(x, [-1]), 2), [2])",
            "x[0].T.flip(0).cumsum(0).flip(0)",
        ),
    ),
    "cross_entropy": Op(
        LOSS | {"logits": floats("B T N"), "rows": floats("T N")},
        (
            "F.cross_entropy(rows, ys, LOSS_OPTIONS)",
            "F.cross_entropy(logits.float().flatten(0, 1), y.flatten(), LOSS_OPTIONS)",
            "F.cross_entropy(logits.transpose(1, 2), y, classes)",
            "F.nll_loss(((rows / 3.0).tanh() * 3.0).log_softmax(-1), ys)",
        ),
    ),
    "linear_cross_entropy": Op(
        LOSS
        | {"x": floats("B T D"), "rows": floats("T D"), "w": weights("N D"), "b": weights("N")},
        (
            "F.cross_entropy(rows @ w.T, ys, LOSS_OPTIONS)",
            "F.cross_entropy(F.linear(x, w, b).float().flatten(0, 1), y.flatten(), LOSS_OPTIONS)",
            "F.cross_entropy(F.linear(x, w)[:, :-1].flatten(0, 1), y[:, 1:].flatten())",
            "F.cross_entropy(F.linear(rows, w, b)[:-1], ys[1:], classes)",
            "F.nll_loss((F.linear(rows, w) * 0.5).log_softmax(-1), ys)",
            "F.cross_entropy((F.linear(rows, w, b) / 3.0).tanh() * 3.0, ys, LOSS_OPTIONS)",
            "F.cross_entropy(8.0 * (rows @ w.T / rows.shape[0]).sigmoid(), ys)",
        ),
        weight=3,
    ),
}
