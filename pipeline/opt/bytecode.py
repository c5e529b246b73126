"""Measures how deep the regions of MLIR bytecode nest, before MLIR reads it.

MLIR's time to read grows with the square of that depth. This only steps over the fields of the IR
section, as MLIR's page "Bytecode Format" lays them out, and builds nothing.
"""

MAGIC = b"ML\xefR"

_IR_SECTION, _IS_ALIGNED = 4, 0x80
# The optional fields of an op.
_ATTRIBUTES, _RESULTS, _OPERANDS, _SUCCESSORS, _REGIONS, _USE_ORDERS, _PROPERTIES = (
    1 << bit for bit in range(7)
)
# The versions of the format that brought these.
_NESTED_SECTIONS, _ORDERED_USES, _OPTIONAL_LOCATIONS = 2, 3, 4


class _TooDeepError(Exception):
    pass


def nests_deeper(data: bytes, limit: int) -> bool:
    """False for damaged bytecode too, since MLIR says better what is wrong with it."""
    try:
        _Reader(data).skip_ir(limit)
    except _TooDeepError:
        return True
    except (IndexError, ValueError):
        pass
    return False


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, len(MAGIC)
        self.version = self._number()

    def skip_ir(self, levels: int) -> None:
        self.at = self.data.index(0, self.at) + 1  # after the name of the producer
        while (header := self._section())[0] != _IR_SECTION:
            self.at += header[1]
        self._block(levels)

    def _byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def _number(self) -> int:
        """The trailing zeros of the first byte count the bytes that follow."""
        start, first = self.at, self._byte()
        length = (first & -first).bit_length() or 9
        self.at = start + length
        return int.from_bytes(self.data[start : self.at], "little") >> min(length, 8)

    def _skip(self, numbers: int) -> None:
        for _ in range(numbers):
            self._number()

    def _section(self) -> tuple[int, int]:
        """The kind and length of the section whose contents come next."""
        kind, length = self._byte(), self._number()
        if kind & _IS_ALIGNED:
            alignment = max(self._number(), 1)
            self.at += -self.at % alignment
        return kind & ~_IS_ALIGNED, length

    def _block(self, levels: int) -> None:
        ops, has_arguments = divmod(self._number(), 2)
        if has_arguments:
            for _ in range(arguments := self._number()):
                has_location = self._number() % 2 or self.version < _OPTIONAL_LOCATIONS
                self._skip(has_location)
            if self.version >= _ORDERED_USES and self._byte():
                self._use_orders(arguments)
        for _ in range(ops):
            self._op(levels)

    def _op(self, levels: int) -> None:
        self._number()  # its name
        fields = self._byte()
        self._skip(1 + (fields & (_ATTRIBUTES | _PROPERTIES)).bit_count())  # and its location
        results = self._number() if fields & _RESULTS else 0
        self._skip(results)  # their types
        for field in (_OPERANDS, _SUCCESSORS):
            if fields & field:
                self._skip(self._number())
        if fields & _USE_ORDERS:
            self._use_orders(results)
        if fields & _REGIONS:
            self._regions(levels)

    def _regions(self, levels: int) -> None:
        if not levels:
            raise _TooDeepError
        regions, is_isolated = divmod(self._number(), 2)
        if is_isolated and self.version >= _NESTED_SECTIONS:
            self._section()
        for _ in range(regions):
            if blocks := self._number():
                self._number()  # how many values they define
            for _ in range(blocks):
                self._block(levels - 1)

    def _use_orders(self, values: int) -> None:
        for _ in range(self._number() if values > 1 else 1):
            self._skip(values > 1)  # which of them
            self._skip(self._number() // 2)
