"""Arithmetic for launches. Triton's own versions of these take microseconds for each call."""


def summing_programs(blocks: int) -> int:
    """For a kernel that sums a weight's gradient over blocks of rows. Each program writes a partial sum.

    Each takes several blocks even of a small input, so that a run's check meets the loop.
    """
    return min(512, parts(blocks, 2))


def parts(total: int, size: int) -> int:
    return -(-total // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
