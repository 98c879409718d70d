"""Attention's narrow tiles on sm_90, taken from a queue by one program on each processor.

One warp takes the next tile and fetches its queries, one fetches pages, and four attend. So memory
stays busy from one tile to the next, and a processor joins in as soon as `relay` leaves it. Pages
are marked to leave L2 first, so that they do not push out the step's activations.

Tiles and results are those of `paged`.
"""
