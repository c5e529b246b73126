// RUN: pipeline-opt %s --fuse=print=groups -o /dev/null 2>&1 | FileCheck %s

!buffer = !host.buffer<"4096, 4096", "4096, 1", f32, "cpu">
!column = !host.buffer<"1, 4096", "4096, 1", f32, "cpu">
!matrix = !graph.tensor<"4096, 4096", f32>
!rows = !graph.tensor<"4096, 1", f32>
!columns = !graph.tensor<"1, 4096", f32>

// CHECK-LABEL: @a_reduction_joins_its_epilogue
// CHECK-NEXT: nest 0 over x0 < 4096, x1 < 4096
// CHECK-NOT: nest 1
// CHECK: reduce sum {x1}
// CHECK-NOT: nest 1
// CHECK: store %arg1 [x0*4096 + x1]
func.func @a_reduction_joins_its_epilogue(%x: !buffer, %y: !buffer) {
  %0 = "graph.read"(%x) : (!buffer) -> !matrix
  %1 = "graph.reduce"(%0) {dims = [1], kind = "sum"} : (!matrix) -> !rows
  %2 = "graph.pointwise"(%0, %1) {fn = "div"} : (!matrix, !rows) -> !matrix
  "graph.write"(%y, %2) : (!buffer, !matrix) -> ()
  return
}

// CHECK-LABEL: @a_transposed_use_waits_for_all_rows
// CHECK: nests 0 and 1 stay apart: one touches elements that other programs of the other write
func.func @a_transposed_use_waits_for_all_rows(%x: !buffer, %y: !buffer) {
  %0 = "graph.read"(%x) : (!buffer) -> !matrix
  %1 = "graph.pointwise"(%0) {fn = "sin"} : (!matrix) -> !matrix
  %2 = "graph.pointwise"(%1) {fn = "tan"} : (!matrix) -> !matrix
  %3 = "graph.view"(%2) {map = "d1, d0"} : (!matrix) -> !matrix
  %4 = "graph.pointwise"(%2, %3) {fn = "add"} : (!matrix, !matrix) -> !matrix
  "graph.write"(%y, %4) : (!buffer, !matrix) -> ()
  return
}

// CHECK-LABEL: @a_row_is_not_repeated_along_a_matrix
// CHECK: nests 0 and 1 stay apart: one would be repeated along an axis of the other
func.func @a_row_is_not_repeated_along_a_matrix(%x: !buffer, %c: !column, %y: !buffer) {
  %0 = "graph.read"(%c) : (!column) -> !columns
  %1 = "graph.pointwise"(%0) {fn = "sin"} : (!columns) -> !columns
  %2 = "graph.pointwise"(%1) {fn = "tan"} : (!columns) -> !columns
  %3 = "graph.read"(%x) : (!buffer) -> !matrix
  %4 = "graph.pointwise"(%3, %2) {fn = "add"} : (!matrix, !columns) -> !matrix
  "graph.write"(%y, %4) : (!buffer, !matrix) -> ()
  return
}

// CHECK-LABEL: @a_scan_and_a_sum_across_it
// CHECK: stay apart: they combine along different axes
func.func @a_scan_and_a_sum_across_it(%x: !buffer, %y: !buffer, %c: !column) {
  %0 = "graph.read"(%x) : (!buffer) -> !matrix
  %1 = "graph.scan"(%0) {dim = 1, kind = "sum"} : (!matrix) -> !matrix
  %2 = "graph.reduce"(%0) {dims = [0], kind = "sum"} : (!matrix) -> !columns
  "graph.write"(%y, %1) : (!buffer, !matrix) -> ()
  "graph.write"(%c, %2) : (!column, !columns) -> ()
  return
}
