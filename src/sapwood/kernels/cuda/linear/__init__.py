"""Chooses the kernel of a product, by its rows, its matrix and the card.

    rows        plain           weights quantised       inputs rounded too
    1 or 2      staged, vector  quantised vector        quantised vector
    up to 16    staged, matrix  tiled                   matrix; tiled for groups
    more        matrix          tiled                   matrix; tiled for groups
    many        cuBLAS, matrix  widened, then as plain  the same, or cuBLAS

4-bit floats have one kernel for all. On sm_90, `strips` takes the place of that, of tiled and of
widening, where inputs are not rounded. There `slabs` also takes large plain matrices, for up to
256 rows, and fp8 ones too, and `tall` takes a narrow model's gates for many. For one row, the
diagonal kernel stands in for the staged one. Those two and the matrix kernel need a Hopper-class
card.
`invariant` products keep to one kernel for each matrix. The matrix units add in steps of a fixed
width, in order, so its tiles may still vary.
"""

from sapwood.kernels.cuda.linear.products import Products, Weight

__all__ = ["Products", "Weight"]
