"""The annotations that declare an op's operands, results and attributes."""

from collections.abc import Sequence
from typing import Any

from pipeline.ir import ext, mlir

Operand = ext.Operand[Any]
Operands = Sequence[ext.Operand[Any]]
Result = ext.Result[Any]
Results = Sequence[ext.Result[Any]]
String = mlir.StringAttr
Integer = mlir.IntegerAttr
Array = mlir.ArrayAttr
