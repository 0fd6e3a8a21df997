"""The shapes of the matrices that the benchmarks update."""

Shape = tuple[int, ...]


def blocks(width: int, count: int) -> list[Shape]:
    return [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * count


WORKLOADS: dict[str, list[Shape]] = {
    "gpt2": blocks(768, 2),
    "narrow": blocks(128, 12),
    # Width 1024, 16 query heads and 4 key heads: q, k, v, o, gate, up, down.
    "llama": [
        *((1024, 1024), (256, 1024), (256, 1024), (1024, 1024)),
        *((2816, 1024), (2816, 1024), (1024, 2816)),
    ],
    "experts": [(16, 256, 768), (16, 256, 768), (16, 768, 256)],
}
