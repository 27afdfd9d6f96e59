"""The kernels between a layer's products. They compute in float32, and know nothing of any one model.

Whatever follows a token count is an int64 that Triton does not specialise on, so no plan or prompt compiles a kernel
again. A pointer that is None leaves its step out. Triton reads the annotations, so the other arguments have none.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from evenstep_policy.model import fp8

_LARGEST = tl.constexpr(fp8.LARGEST)


@triton.jit
def _load(source, column_scales, columns, inside):
    """Columns of a product, times the scales that an FP8 export gives them."""
    values = tl.load(source + columns, inside, 0.0).to(tl.float32)
    if column_scales is not None:
        values *= tl.load(column_scales + columns, inside, 0.0)
    return values


@triton.jit
def _store(target, values, fp8_scale, inside):
    """With `fp8_scale`, as codes that saturate. NaN stays NaN."""
    if fp8_scale is not None:
        values *= tl.div_rn(1.0, tl.load(fp8_scale))
        values = tl.clamp(values, -_LARGEST, _LARGEST, tl.PropagateNan.ALL)
    tl.store(target, values.to(target.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    stream, added, weight, result, fp8_scale, gate, shift, eps, rows: tl.int64,
    WIDTH: tl.constexpr, DIVISOR: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Adds `added` times `gate` to `stream`, and divides each row by the root of its squares' sum over DIVISOR."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, LANES)[None, :]
    cells, inside = row * WIDTH + lanes, (row < rows) & (lanes < WIDTH)
    x = tl.load(stream + cells, inside, 0.0).to(tl.float32)
    if added is not None:
        more = tl.load(added + cells, inside, 0.0).to(tl.float32)
        if gate is not None:
            more *= tl.load(gate + lanes, lanes < WIDTH, 0.0)
        x += more
        _store(stream + cells, x, None, inside)
    x = x * tl.rsqrt(tl.sum(x * x, 1) / DIVISOR + eps)[:, None] * tl.load(weight + lanes, lanes < WIDTH, 0.0)
    if shift is not None:
        x += tl.load(shift + lanes, lanes < WIDTH, 0.0)
    if SILU:
        x *= tl.sigmoid(x)
    _store(result + cells, x, fp8_scale, inside)


@triton.jit
def activation_kernel(
    source, column_scales, result, fp8_scale,
    KIND: tl.constexpr, WIDTH: tl.constexpr, SOURCE_STRIDE: tl.constexpr, STRIDE: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """KIND is relu2, silu or gelu (a gate, then what it multiplies), or none. `result` may begin `source`'s rows."""
    blocks: tl.constexpr = (WIDTH + LANES - 1) // LANES
    row, columns = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * LANES + tl.arange(0, LANES)
    source, inside = source + row * SOURCE_STRIDE, columns < WIDTH
    x = _load(source, column_scales, columns, inside)
    if KIND == "relu2":
        x = tl.where(x < 0, 0.0, x * x)  # unlike a maximum, this keeps NaN
    if KIND == "silu":
        x = x * tl.sigmoid(x) * _load(source, column_scales, WIDTH + columns, inside)
    if KIND == "gelu":  # the tanh form, since (1 + tanh(y)) / 2 is sigmoid(2y)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        x *= _load(source, column_scales, WIDTH + columns, inside)
    _store(result + row * STRIDE + columns, x, fp8_scale, inside)


@triton.jit
def _norm_and_rotate(source, column_scales, columns, target, weight, cos, sin, eps, lanes, inside, HALF: tl.constexpr):
    """`columns` and `target` are those of the first halves of some heads."""
    first, second = _load(source, column_scales, columns, inside), _load(source, column_scales, columns + HALF, inside)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first = first * factor * tl.load(weight + lanes, lanes < HALF, 0.0)
        second = second * factor * tl.load(weight + HALF + lanes, lanes < HALF, 0.0)
    _store(target, first * cos - second * sin, None, inside)
    _store(target + HALF, second * cos + first * sin, None, inside)


@triton.jit(do_not_specialize=range(13, 21))
def heads_kernel(
    product, column_scales, cos_table, sin_table, query_weight, key_weight, past_keys, past_values,
    queries, keys, values, eps, query_scale,
    tokens: tl.int64, capacity: tl.int64, count: tl.int64, first_query: tl.int64, first_key: tl.int64,
    row_stride: tl.int64, token_stride: tl.int64, head_stride: tl.int64,
    SHARED: tl.constexpr, GROUPS: tl.constexpr, HALF: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """One program for each key of each row: a token of the product, a past token, or padding.

    A token has `count` heads in the product, with values right after keys. The strides are the past's, in heads.
    """
    position, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    heads, lanes = tl.arange(0, HEADS)[:, None], tl.arange(0, LANES)[None, :]
    size: tl.constexpr = 2 * HALF
    inside, cells = (heads < SHARED) & (lanes < HALF), heads * size + lanes
    written = (row * tl.num_programs(0) + position) * SHARED * size + cells
    if position < tokens:
        token = row * tokens + position
        cos = tl.load(cos_table + token * HALF + lanes, lanes < HALF, 0.0)
        sin = tl.load(sin_table + token * HALF + lanes, lanes < HALF, 0.0)
        source = product + token * count * size
        if first_query < count:
            for group in tl.static_range(GROUPS):  # from (KV head, group) to (group, KV head)
                _norm_and_rotate(
                    source, column_scales, (first_query + heads * GROUPS + group) * size + lanes,
                    queries + (token * GROUPS + group) * SHARED * size + cells,
                    query_weight, cos * query_scale, sin * query_scale, eps, lanes, inside, HALF,
                )  # fmt: skip
        columns = first_key * size + cells
        _norm_and_rotate(source, column_scales, columns, keys + written, key_weight, cos, sin, eps, lanes, inside, HALF)
        for half in tl.static_range(2):
            value = _load(source, column_scales, columns + SHARED * size + half * HALF, inside)
            _store(values + written + half * HALF, value, None, inside)
    else:
        stored = (row * row_stride + (position - tokens) * token_stride + heads * head_stride) * size + lanes
        is_past = inside & (position < tokens + capacity)
        for half in tl.static_range(2):
            tl.store(keys + written + half * HALF, tl.load(past_keys + stored + half * HALF, is_past, 0.0), inside)
            tl.store(values + written + half * HALF, tl.load(past_values + stored + half * HALF, is_past, 0.0), inside)


@triton.jit(do_not_specialize=["rows"])
def up_kernel(
    x, weight, result, rows: tl.int32,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """relu(x @ weight.T) squared, for x [rows, DEPTH] and weight [WIDTH, DEPTH]."""
    in_a_band = BAND * tl.cdiv(WIDTH, BLOCK_N)
    top, place = tl.program_id(0) // in_a_band * BAND, tl.program_id(0) % in_a_band
    height = tl.minimum(tl.cdiv(rows, BLOCK_M) - top, BAND)
    first = (top + place % height) * BLOCK_M
    x, result = x + first.to(tl.int64) * DEPTH, result + first.to(tl.int64) * WIDTH
    down, across = tl.arange(0, BLOCK_M), place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    steps = tl.arange(0, BLOCK_K)
    # A tile that overhangs an edge reads some rows again, and does not store that part.
    left = x + (down % (rows - first))[:, None] * DEPTH + steps[None, :]
    right = weight + (across % WIDTH)[None, :] * DEPTH + steps[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in range(DEPTH // BLOCK_K):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += BLOCK_K
        right += BLOCK_K
    inside = (down < rows - first)[:, None] & (across < WIDTH)[None, :]
    _store(result + down[:, None] * WIDTH + across[None, :], tl.where(total < 0, 0.0, total * total), None, inside)
