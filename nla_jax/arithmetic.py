"""Integer rounding for shapes and batch counts."""


def ceil_divide(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(number: int, multiple: int) -> int:
    return ceil_divide(number, multiple) * multiple
