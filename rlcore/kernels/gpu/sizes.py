"""Arithmetic for launches. Triton's own versions of these take microseconds for each call."""

# A kernel that sums a weight's gradient over tokens has at most this many programs, and each writes a partial sum.
SUMMING_PROGRAMS = 512


def parts(total: int, size: int) -> int:
    return -(-total // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
