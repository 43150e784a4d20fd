"""Counts the primes in the Nth million."""

import math
import sys

stop = int(sys.argv[1]) * 1_000_000
start = max(2, stop - 1_000_000)
is_prime = bytearray([1]) * (stop - start)
for factor in range(2, math.isqrt(stop) + 1):
    first = max(factor * factor, start + -start % factor)
    is_prime[first - start :: factor] = bytes(len(range(first, stop, factor)))
print(sum(is_prime), "primes from", start, "to", stop)
