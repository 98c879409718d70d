"""How many of the pool's pages one request needs, and so how long a request a pool takes."""

from bisect import bisect_right

from sapwood.protocol.plan import CacheShape


def entries_in_sight(shape: CacheShape, num_chunk_tokens: int) -> int:
    """The most blocks that a chunk's windows touch. They may begin anywhere in a page."""
    return -(-(shape.window - 1 + num_chunk_tokens) // shape.page_size) + 1


def pages_to_run_alone(shape: CacheShape, num_tokens: int, max_chunk_tokens: int) -> int:
    """The most that a request holds at once, with what it reads as it resumes from the cache."""
    num_pages = -(-num_tokens // shape.page_size)
    num_blocks = min(num_pages, entries_in_sight(shape, max_chunk_tokens)) + 1
    return num_pages + num_blocks * shape.window_pages + 2 * shape.state_pages


def longest_request(shape: CacheShape, num_pages: int, max_chunk_tokens: int) -> int:
    """In tokens of prompt and output. It is 0 if the pool is too small for any."""
    return bisect_right(
        range(1, num_pages * shape.page_size + 1),
        num_pages,
        key=lambda num_tokens: pages_to_run_alone(shape, num_tokens, max_chunk_tokens),
    )
