"""A head's matrix, and the terms of the tokens that have not yet been folded into it.

Replaying a term repeats the very operations of its token, so no bit depends on when a matrix is
written. A program reads and writes only words of its own, and so waits for no other. In words, a
piece of `LayerState.terms` is

    decays      [2, 8]                   a copy for each program that goes token by token
    positions   [40]                     one for each 16 columns
    values      [pending, value size]
    keys        [2, pending, key size]   in 16 bits, or one copy in float32

A TILE is the key size, the value size, and the rows and columns that a program holds.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import prefetch
from sapwood.kernels.cuda.recurrent.tables import find_piece
from sapwood.protocol import plan

MAX_PENDING = tl.constexpr(plan.MAX_PENDING_TOKENS)
_POSITIONS_AT = tl.constexpr(2 * (plan.MAX_PENDING_TOKENS + 1))
_VALUES_AT = tl.constexpr(8 * plan.MAX_PENDING_TOKENS)


@triton.jit
def advance(state: tl.tensor, decay: tl.tensor, key: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.fma(key, value, state * decay)


@triton.jit
def find_head(
    layout_ptr: tl.tensor, state: tl.tensor, pools: tl.tuple, head: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """Its matrix and its terms. `pools` has the arguments that describe the pieces of each."""
    matrices, terms = pools
    return (
        _find_in(layout_ptr, state, matrices, head, TILE[0] * TILE[1]),
        _find_in(layout_ptr, state, terms, head, MAX_PENDING * (TILE[0] + TILE[1] + 8)),
    )


@triton.jit
def find_terms(
    piece_ptr: tl.tensor, copy: tl.tensor, dtype: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The first decay, key and value."""
    values_ptr = piece_ptr + _VALUES_AT
    keys_ptr = (values_ptr + MAX_PENDING * TILE[1]).to(tl.pointer_type(dtype))
    decays_ptr = piece_ptr + copy * (MAX_PENDING + 1)
    return decays_ptr, keys_ptr + copy * (MAX_PENDING * TILE[0]), values_ptr


@triton.jit
def load_state(
    head_ptrs: tl.tuple,
    exists: tl.tensor,
    position: tl.tensor,
    first_column: tl.tensor,
    copy: tl.tensor,
    dtype: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> tl.tuple:
    """Some columns of the matrix as it is at `position`, and how many tokens were pending."""
    KEY_SIZE: tl.constexpr = TILE[0]
    VALUE_SIZE: tl.constexpr = TILE[1]
    matrix_ptr, piece_ptr = head_ptrs
    rows, columns, is_row, is_column = find_tile(first_column, TILE)
    folded = tl.load(_positions(piece_ptr, first_column), exists, position, cache_modifier=".cg")
    places, is_held = rows * VALUE_SIZE + columns, is_row & is_column & exists
    state = tl.load(matrix_ptr + places, is_held, 0.0, cache_modifier=".cg")
    num_pending = tl.minimum(tl.maximum(position - folded, 0), MAX_PENDING)
    decays_ptr, keys_ptr, values_ptr = find_terms(piece_ptr, copy, dtype, TILE)

    # Or each term would wait for memory in its turn.
    slots = tl.minimum(tl.arange(0, MAX_PENDING + 1), num_pending - 1)[:, None]
    if num_pending > 0:
        sectors = tl.arange(0, 16)[None, :]
        key_at = tl.minimum(sectors * (TILE[2] // 16), KEY_SIZE - 1)
        value_at = tl.minimum(first_column + sectors * (TILE[3] // 16), VALUE_SIZE - 1)
        prefetch(keys_ptr + slots * KEY_SIZE + key_at, DEPENDENT)
        prefetch(values_ptr + slots * VALUE_SIZE + value_at, DEPENDENT)
    for slot in tl.range(0, num_pending, 2, num_stages=1):
        second = tl.minimum(slot + 1, num_pending - 1)
        decay = tl.load(decays_ptr + slot, cache_modifier=".cg")
        next_decay = tl.load(decays_ptr + second, cache_modifier=".cg")
        value = read(values_ptr + slot * VALUE_SIZE + columns, is_column)
        next_value = read(values_ptr + second * VALUE_SIZE + columns, is_column)
        key, next_key = read_pair(keys_ptr + rows, slot * KEY_SIZE, second * KEY_SIZE, is_row)
        state = advance(state, decay, key, value)
        if second > slot:
            state = advance(state, next_decay, next_key, next_value)
    return state, num_pending


@triton.jit
def store_state(
    state: tl.tensor,
    head_ptrs: tl.tuple,
    position: tl.tensor,
    first_column: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """With nothing pending."""
    matrix_ptr, piece_ptr = head_ptrs
    rows, columns, is_row, is_column = find_tile(first_column, TILE)
    tl.store(matrix_ptr + (rows * TILE[1] + columns), state, is_row & is_column)
    firsts = first_column + tl.arange(0, (TILE[3] + 15) // 16) * 16
    tl.store(_positions(piece_ptr, firsts), position, firsts < TILE[1])


@triton.jit
def find_tile(first_column: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A program's rows and columns, and which of each lie within the matrix."""
    rows = tl.arange(0, TILE[2])[:, None]
    columns = first_column + tl.arange(0, TILE[3])[None, :]
    is_column = columns < TILE[1]
    if TILE[1] % TILE[3] == 0:  # which the compiler cannot tell
        is_column = tl.full(columns.shape, True, tl.int1)
    return rows, columns, rows < TILE[0], is_column


@triton.jit
def read(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0.0, cache_modifier=".cg").to(tl.float32)


@triton.jit
def read_pair(
    row_ptrs: tl.tensor, first_at: tl.tensor, second_at: tl.tensor, is_row: tl.tensor
) -> tl.tuple:
    """Two vectors with a number for each row. As a pair they are loaded once and shared, and the
    matrix keeps its layout. Sharing waits for the load, so call it after any others.
    """
    pairs = tl.where(tl.arange(0, 2) == 0, first_at, second_at)[None, :]
    return read(row_ptrs + pairs, is_row)[:, None, :].split()


@triton.jit
def _find_in(
    layout_ptr: tl.tensor, state: tl.tensor, pool: tl.tuple, head: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    pool_ptr, first, page_stride, in_page = pool
    return pool_ptr + find_piece(layout_ptr, state, first + head, page_stride, in_page, SIZE)


@triton.jit
def _positions(piece_ptr: tl.tensor, columns: tl.tensor) -> tl.tensor:
    words_ptr = piece_ptr.to(tl.pointer_type(tl.int32))
    return words_ptr + _POSITIONS_AT + columns // 16
