"""The vector kernel's arithmetic: the matrix units multiply the codes as they are, as bytes.

Inputs are rounded to 14 bits, with a scale for each unit, and cut into a high and a low byte. The
matrix units take 8 columns of inputs, where there is only one. So column 2 r holds the high bytes
that meet a block's words r, column 2 r + 1 the low ones, and the rest is zeros. Thread j of a row
then receives the whole sum of words r = j, and alone has to scale it.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.coded import decoding
from sapwood.kernels.cuda.coded.tiling import STRIP, UNIT, indices, inputs_layout, words_layout
from sapwood.kernels.cuda.launch import INTERPRETED

# Near it floats are whole, and their low bits count along. The 128 lets both bytes have a sign.
_WHOLE = gl.constexpr(1.5 * 2**23 + 128)
_LARGEST_INPUT = gl.constexpr(8191.0)  # so that a unit's sums, with their groups' scales, fit


@gluon.jit
def load_pairs(x_ptr: tl.tensor, chunk: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """[units, (r, block, j), n]. Two inputs are one integer, so that they wait in one register."""
    layout: gl.constexpr = inputs_layout(T)
    both: gl.constexpr = gl.int64 if x_ptr.dtype.element_ty == gl.float32 else gl.int32
    lanes = indices(32, 1, 3, layout)
    units = chunk * T.num_units + indices(T.num_units, 0, 3, layout)
    firsts = units * (UNIT // 2) + lanes // 8 * 16 + lanes // 4 % 2 * 64 + lanes % 4
    pointers = x_ptr.to(gl.pointer_type(both)) + firsts + 4 * indices(4, 2, 3, layout)
    return gl.load(pointers, firsts < T.in_width // 2, 0)


@gluon.jit
def widen_pairs(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """[units, (r, block, j), (n, h)]"""
    one: gl.constexpr = gl.int32 if gl.float32 == DTYPE else gl.int16
    halves = gl.join(pairs, pairs >> one.primitive_bitwidth)
    return halves.to(one).to(DTYPE, bitcast=True).to(gl.float32).reshape(pairs.shape[0], 32, 8)


@gluon.jit
def round_inputs(x: tl.tensor, C: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """The columns for each u and r, each group's sum, and the scales."""
    held: gl.constexpr = words_layout(T)
    # Compared as integers, NaN is the largest, and so spoils the results as it should.
    sizes = x.to(gl.int32, bitcast=True) & 0x7FFFFFFF
    peaks = gl.max(gl.max(sizes, 2, keep_dims=True), 1, keep_dims=True)
    scales = peaks.to(gl.float32, bitcast=True) * (1 / _LARGEST_INPUT) + 1e-30
    whole = (x * (1 / scales) + _WHOLE).to(gl.int32, bitcast=True)
    even, odd = whole.reshape(T.num_units, 4, 2, 4, 2, 2, 2).split()
    first, second = decoding.permute(even, odd, 0x5140).split()
    high = decoding.permute(first, second, 0x7632)
    low = decoding.permute(first, second, 0x5410) ^ 0x80808080 - (1 << 32)
    # From [units, r, block, j, u, byte]
    both = gl.join(high, low).permute(0, 2, 1, 5, 3, 4).reshape(T.num_units, 2, 8, 4, 2)
    by_u = _unbind(gl.convert_layout(both, held), T)
    own_r = indices(8, 2, 5, held) // 2
    columns: tl.tuple = ()
    for i in gl.static_range(8):
        columns += (gl.where(own_r == i % 4, by_u[i // 4], 0),)
    ones = gl.full(columns[0].shape, 0x01010101, gl.int32, held)
    sums = _sum_groups((ones,) * 16, columns, C.group, True, T)
    return columns, sums, gl.convert_layout(scales.reshape(T.num_units, 1, 1, 1, 1), held)


@gluon.jit
def multiply_words(
    words: tl.tuple, inputs: tl.tuple, C: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """Each thread's share of each row's sum: [units, 1, rows, j, 1]."""
    columns, input_sums, input_scales = inputs
    held: gl.constexpr = words_layout(T)
    blocks, j = indices(2, 1, 5, held), indices(4, 3, 5, held)
    if C.bits == 4 and not C.is_signed:
        sums = (_sum_nibbles(words[0], columns, T),)
    else:
        quads = decoding.quads_of(words, indices(4, 4, 5, held), C)
        sums = _sum_groups(_take_apart(quads, T), columns, C.group, C.is_signed, T)
    total: tl.tensor = 0
    bases: tl.tensor = 0
    for group in gl.static_range(len(sums)):
        own, base = sums[group] - C.zero * input_sums[group], input_sums[group]
        if C.is_nested:
            own *= decoding.group_scale_of(words, j, group, C)
            if C.has_minimum:
                minima = decoding.group_minima_of(words, blocks, group, C)
                base *= decoding.byte_of(minima, j, False)
        total, bases = total + own, bases + base
    if C.is_nested:
        total, bases = gl.sum(total, 1, keep_dims=True), gl.sum(bases, 1, keep_dims=True)
    y = total.to(gl.float32) * decoding.scale_of(words, j, C)
    if C.has_minimum:
        y += bases.to(gl.float32) * decoding.minimum_of(words, j, C)
    return gl.sum(y, 1, keep_dims=True) * input_scales


@gluon.jit
def _sum_nibbles(words: tl.tensor, columns: tl.tuple, T: tl.constexpr) -> tl.tensor:
    """The upper ones stay where they are, and their sum is shifted instead."""
    lower = words & 0x0F0F0F0F
    if INTERPRETED:
        upper = words - lower
    else:  # LLVM would make it a mask, but the units that apply those are the busiest
        upper = gl.inline_asm_elementwise(
            "sub.s32 $0, $1, $2;", "=r,r,r", [words, lower], gl.int32, True, 1
        )
    halves = _sum_groups(_take_apart((lower, upper), T), columns, 16, False, T)
    return halves[0] + (halves[1] >> 4)


@gluon.jit
def _sum_groups(
    quads: tl.tuple,
    columns: tl.tuple,
    GROUP: tl.constexpr,
    IS_SIGNED: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """[units, blocks, rows, r, 1] for each of the groups in 32 columns."""
    held: gl.constexpr = words_layout(T)
    groups: tl.tuple = ()
    for first in gl.static_range(0, 8, GROUP // 4):
        sums = (gl.full(columns[0].shape, 0, gl.int32, held),) * 4
        for i in gl.static_range(first, first + GROUP // 4, 2):
            sums = _multiply_bytes(quads[2 * i : 2 * i + 4], columns[i : i + 2], sums, IS_SIGNED)
        both = gl.join(256 * sums[0] + sums[1], 256 * sums[2] + sums[3]).permute(0, 1, 5, 2, 3, 4)
        groups += (gl.convert_layout(both.reshape(T.num_units, 2, STRIP, 4, 1), held),)
    return groups


@gluon.jit
def _take_apart(quads: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """For each u and r, a thread's first row and its second."""
    registers: tl.tuple = ()
    for u in gl.static_range(2):
        by_row = quads[u].reshape(T.num_units, 2, 2, 8, 4, 4).permute(0, 1, 3, 4, 5, 2)
        registers += _unbind(by_row.reshape(T.num_units, 2, 8, 4, 8), T)
    return registers


@gluon.jit
def _unbind(x: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Into a tensor for each place in its last dimension."""
    size: gl.constexpr = x.shape[4] // 2
    if size == 0:
        places = (gl.convert_layout(x, words_layout(T)),)
    else:
        first, second = x.reshape(T.num_units, 2, 8, 4, 2, size).permute(0, 1, 2, 3, 5, 4).split()
        places = _unbind(first, T) + _unbind(second, T)
    return places


@gluon.jit
def _multiply_bytes(
    left: tl.tuple, right: tl.tuple, sums: tl.tuple, IS_SIGNED: tl.constexpr
) -> tl.tuple:
    """16 rows by 32 by 8 columns. Each tensor is one register: [units, blocks, 8, j, 1].

    `left` has the two rows of each of `right`'s, and `sums` columns 2 j and 2 j + 1 of each row.
    """
    if INTERPRETED:
        results: tl.tuple = ()
        for i in gl.static_range(4):
            total = sums[i]
            for k in gl.static_range(2):
                column = right[k].reshape(right[k].shape[0], 2, 1, 4, 2, 4)
                column = column.permute(0, 1, 2, 5, 3, 4).split()[i % 2]
                for byte in gl.static_range(4):
                    own = decoding.byte_of(left[2 * k + i // 2], byte, IS_SIGNED)
                    own *= decoding.byte_of(column, byte, True)
                    total += gl.sum(own, 3).reshape(total.shape)
            results += (total,)
    else:
        results = gl.inline_asm_elementwise(
            _instruction(IS_SIGNED),
            "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r",
            left + right + sums,
            (gl.int32, gl.int32, gl.int32, gl.int32),
            is_pure=True,
            pack=1,
        )
    return results


@gluon.constexpr_function
def _instruction(is_signed: bool) -> str:
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    return f"mma.sync.aligned.m16n8k32.row.col.s32.{'s8' if is_signed else 'u8'}.s8.s32 {operands};"
